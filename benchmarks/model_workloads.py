"""The kernels that full_size.py times, at the sizes of a model with a width of 4,096."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from workloads import IN_HBM, floats, gather_rows, random

WIDTH, HEAD_SIZE = 4096, 128


@dataclass
class FullSizeWorkload:
    kernel: Callable[..., Any]
    plain: Callable[..., Any]  # the same results from `jax.numpy`, in float32
    arguments: tuple[np.ndarray, ...]


def activations(*shape: int, dtype: type = jnp.bfloat16) -> np.ndarray:
    return floats(*shape, dtype=dtype)


def weights(*shape: int, dtype: type = jnp.bfloat16) -> np.ndarray:
    """Scaled so that a product with them keeps the size of its other operand."""
    return (floats(*shape) * shape[-2] ** -0.5).astype(dtype)


def in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays: function(*(each.astype(jnp.float32) for each in arrays))


def plain_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Causal, on [head, token, feature]. One head at a time, so that the scores fit in memory."""
    visible = jnp.tri(q.shape[1], dtype=bool)

    @jax.checkpoint
    def one_head(operands):
        q, k, v = operands
        return jax.nn.softmax(q @ k.T * HEAD_SIZE**-0.5, where=visible) @ v

    return lax.map(one_head, (q, k, v))


def gated_mlp() -> FullSizeWorkload:
    """The two up-projections of a SwiGLU layer and their product, for 2,048 tokens."""
    tokens, size = 2048, 512

    def kernel(x_ref, gate_ref, up_ref, out_ref, totals):
        step = pl.program_id(2)
        pl.when(step == 0)(lambda: totals.set(jnp.zeros_like(totals)))
        for which, weights_ref in enumerate((gate_ref, up_ref)):
            totals[which] += jnp.dot(x_ref[...], weights_ref[...], preferred_element_type=jnp.float32)

        @pl.when(step == pl.num_programs(2) - 1)
        def _():
            out_ref[...] = (jax.nn.silu(totals[0]) * totals[1]).astype(out_ref.dtype)

    of_weights = pl.BlockSpec((size, size), lambda m, n, k: (k, n))
    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((tokens, WIDTH), jnp.bfloat16),
        grid=(tokens // size, WIDTH // size, WIDTH // size),
        in_specs=[pl.BlockSpec((size, size), lambda m, n, k: (m, k)), of_weights, of_weights],
        out_specs=pl.BlockSpec((size, size), lambda m, n, k: (m, n)),
        scratch_shapes=[pltpu.VMEM((2, size, size), jnp.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
    )
    plain = in_float32(lambda x, gate, up: jax.nn.silu(x @ gate) * (x @ up))
    return FullSizeWorkload(call, plain, (activations(tokens, WIDTH), weights(WIDTH, WIDTH), weights(WIDTH, WIDTH)))


def layer_norm() -> FullSizeWorkload:
    """Of the sum of two streams of 8,192 tokens. Memory limits it, and not arithmetic."""
    tokens, rows = 8192, 256

    @in_float32
    def normalize(x, residual, scale):
        centred = x + residual - jnp.mean(x + residual, 1, keepdims=True)
        return centred * lax.rsqrt(jnp.mean(centred * centred, 1, keepdims=True) + 1e-5) * scale

    def kernel(x_ref, residual_ref, scale_ref, out_ref):
        out_ref[...] = normalize(x_ref[...], residual_ref[...], scale_ref[...]).astype(out_ref.dtype)

    block = pl.BlockSpec((rows, WIDTH), lambda i: (i, 0))
    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((tokens, WIDTH), jnp.bfloat16),
        grid=(tokens // rows,),
        in_specs=[block, block, pl.BlockSpec()],
        out_specs=block,
    )
    return FullSizeWorkload(call, normalize, (*activations(2, tokens, WIDTH), activations(1, WIDTH)))


def attention_gradient() -> FullSizeWorkload:
    """JAX's flash attention, causal, forwards and backwards, for 8 heads of 4,096 tokens."""
    from jax.experimental.pallas.ops.tpu.flash_attention import BlockSizes, flash_attention

    blocks = BlockSizes(**dict.fromkeys(BlockSizes.__dataclass_fields__, 512) | {"block_b": 1})

    def attend(*qkv):
        batched = (each[None] for each in qkv)
        return flash_attention(*batched, causal=True, sm_scale=HEAD_SIZE**-0.5, block_sizes=blocks)[0]

    def gradients(function, q, k, v, cotangent):
        return jax.vjp(function, q, k, v)[1](cotangent)

    arguments = tuple(activations(4, 8, 4096, HEAD_SIZE))
    return FullSizeWorkload(partial(gradients, attend), in_float32(partial(gradients, plain_attention)), arguments)


def expert_matmul() -> FullSizeWorkload:
    """JAX's grouped product: 4,096 tokens, spread unevenly over 8 experts."""
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    counts = random.multinomial(4096, random.dirichlet(np.full(8, 4))).astype(np.int32)

    def plain(tokens, experts, _):
        groups = jnp.split(tokens, counts.cumsum()[:-1])
        return jnp.concatenate([group @ expert for group, expert in zip(groups, experts, strict=True)])

    arguments = activations(4096, WIDTH), weights(8, WIDTH, 2048), counts
    return FullSizeWorkload(partial(gmm, tiling=(256, 1024, 512)), in_float32(plain), arguments)


def paged_attention() -> FullSizeWorkload:
    """JAX's kernel for decoding: 32 sequences of 1,024 to 4,096 tokens, in shuffled pages of 32."""
    from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

    sequences, pages, page_size, groups = 32, 128, 32, 4
    lengths = random.integers(1024, pages * page_size + 1, sequences, np.int32)
    table = random.permutation(sequences * pages).astype(np.int32).reshape(sequences, pages)

    def plain(queries, key_pages, value_pages, lengths, table):
        def one_sequence(operands):
            q, length, own = operands
            k, v = (each[:, own].reshape(groups, -1, HEAD_SIZE).astype(float) for each in (key_pages, value_pages))
            scores = q.reshape(groups, -1, HEAD_SIZE).astype(float) @ k.mT
            return (jax.nn.softmax(scores, where=jnp.arange(k.shape[1]) < length) @ v).reshape(q.shape)

        return lax.map(one_sequence, (queries, lengths, table))

    queries = (floats(sequences, 32, HEAD_SIZE) * HEAD_SIZE**-0.5).astype(jnp.bfloat16)
    cache = activations(2, groups, sequences * pages, page_size, HEAD_SIZE)
    kernel = partial(paged_attention, pages_per_compute_block=16)
    return FullSizeWorkload(kernel, plain, (queries, *cache, lengths, table))


def embedding_lookup() -> FullSizeWorkload:
    """The SparseCores gather 409,600 rows from a table of 250,000."""
    arguments = floats(250_000, 128), random.integers(0, 250_000, 409_600, np.int32)
    return FullSizeWorkload(partial(gather_rows, batch=128), lambda table, ids: table[ids], arguments)


def sharded_matmul() -> FullSizeWorkload:
    """Each of eight devices sends its 256 tokens to the others. A second kernel multiplies all by its own columns."""
    from jax.experimental.pallas.ops.tpu.matmul import matmul

    devices, rows = 8, 256

    def send_to_all(x_ref, out_ref, departures, arrivals):
        me = lax.axis_index("model")
        own = out_ref.at[pl.ds(me * rows, rows)]
        peers = [lax.rem(me + distance, devices) for distance in range(1, devices)]
        copies = [pltpu.async_remote_copy(x_ref, own, departures, arrivals, (peer,)) for peer in peers]
        pltpu.sync_copy(x_ref, own)
        for copy in copies:
            copy.wait()

    def on_each_device(x, w):
        whole, semaphores = jax.ShapeDtypeStruct((devices * rows, WIDTH), x.dtype), [pltpu.SemaphoreType.DMA] * 2
        gather = pl.pallas_call(send_to_all, whole, in_specs=[IN_HBM], out_specs=IN_HBM, scratch_shapes=semaphores)
        return matmul(gather(x), w, block_shape=(512, 512), block_k=512)

    mesh, columns = jax.sharding.Mesh(jax.devices()[:devices], ("model",)), jax.P(None, "model")
    kernel = jax.shard_map(
        on_each_device, mesh=mesh, in_specs=(jax.P("model"), columns), out_specs=columns, check_vma=False
    )
    arguments = activations(devices * rows, WIDTH), weights(WIDTH, WIDTH)
    return FullSizeWorkload(kernel, in_float32(jnp.matmul), arguments)


def hopper_attention() -> FullSizeWorkload:
    """JAX's warp-specialised attention, causal, for 16 heads of 2,048 tokens."""
    from jax.experimental.pallas.ops.gpu.attention_mgpu import TuningConfig, attention

    config = TuningConfig(block_q=64, block_kv=64, max_concurrent_steps=2, causal=True)

    def kernel(q, k, v):
        token_major = (each.transpose(1, 0, 2)[None] for each in (q * HEAD_SIZE**-0.5, k, v))
        return attention(*token_major, config)[0].transpose(1, 0, 2)

    arguments = tuple(activations(3, 16, 2048, HEAD_SIZE, dtype=np.float16))
    return FullSizeWorkload(kernel, in_float32(plain_attention), arguments)


def blackwell_matmul() -> FullSizeWorkload:
    """JAX's persistent kernel, with pairs of blocks that share each product, for 4,096 tokens."""
    from jax.experimental.pallas.ops.gpu.blackwell_matmul_mgpu import TuningConfig, matmul_kernel

    config = TuningConfig(tile_m=128, tile_n=128, tile_k=64, max_concurrent_steps=6, collective=True)
    arguments = activations(4096, WIDTH), weights(WIDTH, WIDTH)
    return FullSizeWorkload(partial(matmul_kernel, config=config), in_float32(jnp.matmul), arguments)
