"""Runs JAX's flash attention, then finds the race in a double-buffered kernel, then runs the fixed kernel."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

import pallasim

DEVICE = "tpu-v6e"


def show_flash_attention():
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 2, 512, 128))
    with pallasim.simulate(DEVICE) as run:
        result = flash_attention(q, k, v, causal=True, sm_scale=0.1)
    scores = jnp.where(np.tri(512, dtype=bool), q @ k.swapaxes(2, 3) * 0.1, -jnp.inf)
    error = float(jnp.abs(result - jax.nn.softmax(scores) @ v).max())
    assert error < 2e-2  # the chip rounds the operands of both products to bfloat16
    print(f"   {len(run.findings)} findings; the largest difference from plain attention is {error:.1e}")


def sum_blocks(x, fixed):
    def kernel(x, out, buffer, sems):
        def fetch(i):
            return pltpu.make_async_copy(x.at[i], buffer.at[i % 2], sems.at[i % 2])

        out[...] = jnp.zeros_like(out)
        fetch(0).start()

        @pl.loop(0, x.shape[0])
        def _(i):
            @pl.when(i + 1 < x.shape[0])
            def _():
                fetch(i + 1).start()

            if fixed:
                fetch(i).wait()
            out[...] += buffer[i % 2]
            if not fixed:
                fetch(i).wait()

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(x.shape[1:], x.dtype),
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        scratch_shapes=[pltpu.VMEM((2, *x.shape[1:]), x.dtype), pltpu.SemaphoreType.DMA((2,))],
    )(x)


def main():
    x = jnp.arange(6 * 8 * 128, dtype=jnp.float32).reshape(6, 8, 128)

    print(f"1. JAX's flash attention, unmodified, on a simulated {DEVICE}")
    show_flash_attention()

    print("\n2. A double-buffered kernel that waits too late\n")
    try:
        with pallasim.simulate(DEVICE):
            sum_blocks(x, fixed=False)
    except pallasim.KernelError as error:
        print(error)
    else:
        sys.exit("the race was not found")

    print("\n3. The same kernel, waiting before it reads")
    with pallasim.simulate(DEVICE) as run:
        np.testing.assert_array_equal(sum_blocks(x, fixed=True), x.sum(0))
    print(f"   {len(run.findings)} findings, and the right sums")


if __name__ == "__main__":
    main()
