import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import config
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from memories import DMA, FIRST_ROWS, HBM, ROWS, TILE, semantics
from outcomes import both, like, normal, simulate


def double(x, out):
    out[...] = 2 * x[...]


def accumulate(axis):
    def kernel(x, out):
        pl.when(pl.program_id(axis) == 0)(lambda: out.set(jnp.zeros_like(out)))
        out[...] += x[...]

    return kernel


def test_partial_and_squeezed_blocks():
    spec = pl.BlockSpec((None, 8, 128), lambda b, i, j: (b, i, j))
    x = normal(2, 20, 200)
    simulate(pl.pallas_call(double, like(*x.shape), grid=(2, 3, 2), in_specs=[spec], out_specs=spec), x).is_clean(2 * x)


def test_element_blocks_overlap_and_reach_into_their_padding():
    def kernel(x, out):
        out[...] = x[8:] + jnp.where(pl.program_id(0) > 0, x[:8], 0)

    spec = pl.BlockSpec((pl.Element(16, (8, 0)), pl.Element(128)), lambda i: (8 * i, 0))
    x = normal(24, 128)
    call = pl.pallas_call(kernel, like(24, 128), grid=(3,), in_specs=[spec], out_specs=ROWS)
    simulate(call, x).is_clean(x + np.pad(x[:16], [(8, 0), (0, 0)]))


@pytest.mark.parametrize("steps", [1, 3])
def test_a_dynamic_grid(steps):
    def call(count, x):
        return pl.pallas_call(accumulate(0), like(8, 128), grid=(count,), in_specs=[ROWS], out_specs=FIRST_ROWS)(x)

    x = normal(32, 128)
    simulate(jax.jit(call), steps, x).is_clean(x.reshape(4, 8, 128)[:steps].sum(0), 1e-6)


@pytest.mark.parametrize("page", [-1, 2, 3])
def test_a_prefetched_block_index_must_lie_in_the_array(page):
    spec = pltpu.PrefetchScalarGridSpec(1, (1,), [pl.BlockSpec((8, 128), lambda i, table: (table[i], 0))], ROWS)  # !
    x, call = normal(24, 128), pl.pallas_call(lambda _, x, out: double(x, out), like(8, 128), grid_spec=spec)
    simulate(call, np.array([page], np.int32), x).is_clean_unless(page != 2, "block-out-of-bounds", 2 * x[16:])


def test_a_write_to_an_input_block_lasts_until_its_index_changes():
    def kernel(x, out):
        x[...] += 1
        out[...] = x[...]

    x, spec = np.zeros((16, 128), np.float32), pl.BlockSpec((8, 128), lambda i: (i // 2, 0))
    call = pl.pallas_call(kernel, like(32, 128), grid=(4,), in_specs=[spec], out_specs=ROWS)
    simulate(call, x).is_clean(np.repeat([1, 2, 1, 2], 8 * 128).reshape(32, 128))


@both
def test_an_output_block_is_revisited_only_under_revisit_mode_any(bug):
    mode = None if bug else pl.Buffered(1, revisit=pl.RevisitMode.ANY)
    source = pl.BlockSpec((8, 128), lambda k, i: (i, k))
    target = pl.BlockSpec((8, 128), lambda k, i: (i, 0), pipeline_mode=mode)  # !
    x, call = (
        normal(16, 256),
        pl.pallas_call(accumulate(0), like(16, 128), grid=(2, 2), in_specs=[source], out_specs=target),
    )
    simulate(call, x).is_clean_unless(bug, "output-block-revisited", x[:, :128] + x[:, 128:])


@pytest.mark.parametrize("blocks", [2, 3])
def test_an_alias_reloads_a_block_only_if_its_write_back_has_had_two_steps(blocks):
    spec = pl.BlockSpec((8, 128), lambda k, i: (i, 0))  # !
    x = normal(8 * blocks, 128)
    specs = {"in_specs": [spec], "out_specs": spec, "input_output_aliases": {0: 0}}
    outcome = simulate(pl.pallas_call(double, like(*x.shape), grid=(2, blocks), **specs), x)
    outcome.is_clean_unless(blocks == 2, "prefetch-before-write-back", 4 * x)


@pytest.mark.parametrize(("device", "severity"), [("tpu-v5p", "error"), ("tpu-v6e", "warning")])
@both
def test_scratch_may_be_reused_by_parallel_indices_but_not_inherited(bug, device, severity):
    def kernel(x, out, offset):
        pl.when((pl.program_id(0) == 0) | (not bug))(lambda: offset.set(jnp.ones_like(offset)))
        out[...] = x[...] + offset[...]  # !

    x, specs = normal(24, 128), {"in_specs": [ROWS], "out_specs": ROWS, "scratch_shapes": [TILE]}
    call = pl.pallas_call(kernel, like(24, 128), grid=(3,), compiler_params=semantics("parallel"), **specs)
    simulate(call, x, device=device).is_clean_unless(bug, "false-parallel-axis", x + 1, severity)


@pytest.mark.parametrize("by_copy", [False, True])
@both
def test_parallel_indices_may_share_an_output_only_with_the_same_bytes(bug, by_copy):
    def kernel(out, scratch):
        target = scratch if by_copy else out
        target[...] = jnp.full((8, 128), 1.0 + pl.program_id(0) * bug)
        if by_copy:
            pltpu.sync_copy(scratch, out)

    specs = {"out_specs": HBM if by_copy else FIRST_ROWS, "scratch_shapes": [TILE]}
    call = pl.pallas_call(kernel, like(8, 128), grid=(2,), compiler_params=semantics("parallel"), **specs)
    simulate(call, device="tpu-v4").is_clean_unless(bug, "false-parallel-axis", np.ones((8, 128)))


@both
def test_a_prefetch_must_not_cross_a_parallel_axis(bug):
    def kernel(x, out, slots, sems):
        def fetch(i):
            return pltpu.make_async_copy(x.at[i], slots.at[i % 2], sems.at[i % 2])

        i = pl.program_id(0)
        pl.when(i == 0)(lambda: fetch(0).start())
        pl.when(i < 2)(lambda: fetch(i + 1).start())
        fetch(i).wait()  # !
        out[...] = slots[i % 2]

    x, scratch = normal(3, 8, 128), [pltpu.VMEM((2, 8, 128), jnp.float32), DMA((2,))]
    specs = {"in_specs": [HBM], "out_specs": ROWS, "scratch_shapes": scratch}
    call = pl.pallas_call(
        kernel, like(24, 128), grid=(3,), compiler_params=semantics("parallel" if bug else "arbitrary"), **specs
    )
    simulate(call, x, device="tpu-v5p").is_clean_unless(bug, "false-parallel-axis", x.reshape(24, 128))


def test_an_inner_parallel_axis_keeps_its_own_scratch_across_the_outer_one():
    def kernel(x, out, sums):
        k, i = pl.program_id(0), pl.program_id(1)
        pl.when(k == 0)(lambda: sums.at[i].set(jnp.zeros((8, 128))))
        sums[i] += x[...]
        out[...] = sums[i]

    x, spec = normal(16, 256), pl.BlockSpec((8, 128), lambda k, i: (i, k))
    specs = {"in_specs": [spec], "out_specs": spec, "scratch_shapes": [pltpu.VMEM((2, 8, 128), jnp.float32)]}
    call = pl.pallas_call(
        kernel, like(16, 256), grid=(2, 2), compiler_params=semantics("arbitrary", "parallel"), **specs
    )
    simulate(call, x, device="tpu-v5p").is_clean(np.hstack([x[:, :128], x[:, :128] + x[:, 128:]]))


def in_hbm(kernel, out):
    return pl.pallas_call(kernel, out, in_specs=[HBM], out_specs=HBM)


@pytest.mark.parametrize("buffers", [1, 2, 3])
def test_emit_pipeline_with_partial_blocks(buffers):
    source = pl.BlockSpec((16, 128), lambda i: (i, 0), pipeline_mode=pl.Buffered(buffers))
    target = pl.BlockSpec((16, 128), lambda i: (i, 0))

    def kernel(x, out):
        pltpu.emit_pipeline(double, grid=(4,), in_specs=[source], out_specs=[target])(x, out)

    x = normal(52, 128)
    simulate(in_hbm(kernel, like(52, 128)), x).is_clean(2 * x)


def test_emit_pipeline_with_bounded_slices():
    spec = pl.BlockSpec((pl.BoundedSlice(16), 128), lambda i: (pl.ds(8 * i, 8 * i + 8), 0))

    def kernel(x, out):
        pltpu.emit_pipeline(double, grid=(2,), in_specs=[spec], out_specs=[spec])(x, out)

    x = normal(24, 128)
    simulate(in_hbm(kernel, like(24, 128)), x).is_clean(2 * x)


def test_nested_pipelines():
    def outer(x, out):
        pltpu.emit_pipeline(double, grid=(2,), in_specs=[ROWS], out_specs=[ROWS])(x, out)

    def kernel(x, out):
        halves = pl.BlockSpec((16, 128), lambda i: (i, 0))
        pltpu.emit_pipeline(outer, grid=(2,), in_specs=[halves], out_specs=[halves])(x, out)

    x = normal(32, 128)
    simulate(in_hbm(kernel, like(32, 128)), x).is_clean(2 * x)


@both
def test_emit_pipeline_does_not_keep_a_block_that_it_has_written_back(bug):
    order = (lambda a, b: (b, a)) if bug else (lambda a, b: (a, b))
    source, target = pl.BlockSpec((8, 128), order), pl.BlockSpec((8, 128), lambda *ab: (order(*ab)[0], 0))

    def kernel(x, out):
        pltpu.emit_pipeline(accumulate(1 - bug), grid=(3, 3), in_specs=[source], out_specs=[target])(x, out)

    x = normal(24, 384)
    outcome = simulate(in_hbm(kernel, like(24, 128)), x)
    if bug:
        assert {finding.code for finding in outcome.findings} == {"garbage-reaches-output", "output-block-revisited"}
    else:
        outcome.is_clean(x.reshape(24, 3, 128).sum(1), tolerance=1e-6)


def test_emit_pipeline_as_a_primitive_knows_its_grid():
    def step(x, out):
        out[...] = x[...] + 10 * pl.program_id(0) + pl.num_programs(0)

    def kernel(x, out):
        pltpu.emit_pipeline(step, grid=(2,), in_specs=[ROWS], out_specs=[ROWS])(x, out)

    x = np.zeros((16, 128), np.float32)
    with config.use_emit_pipeline_primitive(True):
        simulate(in_hbm(kernel, like(16, 128)), x).is_clean(x + np.repeat([2, 12], 8)[:, None])


@both
def test_a_copy_from_an_input_block_must_end_with_its_step(bug):
    def kernel(x, out, sem):
        step = pl.program_id(0)
        copy = pltpu.make_async_copy(x, out.at[step], sem)
        pl.when(bug & (step > 0))(copy.wait)
        copy.start()  # !
        pl.when((not bug) | (step == 2))(copy.wait)

    x = normal(24, 128)
    call = pl.pallas_call(kernel, like(3, 8, 128), grid=(3,), in_specs=[ROWS], out_specs=HBM, scratch_shapes=[DMA])
    simulate(call, x).is_clean_unless(bug, "access-outside-lifetime", x.reshape(3, 8, 128))


@both
def test_the_cores_of_a_parallel_axis_can_signal_each_other(bug):
    def kernel(x, staging, out, ready):
        core = pl.program_id(0)
        pltpu.sync_copy(x, staging.at[core])  # !
        pl.semaphore_signal(ready, core_index=core if bug else 1 - core)
        pl.semaphore_wait(ready)
        pltpu.sync_copy(staging.at[1 - core], out)  # !

    def swap_halves(x):
        specs = {"in_specs": [ROWS], "out_specs": [HBM, ROWS], "scratch_shapes": [pltpu.SemaphoreType.REGULAR]}
        shapes = [like(2, 8, 128), like(16, 128)]
        return pl.pallas_call(kernel, shapes, grid=(2,), compiler_params=semantics("parallel"), **specs)(x)[1]

    x = normal(16, 128)
    simulate(swap_halves, x, device="tpu-v5p").is_clean_unless(bug, "overlapping-copies", np.roll(x, 8, 0))


@pytest.mark.parametrize("distance", [1, 2])
def test_a_copy_from_the_alias_of_an_output_must_leave_its_write_back_a_step(distance):
    def kernel(x, out):
        step = pl.program_id(0)
        pltpu.sync_copy(x.at[pl.ds(jnp.where(step < distance, step, step - distance) * 8, 8)], out)  # !
        out[...] += 1

    x, specs = np.zeros((32, 128), np.float32), {"in_specs": [HBM], "out_specs": ROWS, "input_output_aliases": {0: 0}}
    outcome = simulate(pl.pallas_call(kernel, like(32, 128), grid=(4,), **specs), x)
    outcome.is_clean_unless(distance == 1, "prefetch-before-write-back", x + np.repeat([1, 2], 16)[:, None])


@both
def test_a_copy_to_the_alias_of_an_input_must_not_meet_its_prefetch(bug):
    def kernel(x, out):
        x[...] += 1
        pltpu.sync_copy(x, out.at[pl.ds((pl.program_id(0) + bug) * 8, 8)])  # !

    x, specs = normal(32, 128), {"in_specs": [ROWS], "out_specs": HBM, "input_output_aliases": {0: 0}}
    outcome = simulate(pl.pallas_call(kernel, like(32, 128), grid=(3,), **specs), x)
    outcome.is_clean_unless(bug, "prefetch-before-write-back", np.vstack([x[:24] + 1, x[24:]]))


def test_an_alias_that_is_never_read_does_not_excuse_a_revisit():
    target = pl.BlockSpec((8, 128), lambda k, i: (i, 0))  # !
    specs = {"in_specs": [HBM], "out_specs": target, "input_output_aliases": {0: 0}}
    call = pl.pallas_call(lambda _, out: out.set(jnp.ones_like(out)), like(32, 128), grid=(2, 4), **specs)
    simulate(call, normal(32, 128)).has_fault("output-block-revisited")


@pytest.mark.parametrize("flat", [False, True])
@both
def test_the_padding_of_a_partial_block_is_garbage_in_a_slot_that_was_used_before(bug, flat):
    x = normal(2176) if flat else normal(40, 128)
    size, blocks = (1024, (1024,)) if flat else (16, (16, 128))

    def kernel(x, out):
        def step(block):
            position = pl.program_id(0) * size + jax.lax.broadcasted_iota(jnp.int32, blocks, 0)
            out[...] += block[...] if bug else jnp.where(position < x.shape[0], block[...], 0)  # !

        out[...] = jnp.zeros_like(out)
        pltpu.emit_pipeline(step, grid=(3,), in_specs=[pl.BlockSpec(blocks, lambda i: (i, 0)[: len(blocks)])])(x)

    expected = np.concatenate([x, np.zeros((3 * size - len(x), *blocks[1:]))]).reshape(3, *blocks).sum(0)
    outcome = simulate(pl.pallas_call(kernel, like(*blocks), in_specs=[HBM]), x)
    outcome.is_clean_unless(bug, "garbage-reaches-output", expected, tolerance=1e-6)


@both
def test_stale_scratch_may_pad_an_output_of_a_parallel_axis_but_not_be_all_of_it(bug):
    def kernel(x, out, staging):
        pl.when(pl.program_id(0) == 0)(lambda: staging.set(x[...]))
        if not bug:
            staging[:4] = x[:4]
        out[...] = staging[...]

    x, specs = normal(16, 128), {"in_specs": [ROWS], "out_specs": ROWS, "scratch_shapes": [TILE]}
    call = pl.pallas_call(kernel, like(16, 128), grid=(2,), compiler_params=semantics("parallel"), **specs)
    simulate(jax.jit(lambda x: call(x)[:12]), x, device="tpu-v5p").is_clean_unless(bug, "false-parallel-axis", x[:12])


@both
def test_parallel_indices_may_change_an_input_block_only_if_each_fetches_its_own(bug):
    def kernel(x, out):
        x[...] *= 2
        out[...] = x[...]

    x, specs = np.ones((16, 128), np.float32), {"in_specs": [FIRST_ROWS if bug else ROWS], "out_specs": ROWS}
    call = pl.pallas_call(kernel, like(16, 128), grid=(2,), compiler_params=semantics("parallel"), **specs)
    simulate(call, x, device="tpu-v5p").is_clean_unless(bug, "false-parallel-axis", 2 * x)
