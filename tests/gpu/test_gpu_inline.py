"""`inline_mgpu`: bodies that only synchronise, and stand-ins for the others."""

import jax.numpy as jnp
import numpy as np
import pytest
from blocks import TWO_THREADS, codes, emitting, launch, only, ptx, simulate, smem
from jax import lax
from jax._src.lib.mlir.dialects import nvvm
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from outcomes import both, like, normal

import pallasim

X = normal(128)
LAYOUT = plgpu.Layout.WG_STRIDED((128,), vec_size=1)


SMEM_FENCES = {
    "ptx": lambda: ptx("fence.proxy.async.shared::cta;"),
    "nvvm": emitting(mgpu.commit_shared),
    "all memories": lambda: ptx("fence.proxy.async;"),
}
NO_SMEM_FENCES = {
    "warpgroup barrier": emitting(mgpu.warpgroup_barrier),
    "GMEM only": lambda: ptx("fence.proxy.async.global;"),
    "another proxy": emitting(lambda: nvvm.fence_proxy(nvvm.ProxyKind.alias)),
}


@pytest.mark.parametrize("fence", SMEM_FENCES | NO_SMEM_FENCES)
def test_proxy_fences(fence):
    def kernel(x, out, tile):
        tile[...] = x[...]  # !
        (SMEM_FENCES | NO_SMEM_FENCES)[fence]()
        plgpu.copy_smem_to_gmem(tile, out)  # !
        plgpu.wait_smem_to_gmem(0)

    outcome = simulate(launch(kernel, like(128), smem(128)), X)
    outcome.is_clean_unless(fence in NO_SMEM_FENCES, "missing-commit-smem", X)


@both
def test_tcgen05_waits_and_fences(bug):
    def kernel(out, tmem, stored):
        @only(0)
        def _():
            plgpu.async_store_tmem(tmem, plgpu.layout_cast(jnp.ones(tmem.shape), plgpu.Layout.TCGEN05))  # !
            emitting(lambda: nvvm.tcgen05_wait(nvvm.Tcgen05WaitKind.LOAD if bug else nvvm.Tcgen05WaitKind.STORE))()
            emitting(lambda: nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind.BEFORE_THREAD_SYNC))()
            plgpu.barrier_arrive(stored)

        @only(1)
        def _():
            plgpu.barrier_wait(stored)
            emitting(lambda: nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind.AFTER_THREAD_SYNC))()
            out[...] = plgpu.async_load_tmem(tmem)  # !

    call = launch(kernel, like(128, 64), plgpu.TMEM((128, 64), jnp.float32), plgpu.Barrier(), **TWO_THREADS)
    simulate(call, device="b200").is_clean_unless(bug, "missing-commit-tmem", np.ones((128, 64)))


@both
def test_named_barriers(bug):
    def kernel(x, out, slot):
        @only(0)
        def _():
            slot[...] = x[...]
            ptx("bar.arrive 5, 256;")

        @only(1)
        def _():
            ptx("bar.sync $0, 256;", lax.axis_index("thread") + 4 + bug)
            out[...] = slot[...]

    simulate(launch(kernel, like(128), smem(128), **TWO_THREADS), X).is_clean_unless(bug, "deadlock", X)


@pytest.mark.parametrize("stand_in", [None, lambda x: x + x, lambda x: x[:2]], ids=["none", "right", "wrong shape"])
def test_a_body_that_computes_needs_a_stand_in(stand_in):
    def double(_, x):
        return x + x

    def kernel(x, out):
        inlined = plgpu.inline_mgpu(arg_types=(LAYOUT,), return_type=plgpu.ShapeDtypeStruct((128,), X.dtype, LAYOUT))
        out[...] = inlined(double)(x[...])  # !

    if stand_in:
        pallasim.register_inline_mgpu(double, stand_in)
    outcome = simulate(launch(kernel, like(128)), X)
    outcome.is_clean_unless(not stand_in or stand_in(X).shape != X.shape, "unsupported", 2 * X)


def test_a_stand_in_is_found_by_name_and_takes_refs():
    def kernel(x, out):
        @plgpu.inline_mgpu(arg_types=(LAYOUT, plgpu.RefType()))
        def store_untiled(_, value, ref):
            value.store_untiled(ref)

        store_untiled(x[...], out.at[0])

    pallasim.register_inline_mgpu("kernel.store_untiled", lambda value, ref: ref.set(value))
    simulate(launch(kernel, like(1, 128)), X).is_clean(X[None])


def test_other_instructions_are_unsupported():
    def kernel(x, out):
        ptx("trap;")

    assert codes(simulate(launch(kernel, like(128)), X)) == {"unsupported"}


def test_registering_checks_its_arguments():
    with pytest.raises(pallasim.UsageError, match="the function that stands for it"):
        pallasim.register_inline_mgpu("body", "not a function")
