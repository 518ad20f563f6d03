"""Measures `pallasim.check` on JAX's splash attention against JAX's own tracing and lowering for the same chip."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash

import pallasim
from pallasim.frontend.devices import find_chip, impersonate

DEVICE = "tpu-v6e"
HEADS = 8
BLOCK = 1024


def attention(length: int) -> Callable[..., Any]:
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * HEADS)
    names = ("q", "kv", "q_dkv", "kv_dkv", "q_dq", "kv_dq")
    sizes = splash.BlockSizes(**{f"block_{name}": BLOCK for name in names})
    return splash.make_splash_mha_single_device(mask, block_sizes=sizes)


def lower_with_jax(function: Callable[..., Any], *shapes: Any) -> None:
    with impersonate(find_chip(DEVICE)):
        jax.jit(lambda *arrays: function(*arrays)).trace(*shapes).lower(lowering_platforms=("tpu",))


def check(function: Callable[..., Any], *shapes: Any) -> None:
    assert pallasim.check(function, *shapes, device=DEVICE) == []


def cpu_seconds(work: Callable[[], None]) -> float:
    """The least CPU time of several runs, each with JAX's caches empty."""
    times = []
    for _ in range(4):
        jax.clear_caches()
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    for length in (2048, 131_072):
        forward = attention(length)
        gradient = jax.grad(lambda *arrays, forward=forward: forward(*arrays).astype(jnp.float32).sum(), (0, 1, 2))
        shapes = [jax.ShapeDtypeStruct((HEADS, length, 128), jnp.bfloat16)] * 3
        for name, function in (("forward", forward), ("gradient", gradient)):
            own, ours = (cpu_seconds(partial(each, function, *shapes)) for each in (lower_with_jax, check))
            print(f"length {length:,}, {name}: JAX {own:.3f} s, check {ours:.3f} s, {ours / own:.2f} times that")


if __name__ == "__main__":
    main()
