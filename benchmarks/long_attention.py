"""Time and peak memory of JAX's splash attention on a long sequence, with every check on.

python benchmarks/long_attention.py [LENGTH]
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from measuring import peak_memory

import pallasim

HEADS, HEAD_SIZE, BLOCK = 8, 128, 512


def main(length: int = 16384) -> None:
    rng = np.random.default_rng(0)
    with pallasim.simulate("tpu-7x", strict=True):
        mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * HEADS)
        attend = splash.make_splash_mha_single_device(mask, block_sizes=splash.BlockSizes(BLOCK, BLOCK))
        jax.jit(lambda x: x + 1)(0).block_until_ready()  # starts XLA
        before = peak_memory()

        def heads() -> jax.Array:
            shape = (length, HEAD_SIZE)
            return jnp.asarray(
                np.stack([(0.3 * rng.standard_normal(shape, np.float32)).astype(jnp.bfloat16) for _ in range(HEADS)])
            )

        q, k, v = heads(), heads(), heads()
        start = time.perf_counter()
        out = attend(q, k, v).block_until_ready()
        seconds, added = time.perf_counter() - start, (peak_memory() - before) / 2**20
    last_query, keys, values = (np.asarray(each, np.float32) for each in (q[-1, -1], k[-1], v[-1]))
    np.testing.assert_allclose(np.float32(out[-1, -1]), jax.nn.softmax(keys @ last_query) @ values, atol=1e-3)
    operands = 4 * q.nbytes / 2**20
    print(f"{seconds:.1f} s; the peak rose by {added:.0f} MiB, {added / operands:.1f} times the operands")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
