"""Blocks of an output that land on earlier ones."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from memories import HBM, ROWS, VMEM
from outcomes import both, like, normal, simulate

from pallasim.targets.tpu.written_blocks import WrittenBlocks

pytestmark = pytest.mark.filterwarnings("ignore:pltpu.emit_pipeline without")


def copy(x, out):
    out[...] = x[...]


def elements(rows, start):
    return pl.BlockSpec((pl.Element(rows), pl.Element(128)), lambda i: (start(i), 0))


def in_hbm(kernel, rows):
    return pl.pallas_call(kernel, like(rows, 128), in_specs=[HBM], out_specs=HBM)


@pytest.mark.parametrize("no_pipelining", [False, True])
@both
def test_emit_pipeline_comes_back_to_a_block(bug, no_pipelining):
    def kernel(x, out):
        target = pl.BlockSpec((8, 128), lambda i: (i % 3 if bug else i // 2, 0))
        run = pltpu.emit_pipeline(copy, grid=(6,), in_specs=[ROWS], out_specs=[target], no_pipelining=no_pipelining)
        run(x, out)  # !

    x = normal(48, 128)
    expected = x.reshape(3, 16, 128)[:, 8:].reshape(24, 128)
    simulate(in_hbm(kernel, 24), x).is_clean_unless(bug, "output-block-revisited", expected, "warning")


def test_each_run_of_a_pipeline_may_write_the_same_blocks():
    def kernel(x, out):
        @pl.loop(0, 2)
        def _(half):
            pltpu.emit_pipeline(copy, grid=(3,), in_specs=[ROWS], out_specs=[ROWS])(x.at[pl.ds(24 * half, 24)], out)

    x = normal(48, 128)
    simulate(in_hbm(kernel, 24), x).is_clean(x[24:])


def test_a_pipeline_that_reloads_a_block_may_come_back_to_it():
    def add(x, total, out):
        out[...] = total[...] + x[...]

    def kernel(x, out):
        pltpu.sync_copy(x.at[:32], out)
        again = pl.BlockSpec((8, 128), lambda i: (i % 4, 0))
        pltpu.emit_pipeline(add, grid=(8,), in_specs=[ROWS, again], out_specs=[again])(x, out, out)

    x = normal(64, 128)
    simulate(in_hbm(kernel, 32), x).is_clean(2 * x[:32] + x[32:])


@both
def test_blocks_of_emit_pipeline_overlap(bug):
    def kernel(x, out):
        spec = elements(16, lambda i: jnp.where(i == 2, 16 - 8 * bug, 32 * i))
        pltpu.emit_pipeline(copy, grid=(3,), in_specs=[spec], out_specs=[spec])(x, out)  # !
        if bug:
            pltpu.sync_copy(x, out)

    x = normal(48, 128)
    simulate(in_hbm(kernel, 48), x).is_clean_unless(bug, "output-blocks-overlap", x, "warning")


@pytest.mark.parametrize(("step", "source_step", "severity"), [(16, 16, None), (8, 8, "warning"), (8, 16, "error")])
def test_element_blocks_overlap(step, source_step, severity):
    source = elements(16, lambda i: source_step * i)
    target = pl.BlockSpec((pl.Element(16), pl.Element(128)), lambda i: (step * i, 0))  # !
    call = pl.pallas_call(copy, like(16 + 2 * step, 128), grid=(3,), in_specs=[source], out_specs=target)
    x = normal(48, 128)
    simulate(call, x).is_clean_unless(severity, "output-blocks-overlap", x, severity)


def test_element_blocks_need_not_be_aligned_or_in_order():
    target = pl.BlockSpec((pl.Element(16, (8, 8)), pl.Element(128)), lambda i: (16 * (2 - i), 0))
    call = pl.pallas_call(lambda out: out.set(jnp.full(out.shape, 1.0)), like(32, 128), grid=(3,), out_specs=target)
    simulate(call).is_clean(np.ones((32, 128)))


def test_no_pipelining_may_round_a_partial_block_up():
    def kernel(x, out):
        pltpu.emit_pipeline(copy, grid=(3,), in_specs=[ROWS], out_specs=[ROWS], no_pipelining=True)(x, out)

    x = normal(20, 128)
    simulate(in_hbm(kernel, 20), x).is_clean(x)


def test_no_pipelining_over_refs_that_need_no_buffer():
    def kernel(x, out):
        spec = pl.BlockSpec((8, 128), lambda i: (i, 0), memory_space=pltpu.VMEM)
        pltpu.emit_pipeline(copy, grid=(2,), in_specs=[spec], out_specs=[spec], no_pipelining=True)(x, out)

    x = normal(16, 128)
    simulate(pl.pallas_call(kernel, like(16, 128), in_specs=[VMEM], out_specs=VMEM), x).is_clean(x)


@pytest.mark.parametrize("seed", range(20))
def test_the_search_for_overlaps_agrees_with_marking_every_element(seed):
    random, written, marks = np.random.default_rng(seed), WrittenBlocks(), np.zeros((4, 40, 40), bool)
    step = (4, 3)[seed % 2]
    starts = sorted(random.integers(0, (4, 9, 9), (12, 3)).tolist())
    for row, first, second in [*starts, *random.integers(0, (4, 9, 9), (12, 3)).tolist()]:
        key = (row, slice(step * first, step * first + 4), slice(step * second, step * second + 4), ...)
        assert bool(written.add(key)) == marks[key].any()
        marks[key] = True


def test_a_block_with_a_single_buffer_is_not_reloaded_either():
    def kernel(x, out):
        written = pl.BlockSpec((8, 128), lambda i, j: (j, 0), pipeline_mode=pl.Buffered(1))
        specs = {"in_specs": [pl.BlockSpec((8, 128), lambda i, j: (j, i))], "out_specs": [written]}
        pltpu.emit_pipeline(lambda x, out: out.set(x[...]), grid=(3, 2), **specs)(x, out)

    simulate(in_hbm(kernel, 16), normal(16, 384)).has_fault("output-block-revisited", "warning")
