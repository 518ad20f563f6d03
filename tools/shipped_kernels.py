"""Launches each production kernel that JAX ships for the current chip once, at a small size, for plant_faults.py."""

import jax
import jax.numpy as jnp
import numpy as np


def normal(*shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape) * 0.3, dtype)


def integers(*tables):
    return [jnp.array(table, jnp.int32) for table in tables]


def with_gradients(function, *arguments):
    return jax.grad(lambda *each: function(*each).astype(jnp.float32).sum(), range(len(arguments)))(*arguments)


def on_tpu():
    from jax.experimental.pallas.ops.tpu import flash_attention, megablox, paged_attention, ragged_paged_attention
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    q, k, v = normal(3, 2, 384, 128)
    with_gradients(lambda *qkv: flash_attention.flash_attention(*qkv, causal=True), q[None], k[None], v[None])
    mask = splash.MultiHeadMask([splash.CausalMask((384, 384))] * 2)
    with_gradients(splash.make_splash_mha_single_device(mask), q, k, v)
    [sizes] = integers([100, 0, 284])
    with_gradients(lambda *sides: megablox.gmm(*sides, sizes), normal(384, 256), normal(3, 256, 256))

    pages = [[3, 0, 6, 1], [7, 2, 4, 5]]
    cache = normal(2, 2, 8, 64, 128)
    paged_attention.paged_attention(normal(2, 16, 128), *cache, *integers([137, 256], pages), pages_per_compute_block=2)
    tables = integers([60, 41], pages, [0, 20, 32], [2])
    blocks = {"num_kv_pages_per_block": 2, "num_queries_per_block": 16}
    ragged_paged_attention.ragged_paged_attention(normal(32, 8, 128), normal(8, 16, 4, 128), *tables, **blocks)


def on_hopper():
    from jax.experimental.pallas.ops.gpu import attention_mgpu, hopper_matmul_mgpu, ragged_dot_mgpu

    tiles = {"tile_m": 64, "tile_n": 64, "tile_k": 64, "max_concurrent_steps": 2}
    left, right = normal(256, 256, dtype=jnp.float16), normal(3, 256, 256, dtype=jnp.float16)
    # More tiles than the chip has SMs, so that a block reuses its buffers.
    operands = normal(768, 192, dtype=jnp.float16), normal(192, 1536, dtype=jnp.float16)
    hopper_matmul_mgpu.matmul(*operands, None, hopper_matmul_mgpu.TuningConfig(**tiles, epi_tile_n=16))
    [sizes] = integers([100, 28, 128])
    blocks = {"block_m": 64, "block_n": 64, "block_k": 64, "max_concurrent_steps": 2, "grid_block_n": 1}
    ragged_dot_mgpu.ragged_dot(left, right, group_sizes=sizes, **blocks)
    backward = dict.fromkeys(["block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"], 64)
    config = attention_mgpu.TuningConfig(block_q=64, block_kv=64, max_concurrent_steps=2, **backward)
    with_gradients(lambda *qkv: attention_mgpu.attention(*qkv, config), *normal(3, 1, 256, 1, 64, dtype=jnp.float16))


def on_blackwell():
    from jax.experimental.pallas.ops.gpu import blackwell_matmul_mgpu as blackwell

    for collective in (False, True):
        config = blackwell.TuningConfig(
            tile_m=128, tile_n=128, tile_k=64, max_concurrent_steps=2, collective=collective, epilogue_tile_n=32
        )
        blackwell.matmul_kernel(normal(1024, 256, dtype=jnp.float16), normal(256, 512, dtype=jnp.float16), config)


if __name__ == "__main__":
    capability = getattr(jax.devices()[0], "compute_capability", None) if jax.default_backend() == "gpu" else None
    {None: on_tpu, "9.0": on_hopper, "10.0": on_blackwell}[capability]()
