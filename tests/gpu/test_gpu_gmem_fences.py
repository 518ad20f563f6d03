"""Stores to GMEM that a copy then uses."""

import jax.numpy as jnp
import numpy as np
import pytest
from blocks import (
    TWO_THREADS,
    emitting,
    fetch,
    grid,
    launch,
    load,
    only,
    ptx,
    send,
    simulate,
    smem,
)
from jax._src.lib.mlir.dialects import nvvm
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from outcomes import both, like, normal

X = normal(128)
FENCES = {
    "GMEM": lambda: ptx("fence.proxy.async.global;"),
    "all memories": lambda: ptx("fence.proxy.async;"),
    "nvvm": emitting(lambda: nvvm.fence_proxy(nvvm.ProxyKind.async_global)),
}
NO_FENCES = {"none": lambda: None, "SMEM": plgpu.commit_smem, "no proxy": lambda: ptx("fence.acq_rel.gpu;")}


@pytest.mark.parametrize("fence", FENCES | NO_FENCES)
def test_a_copy_reads_what_was_stored(fence):
    def kernel(x, staged, out, tile, loaded):
        FENCES["GMEM"]()
        staged[...] = x[...]  # !
        (FENCES | NO_FENCES)[fence]()
        fetch(staged, tile, loaded)
        out[...] = tile[...]

    outcome = simulate(launch(kernel, [like(128)] * 2, smem(128), plgpu.Barrier()), X)
    outcome.is_clean_unless(fence in NO_FENCES, "missing-gmem-fence", [X, X], "error")


@both
def test_only_the_updated_elements_need_the_fence(bug):
    def kernel(x, rows, out, tile, loaded):
        tile[...] = x[...]
        send(tile, rows.at[0])
        send(tile, rows.at[1])
        plgpu.atomic_add(rows.at[0], load(x, plgpu.Layout.WG_STRIDED((128,), vec_size=1)))  # !
        fetch(rows.at[0 if bug else 1], tile, loaded)
        out[...] = tile[...]

    outcome = simulate(launch(kernel, [like(2, 128), like(128)], smem(128), plgpu.Barrier()), X)
    outcome.is_clean_unless(bug, "missing-gmem-fence", [np.stack([2 * X, X]), X])


@both
@pytest.mark.parametrize(("reduction", "severity"), [("add", "error"), (None, "warning")])
def test_a_copy_follows_the_store_that_clears_its_target(reduction, severity, bug):
    def kernel(x, out, tile):
        out[...] = jnp.zeros(128)  # !
        if not bug:
            FENCES["GMEM"]()
        tile[...] = x[...]
        send(tile, out, reduction_op=reduction)

    simulate(launch(kernel, like(128), smem(128)), X).is_clean_unless(bug, "missing-gmem-fence", X, severity)


@pytest.mark.parametrize("fence", ["before the signal", "after the signal", "before the wait", "after the wait"])
@pytest.mark.parametrize("axis", ["thread", "block"])
def test_the_fence_lies_on_the_path_between_two_threads(axis, fence):
    def fence_at(place):
        if place == fence:
            FENCES["GMEM"]()

    def kernel(x, staged, out, tile, loaded, barrier):
        semaphore = pl.get_global(plgpu.SemaphoreType.REGULAR)

        @only(0, axis)
        def _():
            staged[...] = x[...]  # !
            fence_at("before the signal")
            pl.semaphore_signal(semaphore) if axis == "block" else plgpu.barrier_arrive(barrier)
            fence_at("after the signal")

        @only(1, axis)
        def _():
            fence_at("before the wait")
            pl.semaphore_wait(semaphore) if axis == "block" else plgpu.barrier_wait(barrier)
            fence_at("after the wait")
            fetch(staged, tile, loaded)
            out[...] = tile[...]

    mesh = grid(2) if axis == "block" else TWO_THREADS
    outcome = simulate(launch(kernel, [like(128)] * 2, smem(128), plgpu.Barrier(), plgpu.Barrier(), **mesh), X)
    bug, severity = fence in ("after the signal", "before the wait"), "warning" if axis == "block" else "error"
    outcome.is_clean_unless(bug, "missing-gmem-fence", [X, X], severity)
