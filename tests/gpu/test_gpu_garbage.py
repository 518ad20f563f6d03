"""Garbage on its way through copies and tensor cores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from blocks import fetch, launch, operand, send, simulate, smem
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from outcomes import both, like, normal

A, B = normal(2, 128, 128, dtype=np.float16)
PRODUCT = np.float32(A) @ np.float32(B)


def on_hopper(a, b, out, left, right, loaded):
    fetch(a.at[:64], left.at[:64], loaded)
    fetch(b, right, loaded)

    def multiply(accumulator):
        plgpu.wgmma(accumulator, left, right)  # !
        return accumulator[...]

    out[...] = pl.run_scoped(multiply, plgpu.ACC((128, 128)))


def on_blackwell(a, b, out, left, right, loaded, accumulator, done):
    fetch(a.at[:64], left.at[:64], loaded)
    fetch(b, right, loaded)
    plgpu.tcgen05_mma(accumulator, left, right, done, accumulate=False)  # !
    plgpu.barrier_wait(done)
    out[...] = plgpu.async_load_tmem(accumulator)


@both
@pytest.mark.parametrize(("device", "kernel"), [("h100", on_hopper), ("b200", on_blackwell)])
def test_garbage_rows_of_an_operand_spoil_only_those_rows_of_the_product(device, kernel, bug):
    more = [plgpu.TMEM((128, 128), jnp.float32), plgpu.Barrier(orders_tensor_core=True)] * (device == "b200")
    call = launch(kernel, like(128, 128), operand(128, 128), operand(128, 128), plgpu.Barrier(), *more)
    outcome = simulate(jax.jit(lambda a, b: call(a, b)[: 64 + bug]), A, B, device=device)
    outcome.marked = kernel
    outcome.is_clean_unless(bug, "garbage-reaches-output", PRODUCT[:64], "error", tolerance=1e-4)


@both
def test_a_reducing_copy_needs_its_target_written(bug):
    def kernel(x, out, tile, loaded):
        fetch(x, tile, loaded)
        if not bug:
            send(tile, out)
        plgpu.copy_smem_to_gmem(tile, out, reduction_op="add")  # !
        plgpu.wait_smem_to_gmem(0)

    x = normal(128)
    outcome = simulate(launch(kernel, like(128), smem(128), plgpu.Barrier()), x)
    outcome.is_clean_unless(bug, "garbage-reaches-output", 2 * x, "error")
