"""Arithmetic across lanes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu_sc as plsc
from subcores import LANES, in_vmem

X = np.array([3, -1, 4, 1, -5, 9, 2, 6, 5, 3, 5, -8, 9, 7, 9, 3], np.int32)
MASK = LANES % 3 == 2


def computes(function, inputs, expected):
    def body(*refs):
        results = jax.tree.leaves(function(*(ref[...] for ref in refs[: len(inputs)])))
        for ref, result in zip(refs[len(inputs) :], results, strict=True):
            ref[...] = result.astype(ref.dtype)

    in_vmem(body, inputs, expected).is_clean(expected)


def mask():
    return jnp.arange(16) % 3 == 2


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_scans(dtype):
    x = X.astype(dtype)
    largest = np.array([3, -1, 4, 4, 4, *[9] * 11], dtype)
    expected = (x.cumsum(dtype=dtype), (x * MASK).cumsum(dtype=dtype), np.maximum.accumulate(x), largest)
    computes(
        lambda x: (jnp.cumsum(x), plsc.cumsum(x, mask=mask()), plsc.cummax(x), plsc.cummax(x, mask=mask())),
        [x],
        expected,
    )


def test_masks_reduce_into_every_lane():
    expected = tuple(np.full(16, each, np.int32) for each in (3, 5, 16))
    ffs = plsc.all_reduce_ffs
    computes(lambda x: (plsc.all_reduce_population_count(x == 9), ffs(x == 9), ffs(x == 99)), [X], expected)


def test_scan_count_numbers_duplicates_and_marks_the_last():
    counts = np.array([1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 1, 2, 1, 3, 3], np.int32)
    last = np.array([0, 1, 1, 1, 1, 0, 1, 1, 0, 0, 1, 1, 0, 1, 1, 1], np.int32)
    computes(plsc.scan_count, [X], (counts, last))


def test_scan_count_skips_lanes_that_are_masked_off():
    expected = (np.where(MASK, MASK.cumsum(), 1).astype(np.int32), (LANES == 14).astype(np.int32))
    computes(lambda x: plsc.scan_count(x, mask()), [np.zeros(16, np.int32)], expected)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.float32])
def test_sorts_are_stable_and_put_masked_lanes_last(dtype, descending):
    keys = X.astype(dtype)
    order = np.array(sorted(LANES, key=keys.__getitem__, reverse=descending))
    chosen = np.concatenate([order[MASK[order]], LANES[~MASK]])
    expected = (keys[order], order, keys[chosen], chosen, MASK[chosen].astype(np.int32))

    def sort(keys, values):
        return [plsc.sort_key_val(keys, values, mask=each, descending=descending) for each in (None, mask())]

    computes(sort, [keys, LANES], expected)


def test_lax_sort_reverse_and_reductions():
    x = X.astype(np.float32)
    expected = (np.sort(x), x[::-1], x + x.sum() + x.max() + x.min())
    computes(lambda x: (jnp.sort(x), x[::-1], x + x.sum() + x.max() + x.min()), [x], expected)


def test_interleaved_packing_alternates():
    expected = np.stack([X, LANES], 1).ravel().astype(np.int16)
    computes(lambda a, b: plsc.pack(a, b, format=plsc.PackFormat.INTERLEAVED), [X, LANES], expected)


@pytest.mark.parametrize("format", list(plsc.PackFormat))
def test_packing_rounds_to_bfloat16(format):
    halves = [(X / 7).astype(np.float32), (LANES / 3).astype(np.float32)]
    expected = tuple(half.astype(jnp.bfloat16).astype(np.float32) for half in halves)
    computes(lambda a, b: plsc.unpack(plsc.pack(a, b, format=format), format=format), halves, expected)


@pytest.mark.filterwarnings("ignore:plsc.bitcast is deprecated")
def test_bitcast_splits_the_last_dimension():
    computes(lambda x: plsc.bitcast(x, jnp.int16), [X], X.view(np.int16))
