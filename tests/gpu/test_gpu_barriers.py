"""Barriers: their phases, their arrays, their scopes, and the threads that share them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from blocks import TWO_THREADS, launch, meet, only, simulate, smem
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from outcomes import both, like, normal

X = normal(128)
ROWS = normal(3, 128)


@both
@pytest.mark.parametrize(
    "reach",
    [
        lambda barriers, one: barriers.at[2].at[3],
        lambda barriers, one: barriers.at[pl.ds(1, 2)].at[1, pl.ds(2, 2)].at[1],
        lambda barriers, one: barriers.at[:, 3].at[one + 1],
        lambda barriers, one: barriers.at[pl.ds(one, 2), pl.ds(one, 3)].at[one, one + 1],
    ],
    ids=["chained", "sliced", "column", "dynamic"],
)
def test_every_way_to_index_reaches_the_same_barrier(reach, bug):
    def kernel(one, x, out, tile, barriers):
        plgpu.copy_gmem_to_smem(x, tile, reach(barriers, one[0]))
        plgpu.barrier_wait(barriers.at[2, 2 if bug else 3])  # !
        out[...] = tile[...]

    call = launch(kernel, like(128), smem(128), plgpu.Barrier(num_barriers=(3, 4)))
    simulate(call, np.int32([1]), X).is_clean_unless(bug, "deadlock", X)


@both
def test_barrier_index_out_of_range(bug):
    def kernel(which, x, out, barriers):
        plgpu.barrier_arrive(barriers.at[which[0]])  # !
        plgpu.barrier_wait(barriers.at[1])
        out[...] = x[...]

    call = launch(kernel, like(128), plgpu.Barrier(num_barriers=2))
    simulate(call, np.int32([1 + bug]), X).is_clean_unless(bug, "index-out-of-bounds", X)


@both
def test_too_few_arrivals(bug):
    def kernel(x, out, tile, loaded):
        plgpu.copy_gmem_to_smem(x, tile, loaded)
        plgpu.barrier_wait(loaded)  # !
        out[...] = tile[...]

    call = launch(kernel, like(128), smem(128), plgpu.Barrier(num_arrivals=1 + bug))
    simulate(call, X).is_clean_unless(bug, "deadlock", X)


@both
def test_two_copies_complete_two_phases(bug):
    def kernel(x, out, tiles, loaded):
        for row in range(2):
            plgpu.copy_gmem_to_smem(x.at[row], tiles.at[row], loaded)  # !
        for _ in range(1 + bug):
            plgpu.barrier_wait(loaded)  # !
        out[...] = tiles[0] + tiles[1]

    call = launch(kernel, like(128), smem(2, 128), plgpu.Barrier(num_arrivals=2 - bug))
    simulate(call, ROWS).is_clean_unless(bug, "barrier-overrun", ROWS[0] + ROWS[1])


@both
@pytest.mark.parametrize("seed", range(3))
def test_overrun_is_found_on_every_schedule(seed, bug):
    def kernel(x, out, slots, produced, consumed):
        @only(0)
        def _():
            for row in range(2):
                slots[row] = x[row]
                plgpu.barrier_arrive(produced)  # !
                plgpu.barrier_wait(consumed)

        @only(1)
        def _():
            for row in range(2):
                if bug and row == 0:
                    plgpu.barrier_arrive(consumed)
                plgpu.barrier_wait(produced)  # !
                out[row] = slots[row]
                if not (bug and row == 0):
                    plgpu.barrier_arrive(consumed)

    call = launch(kernel, like(2, 128), smem(2, 128), plgpu.Barrier(), plgpu.Barrier(), **TWO_THREADS)
    simulate(call, ROWS, seed=seed).is_clean_unless(bug, "barrier-overrun", ROWS[:2])


@both
def test_a_thread_skips_a_phase(bug):
    def kernel(x, out, ready, turn):
        for step in range(2):
            only(0)(lambda: plgpu.barrier_arrive(ready))
            with_both = not bug or step == 1
            pl.when(with_both | (lax.axis_index("thread") == 0))(lambda: plgpu.barrier_wait(ready))  # !
            meet(turn)
        out[lax.axis_index("thread")] = x[...]

    call = launch(kernel, like(2, 128), plgpu.Barrier(), plgpu.Barrier(num_arrivals=2), **TWO_THREADS)
    simulate(call, X).is_clean_unless(bug, "barrier-phase-skipped", np.stack([X, X]))


@both
@pytest.mark.parametrize("then", ["ends", "goes on", "loops"])
def test_unawaited_completion_is_an_error_if_the_kernel_goes_on(then, bug):
    def scope(barrier):
        plgpu.barrier_arrive(barrier)  # !
        if not bug:
            plgpu.barrier_wait(barrier)

    def kernel(x, out):
        out[...] = x[...]
        pl.loop(0, 2 if then == "loops" else 1)(lambda _: pl.run_scoped(scope, plgpu.Barrier()))
        if then == "goes on":
            out[...] = x[...]

    severity = "warning" if then == "ends" else "error"
    simulate(launch(kernel, like(128)), X).is_clean_unless(bug, "barrier-never-awaited", X, severity)


@both
def test_threads_share_smem(bug):
    def kernel(x, out, slots, written):
        thread = lax.axis_index("thread")
        slots[thread] = x[thread]  # !
        plgpu.barrier_arrive(written)
        if not bug:
            plgpu.barrier_wait(written)
        out[thread] = slots[1 - thread]  # !
        if bug:
            plgpu.barrier_wait(written)

    call = launch(kernel, like(2, 128), smem(2, 128), plgpu.Barrier(num_arrivals=2), **TWO_THREADS)
    outcome = simulate(call, ROWS, ignore=["garbage-reaches-output"])
    outcome.is_clean_unless(bug, "unordered-access", ROWS[1::-1])


@both
def test_all_threads_enter_a_collective_scope(bug):
    def kernel(x, out):
        @pl.when(lax.axis_index("thread") < 2 - bug)
        def _():
            def scope(tile):
                out[lax.axis_index("thread")] = x[...]

            pl.run_scoped(scope, smem(128), collective_axes="thread")  # !

    simulate(launch(kernel, like(2, 128), **TWO_THREADS), X).is_clean_unless(bug, "deadlock", np.stack([X, X]))


@pytest.mark.skipif(jax.__version_info__[:2] == (0, 11), reason="this version lowers no `while` in a warp")
def test_polling_a_barrier():
    def kernel(x, out, slot, ready):
        @only(0)
        def _():
            @plgpu.warp_map
            def _(warp):
                lax.while_loop(lambda done: done == 0, lambda _: plgpu.barrier_test(ready).astype(jnp.int32), 0)

            out[...] = slot[...]

        @only(1)
        def _():
            slot[...] = x[...]
            plgpu.barrier_arrive(ready)

    simulate(launch(kernel, like(128), smem(128), plgpu.Barrier(), **TWO_THREADS), X).is_clean(X)


@both
def test_warps_need_a_barrier_between_them(bug):
    def kernel(x, out, tile, loaded):
        @plgpu.warp_map
        def _(warp):
            pl.when(warp == 0)(lambda: plgpu.copy_gmem_to_smem(x, tile, loaded))  # !
            pl.when(warp == (2 if bug else 1))(lambda: plgpu.barrier_wait(loaded))

            @pl.when(warp == 1)
            def _():
                plgpu.copy_smem_to_gmem(tile, out)  # !
                plgpu.wait_smem_to_gmem(0)

    call = launch(kernel, like(128), smem(128), plgpu.Barrier())
    simulate(call, X).is_clean_unless(bug, "overlapping-copies", X)
