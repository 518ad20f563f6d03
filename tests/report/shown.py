"""Kernels whose reports are worth looking at."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

IN_HBM = pl.BlockSpec(memory_space=pl.ANY)


def matmul(m=256, k=512, n=384, block=128, semantics=("parallel", "parallel", "arbitrary")):
    def matmul_kernel(x_ref, y_ref, out_ref, total):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        with jax.named_scope("accumulate"):
            total[...] += jnp.dot(x_ref[...], y_ref[...], preferred_element_type=jnp.float32)

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            out_ref[...] = total[...]

        @pl.when(pl.program_id(2) > 99)
        def _():
            out_ref[...] = -total[...]  # never runs

    shape = (block, block)
    return pl.pallas_call(
        matmul_kernel,
        jax.ShapeDtypeStruct((m, n), jnp.float32),
        grid=(pl.cdiv(m, block), n // block, k // block),
        in_specs=[pl.BlockSpec(shape, lambda i, j, s: (i, s)), pl.BlockSpec(shape, lambda i, j, s: (s, j))],
        out_specs=pl.BlockSpec(shape, lambda i, j, s: (i, j)),
        scratch_shapes=[pltpu.VMEM(shape, jnp.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
    )(np.ones((m, k), jnp.bfloat16), np.ones((k, n), jnp.bfloat16))


def double_buffered_sum(rows=4, wrong_from=None):
    """From the row `wrong_from` on, it reads the buffer that is being filled."""

    def sum_rows(x_ref, out_ref, buffer, sems):
        def fetch(i):
            return pltpu.make_async_copy(x_ref.at[i % 4], buffer.at[i % 2], sems.at[i % 2])

        fetch(0).start()
        out_ref[...] = jnp.zeros_like(out_ref)

        @pl.loop(0, rows)
        def _(i):
            pl.when(i + 1 < rows)(lambda: fetch(i + 1).start())
            fetch(i).wait()
            slot = i if wrong_from is None else jnp.where(i >= wrong_from, i + 1, i)
            out_ref[...] += buffer[slot % 2]

    scratch = [pltpu.VMEM((2, 5, 128), jnp.float32), pltpu.SemaphoreType.DMA((2,))]
    out = jax.ShapeDtypeStruct((5, 128), jnp.float32)
    return pl.pallas_call(sum_rows, out, in_specs=[IN_HBM], scratch_shapes=scratch)(np.ones((4, 5, 128), np.float32))


def ring(deadlocks, devices=8):
    def pass_on(x_ref, out_ref, sent, arrived, done):
        right = lax.rem(lax.axis_index("x") + 1, devices)
        copy = pltpu.make_async_remote_copy(x_ref, out_ref, sent, arrived, (right,))
        copy.start()
        copy.wait()
        if deadlocks:
            pl.semaphore_wait(done)
        pl.semaphore_signal(done, device_id=(right,))
        if not deadlocks:
            pl.semaphore_wait(done)

    scratch = [pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR]
    out = jax.ShapeDtypeStruct((8, 128), jnp.float32)
    call = pl.pallas_call(pass_on, out, in_specs=[IN_HBM], out_specs=IN_HBM, scratch_shapes=scratch)
    return on_devices(call, devices)(np.ones((8 * devices, 128), np.float32))


def on_devices(call, devices):
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("x",))
    return jax.jit(jax.shard_map(call, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False))


def warp_specialised_matmul(steps=4, blocks=2, releases_early=False):
    """One warpgroup fetches tiles into two stages, and the other multiplies them."""

    def tile(position):
        return pl.ds(position * 64, 64)

    def specialised(x_ref, y_ref, out_ref, x_smem, y_smem, full, empty):
        rows = tile(lax.axis_index("m"))

        @pl.when(lax.axis_index("warpgroup") == 0)
        def _():
            @pl.loop(0, steps)
            def _(k):
                pl.when(k >= 2)(lambda: plgpu.barrier_wait(empty.at[k % 2]))
                plgpu.copy_gmem_to_smem(x_ref.at[rows, tile(k)], x_smem.at[k % 2], full.at[k % 2])
                plgpu.copy_gmem_to_smem(y_ref.at[tile(k)], y_smem.at[k % 2], full.at[k % 2])

        def consume(total):
            @pl.loop(0, steps)
            def _(k):
                plgpu.barrier_wait(full.at[k % 2])
                plgpu.wgmma(total, x_smem.at[k % 2], y_smem.at[k % 2])
                plgpu.wgmma_wait(1 if releases_early else 0)
                pl.when(k + 2 < steps)(lambda: plgpu.barrier_arrive(empty.at[k % 2]))

            out_ref[rows] = total[...]

        pl.when(lax.axis_index("warpgroup") == 1)(lambda: pl.run_scoped(consume, plgpu.ACC((64, 64), jnp.float32)))

    transforms = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    stages = plgpu.SMEM((2, 64, 64), jnp.float16, transforms=transforms)
    return plgpu.kernel(
        specialised,
        out_type=jax.ShapeDtypeStruct((64 * blocks, 64), jnp.float32),
        scratch_types=[stages, stages, plgpu.Barrier(num_arrivals=2, num_barriers=2), plgpu.Barrier(num_barriers=2)],
        grid=(blocks,),
        grid_names=("m",),
        num_threads=2,
        thread_name="warpgroup",
    )(np.ones((64 * blocks, 64 * steps), np.float16), np.ones((64 * steps, 64), np.float16))
