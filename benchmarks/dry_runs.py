"""Time and peak memory of dry runs at production sizes, beside a plain float32 product of 4096 by 4096 by 4096."""

import time
from functools import partial
from typing import Any

import numpy as np
from measuring import heading, in_fresh_process, number, peak_memory, row, start_jax


def shape(*sizes: int, dtype: str = "bfloat16") -> Any:
    import jax

    return jax.ShapeDtypeStruct(sizes, dtype)


def splash_attention() -> tuple[Any, ...]:
    """32 heads of 32,768 tokens"""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    mask = splash.MultiHeadMask([splash.CausalMask((32768, 32768))] * 32)
    attend = splash.make_splash_mha_single_device(mask, block_sizes=splash.BlockSizes(512, 512))
    return "tpu-v6e", attend, *[shape(32, 32768, 128)] * 3


def grouped_matmul() -> tuple[Any, ...]:
    """131,072 by 7,168 over 128 experts"""
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    sizes = np.random.default_rng(0).multinomial(131072, np.full(128, 1 / 128))
    return "tpu-v6e", partial(gmm, tiling=(256, 512, 512)), shape(131072, 7168), shape(128, 7168, 2048), sizes


def paged_attention() -> tuple[Any, ...]:
    """256 sequences of 8,192 tokens, in pages of 16"""
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    table = np.random.default_rng(0).permutation(256 * 512).reshape(256, 512)
    attend = partial(ragged_paged_attention, num_kv_pages_per_block=16, num_queries_per_block=8)
    tables = np.full(256, 8192), table, np.arange(257), np.array([256])
    return "tpu-v6e", attend, shape(256, 16, 128), shape(table.size, 16, 8, 128), *tables


def blackwell_matmul() -> tuple[Any, ...]:
    """8192 by 8192 by 8192"""
    from jax.experimental.pallas.ops.gpu import blackwell_matmul_mgpu as blackwell

    config = blackwell.TuningConfig(tile_m=128, tile_n=128, tile_k=64, max_concurrent_steps=4, collective=True)
    return "b200", partial(blackwell.matmul_kernel, config=config), *[shape(8192, 8192, dtype="float16")] * 2


def measure(workload: Any) -> tuple[float, int]:
    start_jax(devices=1)
    import pallasim

    device, function, *arguments = workload()
    start = time.perf_counter()
    run = pallasim.dry_run(function, *arguments, device=device)
    assert run.launch_count and not run.failures, run.findings
    return time.perf_counter() - start, peak_memory()


def plain_product() -> float:
    start_jax(devices=1)
    import jax.numpy as jnp

    x = jnp.ones((4096, 4096))
    (x @ x).block_until_ready()
    start = time.perf_counter()
    (x @ x).block_until_ready()
    return time.perf_counter() - start


if __name__ == "__main__":
    plain = in_fresh_process(60, plain_product)
    assert plain
    print(f"The plain product takes {number(plain)} s.\n")
    heading("workload", "size", "seconds", "plain products", "peak memory, MiB")
    for each in (splash_attention, grouped_matmul, paged_attention, blackwell_matmul):
        if measured := in_fresh_process(180, measure, each):
            seconds, peak = measured
            row(each.__name__, str(each.__doc__), number(seconds), number(seconds / plain), number(peak / 2**20))
