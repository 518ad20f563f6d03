"""Indirect copies, pushes without a semaphore, and cores that repeat each other's writes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc
from subcores import DMA, LANES, both, needs_jax_12, run, shared, subcore, vmem

TABLE = np.arange(32 * 128, dtype=np.int32).reshape(32, 128)
IDS = LANES * 7 % 32
ROWS = TABLE[IDS]


@pytest.mark.parametrize("stray", [None, -1, 32])
def test_a_gather_names_the_index_that_is_out_of_range(stray):
    def kernel(table, ids, out, my_ids, rows):
        pltpu.sync_copy(ids, my_ids)
        pltpu.sync_copy(table.at[my_ids], rows)  # !
        pltpu.sync_copy(rows, out)

    ids = IDS if stray is None else np.where(LANES == 5, stray, IDS)
    result = run(kernel, [TABLE, ids], ROWS, vmem(16), vmem(16, 128))
    result.is_clean_unless(stray, "copy-out-of-bounds", ROWS)
    assert [each.locations[0].label for each in result.findings] == [f"element 5 of `my_ids` is {stray}"] * bool(stray)


@both
def test_a_scatter_with_indices_in_registers(bug):
    def kernel(x, out, rows):
        pltpu.sync_copy(x, rows)
        pltpu.sync_copy(rows, out.at[15 + bug - jnp.arange(16)])  # !

    run(kernel, [ROWS], ROWS, vmem(16, 128)).is_clean_unless(bug, "copy-out-of-bounds", ROWS[::-1])


def test_a_gather_of_some_columns_that_adds():
    def kernel(table, out, rows):
        pltpu.sync_copy(table.at[jnp.arange(16), pl.ds(0, 64)], rows)
        pltpu.sync_copy(table.at[jnp.arange(16) // 2, pl.ds(64, 64)], rows, add=True)
        pltpu.sync_copy(rows, out)

    expected = TABLE[:16, :64] + TABLE[LANES // 2, 64:]
    run(kernel, [TABLE], expected, vmem(16, 64), use_tc_tiling_on_sc=False).is_clean(expected)


@both
def test_ignored_indices_leave_their_rows_alone(bug):
    def kernel(table, ids, out, my_ids, rows):
        pltpu.sync_copy((ids, table.at[pl.ds(0, 16)]), (my_ids, rows))
        pltpu.sync_copy(table.at[plsc.Indices(my_ids, ignored_value=-2 if bug else -1)], rows)  # !
        pltpu.sync_copy(rows, out)

    ids = np.where(LANES % 4, IDS, -1)
    expected = TABLE[np.where(ids < 0, LANES, ids)]
    run(kernel, [TABLE, ids], ROWS, vmem(16), vmem(16, 128)).is_clean_unless(bug, "copy-out-of-bounds", expected)


@both
def test_indices_are_read_until_the_wait(bug):
    def kernel(table, ids, out, my_ids, rows, sem):
        pltpu.sync_copy(ids, my_ids)
        copy = pltpu.async_copy(table.at[my_ids], rows, sem)  # !
        if not bug:
            copy.wait()
        my_ids[...] += 1  # !
        if bug:
            copy.wait()
        pltpu.sync_copy(rows, out)

    run(kernel, [TABLE, IDS], ROWS, vmem(16), vmem(16, 128), DMA).is_clean_unless(bug, "write-before-wait", ROWS)


@both
def test_indices_must_have_arrived(bug):
    def kernel(table, ids, out, my_ids, rows, sem):
        copy = pltpu.async_copy(ids, my_ids, sem)  # !
        if not bug:
            copy.wait()
        pltpu.sync_copy(table.at[my_ids], rows)  # !
        if bug:
            copy.wait()
        pltpu.sync_copy(rows, out)

    run(kernel, [TABLE, IDS], ROWS, vmem(16), vmem(16, 128), DMA).is_clean_unless(bug, "overlapping-copies", ROWS)


@both
def test_indices_must_have_been_written(bug):
    def kernel(table, ids, out, my_ids, rows):
        first = pl.ds(0, 8 if bug else 16)
        pltpu.sync_copy(ids.at[first], my_ids.at[first])
        pltpu.sync_copy(table.at[my_ids], rows)  # !
        pltpu.sync_copy(rows, out)

    run(kernel, [TABLE, IDS], ROWS, vmem(16), vmem(16, 128)).is_clean_unless(bug, "garbage-decides-control", ROWS)


@pytest.mark.parametrize("fault", [None, "no add", "no first barrier", "no second barrier"])
def test_subcores_may_add_to_the_same_rows_between_barriers(fault):
    def kernel(x, out, total, rows):
        pltpu.sync_copy(x, rows)
        pl.when(subcore() == 0)(lambda: pltpu.sync_copy(rows, total))
        if fault != "no first barrier":
            plsc.subcore_barrier()
        rows[0, pl.ds(0, 16)] += subcore()
        pltpu.sync_copy(rows, total.at[jnp.arange(16) // 2], add=fault != "no add")  # !
        if fault != "no second barrier":
            plsc.subcore_barrier()
        pl.when(subcore() == 0)(lambda: pltpu.sync_copy(total, out))

    expected = ROWS.copy()
    np.add.at(expected, LANES // 2, 4 * ROWS)
    expected[0, :16] += 6
    result = run(kernel, [ROWS], ROWS, shared(16, 128), vmem(16, 128), subcores=4)
    if fault == "no add":
        assert {finding.code for finding in result.findings} == {"overlapping-copies", "scatter-repeats-row"}
    else:
        result.is_clean_unless(fault, "overlapping-copies", expected)


@both
def test_cores_may_write_one_place_only_with_the_same_bytes(bug):
    def kernel(out, v):
        v[...] = jnp.arange(16) + jnp.where(jnp.arange(16) == 9, subcore() // 3 * bug, 0)
        pltpu.sync_copy(v, out)  # !

    result = run(kernel, [], LANES, vmem(16), subcores=4, cores=2).apart_from_replicas()
    result.is_clean_unless(bug, "overlapping-copies", LANES)


@both
def test_work_must_be_split_over_the_cores_too(bug):
    def kernel(x, out):
        me = subcore() if bug else 8 * jax.lax.axis_index("core") + subcore()
        pltpu.sync_copy(x.at[me], out.at[me])  # !

    run(kernel, [ROWS], ROWS, subcores=8, cores=2, ignore="output-unwritten").is_clean_unless(
        bug, "replicated-write", ROWS
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_repeated_write_still_races_what_follows_it(seed):
    def kernel(out, v):
        v[...] = jnp.arange(16)
        pltpu.sync_copy(v, out)  # !

        @pl.when(subcore() == 1)
        def _():
            v[...] += 1
            pltpu.sync_copy(v, out)  # !

    run(kernel, [], LANES, vmem(16), subcores=2, seed=seed).apart_from_replicas().has_fault("overlapping-copies")


@both
def test_scatters_from_two_subcores_may_share_a_row_only_if_they_agree_on_it(bug):
    def kernel(table, out, rows):
        mine = jnp.arange(16) + 15 * subcore()
        pltpu.sync_copy(table.at[mine + bug * subcore()], rows)
        pltpu.sync_copy(rows, out.at[mine])  # !

    result = run(kernel, [TABLE], TABLE[:31], vmem(16, 128), subcores=2).apart_from_replicas()
    result.is_clean_unless(bug, "overlapping-copies", TABLE[:31])


@needs_jax_12
@both
def test_waiting_for_one_push_without_a_semaphore_waits_for_all(bug):
    def kernel(x, out, v):
        pltpu.sync_copy(x, v)
        copies = [pltpu.async_copy(v.at[row], out.at[row], None) for row in range(16)]  # !
        if not bug:
            copies[3].wait()

    run(kernel, [ROWS], ROWS, vmem(16, 128)).is_clean_unless(bug, "copy-never-awaited", ROWS)


@needs_jax_12
@pytest.mark.parametrize("with_semaphore", [False, True])
@both
def test_the_source_of_a_push_is_free_once_its_read_is_awaited(bug, with_semaphore):
    def kernel(out, v, sem):
        for row in range(2):
            v[...] = jnp.arange(16) + row  # !
            copy = pltpu.make_async_copy(v, out.at[row], src_sem=sem if with_semaphore and not bug else None)
            copy.start()
            if not bug:
                copy.wait_read()
        copy.wait_write()

    expected = np.stack([LANES, LANES + 1])
    run(kernel, [], expected, vmem(16), DMA).is_clean_unless(bug, "write-before-wait", expected)


@needs_jax_12
def test_a_pipeline_that_fences_its_outputs_once():
    def kernel(x, out):
        def body(block, result):
            for row, column in np.ndindex(8, 8):
                result[row, pl.ds(16 * column, 16)] = block[row, pl.ds(16 * column, 16)] + 1

        spec = pl.BlockSpec((8, 128), lambda i: (i, 0))
        pltpu.emit_pipeline(body, grid=(4,), in_specs=[spec], out_specs=[spec], output_wait_read_only=True)(x, out)

    run(kernel, [TABLE], TABLE).is_clean(TABLE + 1)


@needs_jax_12
@both
def test_subcores_store_directly_to_their_slices_of_shared_vmem(bug):
    def kernel(out, everyones):
        plsc.slice_subcore_vmem_from_shared(everyones)[...] = jnp.arange(16) + 16 * subcore()  # !
        if not bug:
            plsc.subcore_barrier()
        pl.when(subcore() == 0)(lambda: pltpu.sync_copy(everyones, out))

    expected = np.arange(256, dtype=np.int32)
    result = run(kernel, [], expected, shared(256), subcores=16, use_tc_tiling_on_sc=False)
    result.is_clean_unless(bug, "unordered-access", expected)


@both
def test_a_scatter_may_name_a_row_twice_only_for_the_same_values(bug):
    def kernel(x, out, rows):
        pltpu.sync_copy(x, rows)
        pltpu.sync_copy(rows, out.at[jnp.arange(16) // 2])  # !

    rows = ROWS if bug else ROWS[:8].repeat(2, 0)
    run(kernel, [rows], ROWS[:8], vmem(16, 128)).is_clean_unless(bug, "scatter-repeats-row", ROWS[:8])


def test_a_scatter_may_repeat_its_ignored_value():
    def kernel(x, out, rows):
        pltpu.sync_copy(x, rows)
        pltpu.sync_copy(rows, out.at[plsc.Indices(jnp.minimum(jnp.arange(16), 8), ignored_value=8)])

    run(kernel, [ROWS], ROWS[:8], vmem(16, 128)).is_clean(ROWS[:8])


@needs_jax_12
@both
def test_wait_read_frees_the_source_of_a_scatter_and_does_not_finish_its_write(bug):
    def kernel(x, out, rows, sem):
        pltpu.sync_copy(x, rows)
        pltpu.async_copy(rows, out.at[jnp.arange(16)], sem).wait_read()  # !
        pltpu.sync_copy(out if bug else x, rows)  # !

    run(kernel, [ROWS], ROWS, vmem(16, 128), DMA).is_clean_unless(bug, "overlapping-copies", ROWS)


@needs_jax_12
def test_blind_spot_a_copy_into_vmem_without_a_semaphore_is_unsupported():
    def kernel(x, out, v):
        pltpu.async_copy(x, v, None).wait()  # !

    run(kernel, [LANES], LANES, vmem(16)).has_fault("unsupported")
