"""Holds random chains of views to plain NumPy, which follows each bit of the buffer through the same steps."""

import math
import random

import ml_dtypes
import numpy as np
import pytest

from pallasim.dtypes import bit_width, split_bits
from pallasim.machine.buffers import Buffer
from pallasim.machine.steps import Bitcast, Mask, Reshape, Transpose

DTYPES = [np.dtype(each) for each in (np.uint32, np.int32, ml_dtypes.bfloat16, np.uint16, np.int8, ml_dtypes.int4)]
NIBBLE, OUTSIDE, MASKED = 4, -1, -2


def nibbles(array):
    return split_bits(np.asarray(array), NIBBLE)


def random_key(rng, shape, overhang):
    key = []
    for size in shape[: rng.randint(1, len(shape))]:
        start, kind = rng.randrange(-overhang, size + overhang), rng.random()
        if kind < 0.2:
            key.append(start)
        elif kind < 0.3:
            key.append(np.array([rng.randrange(-overhang, size + overhang) for _ in range(2)]))
        elif kind < 0.6:
            key.append(slice(0, size))
        else:
            key.append(slice(start, rng.randint(start + 1, size + overhang), rng.choice([None, None, 2])))
    return (*key, ...)


def index_model(model, key):
    """Pads first, so that NumPy's own indexing gives OUTSIDE for what is out of range."""
    padded = np.pad(
        model, [(1, 1) if axis < len(key) - 1 else (0, 0) for axis in range(model.ndim)], constant_values=OUTSIDE
    )
    return padded[tuple(slice(p.start + 1, p.stop + 1, p.step) if isinstance(p, slice) else p + 1 for p in key[:-1])]


def random_step(rng, view, model, overhang):
    """The model has the view's shape and then an axis of nibbles, and holds their positions in the buffer."""
    shape, kind = view.shape, rng.choice(["index", "index", "reshape", "transpose", "bitcast"])
    if kind == "index":
        key = random_key(rng, shape, overhang)
        return key, index_model(model, key)
    if kind == "reshape":
        first = rng.choice([n for n in range(1, math.prod(shape) + 1) if math.prod(shape) % n == 0])
        return Reshape((first, math.prod(shape) // first)), model.reshape(first, -1, model.shape[-1])
    if kind == "transpose":
        permutation = rng.sample(range(len(shape)), len(shape))
        return Transpose(tuple(permutation)), model.transpose(*permutation, -1)
    axis = rng.randrange(len(shape))
    dtype = rng.choice([each for each in DTYPES if shape[axis] * bit_width(view.dtype) % bit_width(each) == 0])
    moved = np.moveaxis(model, axis, -2)
    return Bitcast(dtype, axis), np.moveaxis(moved.reshape(*moved.shape[:-2], -1, bit_width(dtype) // NIBBLE), -2, axis)


def random_view(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    dtype, shape = rng.choice(DTYPES), tuple(rng.choice([2, 3, 4, 8]) for _ in range(rng.randint(1, 3)))
    buffer = Buffer("b", numbers.integers(0, 1 << bit_width(dtype), shape).astype(f"u{dtype.itemsize}").view(dtype))
    view, model = buffer.view(), np.arange(nibbles(buffer.array).size).reshape(*shape, -1)
    for _ in range(rng.randint(1, 5)):
        if view.shape:
            step, model = random_step(rng, view, model, overhang=int(seed % 3 == 0))
            view = view.derive(step)
    if seed % 5 == 0:
        active = numbers.random(view.shape) < 0.5
        view, model = view.derive(Mask(np.asarray(active))), np.where(np.asarray(active)[..., None], model, MASKED)
    return buffer, view, model


@pytest.mark.parametrize("batch", range(8))
def test_views_read_write_and_locate_what_numpy_does(batch):
    for seed in range(batch * 250, batch * 250 + 250):
        buffer, view, model = random_view(seed)
        before, inside = nibbles(buffer.array).ravel(), model >= 0
        assert view.shape == model.shape[:-1], seed
        np.testing.assert_array_equal(
            nibbles(view.read()), np.where(inside, before[np.maximum(model, 0)], 0), str(seed)
        )

        outside = (model == OUTSIDE).any(-1)
        np.testing.assert_array_equal(False if view.outside is None else view.outside, outside, str(seed))

        per_element = bit_width(buffer.array.dtype) // NIBBLE
        numbered, index = view.locate(np.arange(buffer.array.size).reshape(buffer.array.shape))
        assert sorted(numbered[index].ravel()) == sorted(set(model[inside] // per_element)), seed

        flipped = (~view.read().view(f"u{view.dtype.itemsize}")).view(view.dtype)
        view.write(flipped)
        before[model[inside]] ^= 15
        np.testing.assert_array_equal(nibbles(buffer.array).ravel(), before, str(seed))


def test_a_view_is_described_as_the_user_wrote_it():
    view = Buffer("pages", np.zeros((4, 8, 128), np.float32)).view()
    assert str(view.checked((1, ...))) == "pages[1, 0:8, 0:128]"
    assert (
        str(view.derive(Reshape((32, 128))).checked((slice(30, 38, 2), ...)))
        == "pages.reshape(32, 128)[30:38:2, 0:128]"
    )
