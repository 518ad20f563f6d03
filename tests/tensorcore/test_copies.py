import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from memories import DMA, HBM, REGULAR, SMEM, TILE, all_cores
from outcomes import both, like, normal, simulate


def from_hbm(kernel, out, *scratch, **options):
    return pl.pallas_call(kernel, out, in_specs=[HBM], scratch_shapes=scratch, **options)


@both
def test_a_buffer_is_read_only_after_its_copy_is_awaited(bug):
    def kernel(x, out, slots, sems):
        first = pltpu.async_copy(x.at[0], slots.at[0], sems.at[0])
        second = pltpu.async_copy(x.at[1], slots.at[1], sems.at[1])  # !
        first.wait()
        out[...] = slots[int(bug)]  # !
        second.wait()

    x = normal(2, 8, 128)
    outcome = simulate(from_hbm(kernel, like(8, 128), pltpu.VMEM(x.shape, x.dtype), DMA((2,))), x)
    outcome.is_clean_unless(bug, "read-before-wait", x[0])


@both
def test_the_source_of_a_copy_may_be_read_but_not_written(bug):
    def kernel(x, out, staging, sem):
        staging[...] = x[...]
        copy = pltpu.async_copy(staging, out, sem)  # !
        x[...] = staging[...]
        if bug:
            staging[3:4] = x[:1]  # !
        copy.wait()

    x = normal(8, 128)
    call = pl.pallas_call(kernel, like(8, 128), out_specs=HBM, scratch_shapes=[TILE, DMA])
    simulate(call, x).is_clean_unless(bug, "write-before-wait", x)


@both
def test_copies_into_interleaved_columns_overlap_only_if_they_share_one(bug):
    def kernel(x, out, sems):
        left = pltpu.async_copy(x, out.at[:, pl.ds(0, 256)], sems.at[0])  # !
        right = pltpu.async_copy(x, out.at[:, pl.ds(128 if bug else 256, 256)], sems.at[1])  # !
        left.wait()
        right.wait()

    x = normal(8, 256)
    simulate(from_hbm(kernel, like(8, 512), DMA((2,))), x).is_clean_unless(bug, "overlapping-copies", np.tile(x, 2))


@both
def test_a_race_is_seen_through_a_reshape_and_a_bitcast(bug):
    def kernel(x, out, pages, sem):
        pltpu.sync_copy(x.at[0], pages.at[0])
        copy = pltpu.async_copy(x.at[1], pages.at[1], sem)
        out[...] = pages.reshape(32, 128).bitcast(jnp.uint32)[pl.ds(8 * bug, 8)]  # !
        copy.wait()

    x = normal(2, 16, 128, dtype=jnp.bfloat16)
    halves = x[0].view(np.uint16).astype(np.uint32)
    outcome = simulate(from_hbm(kernel, like(8, 128, dtype=jnp.uint32), pltpu.VMEM(x.shape, x.dtype), DMA), x)
    outcome.is_clean_unless(bug, "read-before-wait", halves[::2] | halves[1::2] << 16)


@both
def test_many_copies_on_one_semaphore_are_done_after_the_last_wait(bug):
    def kernel(x, out, rows, sem):
        def copy(i):
            return pltpu.make_async_copy(x.at[i], rows.at[i], sem)

        pl.loop(0, 40)(lambda i: copy(i).start())
        pl.loop(0, 40 - bug)(lambda i: copy(i).wait())
        out[...] = rows[0]  # !
        if bug:
            copy(39).wait()

    x = normal(40, 8, 128)
    outcome = simulate(from_hbm(kernel, like(8, 128), pltpu.VMEM(x.shape, x.dtype), DMA), x)
    outcome.is_clean_unless(bug, "read-before-wait", x[0])
    assert not bug or "does not say which copy finished" in outcome.findings[0].notes[-1]


def test_a_fault_in_a_loop_is_one_finding_with_a_count_and_names():
    def kernel(x, out, buffer, sem):
        @pl.loop(0, 5)
        def _(i):
            copy = pltpu.async_copy(x, buffer, sem)
            out[...] = buffer[...]
            copy.wait()

    [finding] = simulate(from_hbm(kernel, like(8, 128), TILE, DMA), normal(8, 128)).findings
    assert (finding.kind, finding.count) == ("data-race", 5)
    assert [at.label for at in finding.locations] == ["reads buffer", "writes buffer, signals sem"]
    assert {at.file for at in finding.locations} == {__file__}


@pytest.mark.parametrize(("rows", "code"), [(8, "copy-never-awaited"), (16, None), (24, "deadlock")])
def test_a_wait_must_be_for_as_many_bytes_as_were_copied(rows, code):
    def kernel(x, out, spare, sem):
        pltpu.sync_copy(x.at[:16], out)
        pltpu.async_copy(x.at[:16], spare, sem)
        pltpu.make_async_copy(x.at[:rows], x.at[:rows], sem).wait()

    x = normal(24, 128)
    simulate(from_hbm(kernel, like(16, 128), pltpu.VMEM((16, 128), x.dtype), DMA), x).is_clean_unless(
        code, code, x[:16]
    )


@both
def test_a_semaphore_must_end_at_zero(bug):
    def kernel(x, out, sem):
        pl.semaphore_signal(sem, 2)  # !
        pl.semaphore_wait(sem, 1 if bug else 2)
        pltpu.sync_copy(x, out)

    x = normal(8, 128)
    simulate(from_hbm(kernel, like(8, 128), REGULAR), x).is_clean_unless(bug, "semaphore-left-nonzero", x)


@both
def test_a_scope_must_outlive_the_copies_of_its_buffer(bug):
    def kernel(x, out, sem):
        def stage(buffer):
            buffer[...] = x[...]
            copy = pltpu.async_copy(buffer, out, sem)  # !
            if not bug:
                copy.wait()

        pl.run_scoped(stage, TILE)
        if bug:
            pltpu.make_async_copy(out, out, sem).wait()

    x = normal(8, 128)
    call = pl.pallas_call(kernel, like(8, 128), out_specs=HBM, scratch_shapes=[DMA])
    simulate(call, x).is_clean_unless(bug, "buffer-freed-in-flight", x)


@pytest.mark.parametrize(("start", "rows", "fault"), [(8, 8, 0), (99, 0, 0), (16, 8, 1), (-8, 8, 1), (8, -8, 1)])
def test_a_copy_of_dynamic_size_stays_in_range_unless_it_is_empty(start, rows, fault):
    def kernel(where, x, out, sem):
        out[...] = jnp.zeros_like(out)
        size = pl.multiple_of(where[1], 8)
        source = x.at[pl.ds(pl.multiple_of(where[0] * (size != 0), 8) + where[0] * (size == 0) * 8, size)]
        pltpu.async_copy(source, out.at[pl.ds(0, size)], sem).wait()  # !

    x = normal(16, 128)
    call = pl.pallas_call(kernel, like(8, 128), in_specs=[SMEM, HBM], scratch_shapes=[DMA])
    outcome = simulate(call, np.array([start, rows], np.int32), x)
    outcome.is_clean_unless(fault, "copy-out-of-bounds", x[8:] * (rows > 0))


@pytest.mark.parametrize(
    ("rows", "start", "code"), [(24, 16, None), (20, 16, "copy-into-padding"), (20, 24, "copy-out-of-bounds")]
)
def test_a_copy_that_rounds_a_partial_tile_up_is_a_warning_and_one_past_it_an_error(rows, start, code):
    def kernel(start, x, out):
        pltpu.sync_copy(x.at[pl.ds(pl.multiple_of(start[0], 8), 8)], out)  # !
        out[4:] = jnp.zeros((4, 128))

    x, start = normal(rows, 128), np.array([start], np.int32)
    outcome = simulate(pl.pallas_call(kernel, like(8, 128), in_specs=[SMEM, HBM]), start, x)
    outcome.is_clean_unless(code, code, np.pad(x[16:20], [(0, 4), (0, 0)]))


def test_a_semaphore_index_out_of_range_is_an_error():
    def kernel(x, out, sems):
        pl.loop(0, 3)(lambda i: pltpu.async_copy(x, out, sems.at[i]).wait())  # !

    simulate(from_hbm(kernel, like(8, 128), DMA((2,))), normal(8, 128)).has_fault("index-out-of-bounds")


@both
def test_two_cores_write_apart_or_signal_each_other(bug):
    def kernel(x, out, buffer, ready):
        core = jax.lax.axis_index("core")

        @pl.when(core == 0)
        def _():
            pltpu.sync_copy(x, out.at[0])  # !
            if not bug:
                pl.semaphore_signal(ready, core_index=1)

        @pl.when(core == 1)
        def _():
            if not bug:
                pl.semaphore_wait(ready)
            pltpu.sync_copy(out.at[0], buffer)  # !
            pltpu.sync_copy(buffer, out.at[1])

    def call(x):
        return pl.kernel(kernel, out_type=like(2, 8, 128), mesh=all_cores(), scratch_types=[TILE, REGULAR])(x)

    x = normal(8, 128)
    for seed in range(3):
        simulate(call, x, device="tpu-v5p", seed=seed).is_clean_unless(bug, "overlapping-copies", np.stack([x, x]))


@pytest.mark.parametrize("later_stores", [0, 12], ids=["recent", "long ago"])
@both
def test_the_two_halves_of_a_word_are_apart(bug, later_stores):
    def kernel(x, out, sem):
        halves = out.bitcast(jnp.uint16)
        copy = pltpu.async_copy(x, halves.at[0], sem)  # !
        for _ in range(later_stores):
            pltpu.sync_copy(x, halves.at[1])
        halves[1 - bug : 2 - bug] = jnp.full((1, 128), 2, jnp.uint16)  # !
        copy.wait()

    outcome = simulate(from_hbm(kernel, like(1, 128, dtype=jnp.uint32), DMA), np.ones(128, np.uint16))
    outcome.findings = [each for each in outcome.findings if each.kind != "illegal"]  # a row is not a whole tile
    if bug:
        assert "write-before-wait" in {finding.code for finding in outcome.findings}
    else:
        outcome.is_clean(np.full((1, 128), 0x20001))


@both
def test_a_copy_onto_the_same_elements_changes_nothing(bug):
    def kernel(x, out, sem):
        pltpu.sync_copy(x, out)
        pltpu.async_copy(out.at[:16], out.at[pl.ds(8 * bug, 16)], sem).wait()  # !

    x = normal(24, 128)
    simulate(from_hbm(kernel, like(24, 128), DMA), x).is_clean_unless(bug, "overlapping-copies", x)


@pytest.mark.parametrize("rows", [0, 8])
def test_a_regular_semaphore_counts_the_copies_that_are_not_empty(rows):
    def kernel(size, x, out, sem):
        out[...] = jnp.zeros_like(out)
        part = pl.ds(0, pl.multiple_of(size[0], 8))
        pltpu.make_async_copy(x.at[part], out.at[part], sem).start()
        pl.semaphore_wait(sem, size[0] // 8)

    x, call = normal(8, 128), pl.pallas_call(kernel, like(8, 128), in_specs=[SMEM, HBM], scratch_shapes=[REGULAR])
    simulate(call, np.array([rows], np.int32), x).is_clean(x * (rows > 0))


@both
def test_a_cache_row_is_not_written_back_while_its_prefetch_is_in_flight(bug):
    """As in attention over a packed cache, where one row holds the last old token and the first new one."""

    def kernel(_, cache, seen, rows, sems):
        pltpu.sync_copy(cache.at[0], rows.at[0])
        rows[0, 4:] = jnp.ones((4, 128))
        prefetch = pltpu.async_copy(cache.at[0], rows.at[1], sems.at[0])  # !
        if not bug:
            prefetch.wait()
        pltpu.async_copy(rows.at[0], cache.at[0], sems.at[1]).wait()  # !
        if bug:
            prefetch.wait()
        seen[...] = rows[1]

    x = normal(1, 8, 128)
    specs = {"out_specs": [HBM, pl.BlockSpec()], "input_output_aliases": {0: 0}}
    call = from_hbm(kernel, [like(1, 8, 128), like(8, 128)], pltpu.VMEM((2, 8, 128), x.dtype), DMA((2,)), **specs)
    simulate(lambda x: call(x)[1], x).is_clean_unless(bug, "overlapping-copies", x[0])


@pytest.mark.parametrize("which", [1, 2, -1])
def test_select_ref_takes_the_last_ref_for_an_index_out_of_range(which):
    def kernel(index, first, second, out, sem):
        pltpu.async_copy(pl.select_ref(index[0], first, second), out, sem).wait()  # !

    x, call = normal(2, 8, 128), pl.pallas_call(kernel, like(8, 128), in_specs=[SMEM, HBM, HBM], scratch_shapes=[DMA])
    outcome = simulate(call, np.int32([which]), *x)
    outcome.is_clean_unless(which != 1, "index-out-of-bounds", x[1], "warning")
    np.testing.assert_array_equal(outcome.values, x[1])
