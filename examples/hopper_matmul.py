"""A pipelined matmul for Hopper: the TMA engine fetches tiles several steps ahead of `wgmma`.

    pallasim run --device h100 examples/hopper_matmul.py
    pallasim run --device h100 examples/hopper_matmul.py --refill-early

With `--refill-early`, a stage is refilled while the `wgmma` that reads it can still be running.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

TILE, DEPTH, STAGES = 128, 64, 3
SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))


def matmul(a, b, refill_early=False):
    (m, k), (_, n) = a.shape, b.shape
    steps = k // DEPTH

    def kernel(a, b, out, a_tiles, b_tiles, out_tile, loaded):
        rows, columns = (pl.ds(jax.lax.axis_index(axis) * TILE, TILE) for axis in "mn")

        def fetch(step):
            stage, depth = step % STAGES, pl.ds(step * DEPTH, DEPTH)
            plgpu.copy_gmem_to_smem(a.at[rows, depth], a_tiles.at[stage], loaded.at[stage])
            plgpu.copy_gmem_to_smem(b.at[depth, columns], b_tiles.at[stage], loaded.at[stage])

        def multiply(accumulator):
            @pl.loop(0, steps)
            def _(step):
                stage = step % STAGES
                plgpu.barrier_wait(loaded.at[stage])
                plgpu.wgmma(accumulator, a_tiles.at[stage], b_tiles.at[stage])
                # The latest wgmma goes on, so it is the stage of the step before that is free.
                plgpu.wgmma_wait(1)
                freed = step if refill_early else step - 1
                pl.when((freed >= 0) & (freed + STAGES < steps))(lambda: fetch(freed + STAGES))

            return accumulator[...]

        for step in range(min(STAGES, steps)):
            fetch(step)
        out_tile[...] = pl.run_scoped(multiply, plgpu.ACC((TILE, TILE), jnp.float32)).astype(out.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_tile, out.at[rows, columns])
        plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((m, n), a.dtype),
        scratch_types=[
            plgpu.SMEM((STAGES, TILE, DEPTH), a.dtype, transforms=SWIZZLED),
            plgpu.SMEM((STAGES, DEPTH, TILE), b.dtype, transforms=SWIZZLED),
            plgpu.SMEM((TILE, TILE), a.dtype, transforms=SWIZZLED),
            plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
        ],
        grid=(m // TILE, n // TILE),
        grid_names=("m", "n"),
    )(a, b)


def main():
    parser = argparse.ArgumentParser(description="Multiplies two matrices and checks the product.")
    parser.add_argument("--refill-early", action="store_true", help="plant a race")
    refill_early = parser.parse_args().refill_early
    a, b = np.random.default_rng(0).standard_normal((2, 512, 512)).astype(np.float16)
    product = jax.jit(matmul, static_argnums=2)(a, b, refill_early)
    np.testing.assert_allclose(product, a.astype(np.float32) @ b.astype(np.float32), rtol=2e-3, atol=2e-3)
    print("The product is right.")


if __name__ == "__main__":
    main()
