"""What a kernel promises with `unsafe_no_auto_barriers`, a `RefUnion`, cluster launch control and the profiler."""

import jax
import numpy as np
import pytest
from blocks import (
    emitting,
    fetch,
    grid,
    launch,
    operand,
    send,
    simulate,
    smem,
)
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from outcomes import both, like, normal

X = normal(128)
BETWEEN = {
    "nothing": lambda: None,
    "commit_smem": plgpu.commit_smem,
    "warpgroup barrier": emitting(mgpu.warpgroup_barrier),
}


def unsafe(flag=True):
    return {"compiler_params": plgpu.CompilerParams(unsafe_no_auto_barriers=flag)}


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("flag", [False, True])
def test_lanes_meet_between_a_store_and_a_load(flag, between):
    def kernel(x, out, tile):
        tile[...] = x[...]  # !
        BETWEEN[between]()
        out[...] = tile[...]  # !

    outcome = simulate(launch(kernel, like(128), smem(128), **unsafe(flag)), X)
    outcome.is_clean_unless(flag and between == "nothing", "missing-warpgroup-barrier", X)


@both
def test_lanes_meet_between_a_store_and_a_signal(bug):
    def kernel(x, out, done):
        out[...] = x[...]  # !
        BETWEEN["nothing" if bug else "warpgroup barrier"]()
        pl.semaphore_signal(done)  # !
        pl.semaphore_wait(done)

    outcome = simulate(launch(kernel, like(128), plgpu.SemaphoreType.REGULAR, **unsafe()), X)
    outcome.is_clean_unless(bug, "missing-warpgroup-barrier", X)


@both
def test_a_pipeline_refills_its_buffers_behind_the_automatic_barrier(bug):
    def kernel(x, out):
        def step(index, tile):
            out[pl.ds(128 * index[0], 128)] = tile[...]  # !

        plgpu.emit_pipeline(step, grid=(4,), in_specs=[pl.BlockSpec((128,), lambda i: (i,))])(x)

    x = normal(512)
    simulate(launch(kernel, like(512), **unsafe(bug)), x).is_clean_unless(bug, "missing-commit-smem", x)


@both
def test_a_member_of_a_union_is_read_after_another_was_written(bug):
    def kernel(x, out, union):
        wide, narrow = union
        wide[...] = x[...]
        narrow[...] = x[0]  # !
        out[...] = wide[0 if bug else 1]  # !

    outcome = simulate(launch(kernel, like(128), plgpu.RefUnion(smem(2, 128), smem(128))), np.stack([X, X]))
    outcome.is_clean_unless(bug, "union-member-mismatch", X, "warning")


@pytest.mark.parametrize("same_order", [True, False])
def test_values_do_not_pass_between_members_that_are_laid_out_differently(same_order):
    def kernel(x, out, union, loaded):
        first, second = union
        fetch(x, first, loaded)
        send(second, out)

    x = normal(64, 128, dtype=np.float16)
    union = plgpu.RefUnion(operand(64, 128), operand(32, 128) if same_order else smem(32, 128, dtype=x.dtype))
    lane = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    call = launch(kernel, jax.typeof(x[:32]), union, plgpu.Barrier(), compiler_params=lane)
    simulate(call, x, ignore=["union-member-mismatch"]).is_clean_unless(not same_order, "unsupported", x[:32])


@pytest.mark.skipif(not hasattr(plgpu, "transform_ref"), reason="this version of JAX lacks it")
@both
def test_a_swizzle_of_the_kernel_s_own_is_unsupported(bug):
    def kernel(x, out, tile, loaded):
        fetch(x, tile, loaded)
        send(plgpu.transform_ref(tile, plgpu.SwizzleTransform(128).undo(jax.typeof(tile))) if bug else tile, out)

    x = normal(8, 32)
    lane = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    call = launch(kernel, like(8, 32), smem(8, 32), plgpu.Barrier(), compiler_params=lane)
    simulate(call, x).is_clean_unless(bug, "unsupported", x)


@both
def test_a_block_stops_asking_for_work_once_a_request_has_failed(bug):
    def kernel(x, out, answer, answered):
        def ask():
            plgpu.try_cluster_cancel(answer, answered)  # !
            plgpu.barrier_wait(answered)
            return plgpu.query_cluster_cancel(answer, ("block",))[1]

        lax.cond(ask() | bug, ask, lambda: False)
        out[...] = x[...]

    call = launch(kernel, like(128), plgpu.TryClusterCancelResult(), plgpu.Barrier(), **grid(1))
    simulate(call, X, device="b200").is_clean_unless(bug, "cluster-cancel-after-failure", X)


@both
def test_a_request_that_failed_gives_no_grid_indices(bug):
    def kernel(x, out, answer, answered):
        plgpu.try_cluster_cancel(answer, answered)
        plgpu.barrier_wait(answered)
        [index], succeeded = plgpu.query_cluster_cancel(answer, ("block",))  # !
        out[...] = x[pl.ds(128 * lax.select(succeeded | bug, index, 0), 128)]

    call = launch(kernel, like(128), plgpu.TryClusterCancelResult(), plgpu.Barrier(), **grid(1))
    simulate(call, X, device="b200").is_clean_unless(bug, "garbage-decides-control", X)


@both
def test_the_profile_has_room_for_every_named_scope(bug, tmp_path):
    def kernel(x, out):
        @pl.loop(0, 4)
        def _(row):
            with jax.named_scope("row"):
                value = x[row]
                with jax.named_scope("store"):
                    out[row] = value  # !

    x, params = normal(4, 128), plgpu.CompilerParams(profile_space=7 if bug else 9, profile_dir=str(tmp_path))
    outcome = simulate(launch(kernel, like(4, 128), compiler_params=params), x)
    outcome.is_clean_unless(bug, "profile-space-exceeded", x)
