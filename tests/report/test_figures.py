"""`run.launches`, against numbers worked out by formula."""

import linecache

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import shown
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc
from outcomes import like

import pallasim
from pallasim.events import Traffic

IN_SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)


def source(locations):
    return [linecache.getline(at.file, at.line).strip() for at in locations]


@pytest.mark.parametrize("semantics", [("parallel", "parallel", "arbitrary"), ("arbitrary", "parallel", "arbitrary")])
def test_a_blocked_matmul(record, semantics):
    m, k, n, block = 256, 512, 384, 128
    run = record(lambda: shown.matmul(m, k, n, block, semantics))
    [launch] = run.launches
    rows, depth, columns = m // block, k // block, n // block
    assert (launch.count, launch.steps, launch.flops) == (1, rows * depth * columns, 2 * m * k * n)
    assert launch.vector_flops == m * n * depth
    assert launch.operands == {
        "x_ref": Traffic(2 * m * k * columns, 0, rows * depth * (columns - 1), 2 * m * k * (columns - 1)),
        "y_ref": Traffic(2 * k * n * rows, 0, depth * columns * (rows - 1), 2 * k * n * (rows - 1)),
        "out_ref": Traffic(0, 4 * m * n),
    }
    assert launch.compute_seconds == pytest.approx(2 * m * k * n / run.chip.bf16_ops_per_second)
    assert launch.roofline_seconds == pytest.approx(launch.bytes_moved / run.chip.bytes_per_second)
    assert source(launch.unexecuted) == ["out_ref[...] = -total[...]  # never runs"]


def test_a_block_that_stays_is_fetched_once_and_padding_does_not_move(record):
    [launch] = record(lambda: shown.matmul(m=200, k=128)).launches
    assert launch.operands["x_ref"] == Traffic(bytes_read=2 * 200 * 128)
    assert launch.operands["out_ref"] == Traffic(bytes_written=4 * 200 * 384)


def test_a_gpu_matmul_whose_cache_could_serve_the_refetches(record):
    run = record(shown.warp_specialised_matmul, "h100")
    [launch], (m, k, n) = run.launches, (128, 256, 64)
    assert launch.flops == 2 * m * k * n
    assert launch.operands == {
        "x_ref": Traffic(2 * m * k),
        "y_ref": Traffic(2 * 2 * k * n, 0, k // 64, 2 * k * n),
        "out_ref": Traffic(0, 4 * m * n),
    }
    assert launch.memory_seconds == pytest.approx((2 * m * k + 2 * k * n + 4 * m * n) / run.chip.bytes_per_second)
    assert not launch.idle_copies


@pytest.mark.parametrize("trips", [0, 3, 200_000])
def test_loops_and_branches_that_depend_on_data(record, trips):
    """The longest runs as native code."""

    def kernel(trips_ref, out_ref):
        out_ref[...] = jnp.zeros_like(out_ref)

        @pl.loop(0, trips_ref[0])
        def _(i):
            @pl.when(lax.rem(i, 2) == 1)
            def _():
                out_ref[...] += 1

    def launch():
        assert (pl.pallas_call(kernel, like(8, 128), in_specs=[IN_SMEM])(np.int32([trips])) == trips // 2).all()

    run = record(launch)
    [figures] = run.launches
    assert not run.findings
    assert figures.vector_flops == trips // 2 * 8 * 128
    assert ("out_ref[...] += 1" in source(figures.unexecuted)) == (trips == 0)


def test_a_gather_moves_only_its_rows(record):
    def kernel(table, ids, out, local_ids, rows):
        pltpu.sync_copy(ids, local_ids)
        pltpu.sync_copy(table.at[local_ids], rows)
        pltpu.sync_copy(rows, out)
        plsc.subcore_barrier()

    def launch():
        mesh = plsc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="subcore", num_cores=1, num_subcores=2)
        scratch = [pltpu.VMEM((16,), jnp.int32), pltpu.VMEM((16, 128), jnp.float32)]
        call = pl.kernel(kernel, out_type=like(16, 128), mesh=mesh, scratch_types=scratch)
        call(np.ones((100, 128), np.float32), np.arange(16, dtype=np.int32))

    [figures] = record(launch, "tpu-7x").launches
    assert figures.operands["table"] == Traffic(bytes_read=2 * 16 * 128 * 4)
    assert [space.name for space in figures.memory] == ["VMEM of a subcore"]
    barriers = [event for event in figures.timelines[0].events if event.name == "barrier"]
    assert sorted(len(event.causes) for event in barriers) == [0, 1] and barriers[0].end == barriers[1].end


def test_a_copy_awaited_at_once_is_pointed_out_and_a_prefetch_is_not(record):
    [launch] = record(programs.clean).launches
    assert list(launch.idle_copies.values()) == [1]
    assert not record(shown.double_buffered_sum).launches[0].idle_copies


def test_the_memory_map_has_padding_and_copies(record):
    [vmem] = record(shown.double_buffered_sum).launches[0].memory
    assert [(each.name, each.data, each.size) for each in vmem.buffers] == [
        ("out_ref", 5 * 128 * 4, 8 * 128 * 4),
        ("buffer", 2 * 5 * 128 * 4, 2 * 8 * 128 * 4),
    ]
    [vmem] = record(shown.matmul).launches[0].memory
    assert [each.copies for each in vmem.buffers] == [2, 2, 2, 1]


def test_a_kernel_that_does_not_fit_still_has_its_map(record):
    [launch] = record(lambda: shown.matmul(4096, 8192, 4096, block=4096)).launches
    assert launch.count == 0 and launch.memory[0].used > launch.memory[0].capacity


def test_further_schedules_count_once(record):
    call = pl.pallas_call(lambda x_ref, out_ref: out_ref.set(x_ref[...] + 1), like(8, 128))
    [launch] = record(lambda: call(np.ones((8, 128), np.float32)), schedules=3).launches
    assert (launch.count, launch.vector_flops) == (1, 8 * 128)


def test_devices_that_never_meet_are_one_launch(record):
    call = pl.pallas_call(lambda x_ref, out_ref: out_ref.set(x_ref[...] + 1), like(8, 128))
    [launch] = record(lambda: shown.on_devices(call, 4)(np.ones((32, 128), np.float32))).launches
    [timeline] = launch.timelines
    assert (launch.count, launch.devices, launch.vector_flops) == (1, 4, 32 * 128)
    assert len({event.thread for event in timeline.events}) == 4
    assert len({event.number for event in timeline.events}) == timeline.total


def test_repeated_launches_fold_into_one_entry_and_one_timeline(record):
    compiled = jax.jit(shown.double_buffered_sum)
    [figures] = record(lambda: [function() for function in [compiled] * 50 + [shown.double_buffered_sum] * 2]).launches
    assert (figures.count, figures.operands["x_ref"].bytes_read) == (52, 52 * 4 * 5 * 128 * 4)
    assert len(figures.timelines) == 1


def test_a_function_compiled_without_figures_gets_them_later(record):
    function = jax.jit(shown.matmul)
    with pallasim.simulate("tpu-v6e") as run:
        function()
    with pytest.raises(pallasim.UsageError, match="record=True"):
        _ = run.launches
    assert record(function).launches[0].flops


def test_a_nested_simulation_counts_in_the_outer_one(record):
    run = record(pallasim.simulate("tpu-v5e")(shown.matmul))
    assert [launch.device for launch in run.launches] == ["tpu-v5e"]


def test_a_rerun_with_other_garbage_does_not_replace_the_figures():
    def kernel(out_ref, unwritten):
        out_ref[...] = jnp.zeros_like(out_ref)

        @pl.when(unwritten[0] == 7)
        def _():
            out_ref[...] += 1

    call = pl.pallas_call(kernel, like(8, 128), grid=(4,), scratch_shapes=[pltpu.SMEM((1,), jnp.int32)])
    with pallasim.simulate("tpu-v6e", record=True, ignore="garbage-decides-control") as run:
        call()
    assert [launch.steps for launch in run.launches] == [4]
