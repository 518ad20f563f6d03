"""Short ways to launch and simulate GPU kernels."""

import inspect

import jax
import jax.numpy as jnp
import outcomes
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

TWO_THREADS = {"num_threads": 2, "thread_name": "thread"}
PAIR = {"cluster": (2,), "cluster_names": ("block",)}


def launch(kernel, out, *scratch, **mesh):
    return jax.jit(plgpu.kernel(kernel, out_type=out, scratch_types=scratch, **mesh))


def grid(size):
    return {"grid": (size,), "grid_names": ("block",)}


def smem(*shape, dtype=jnp.float32):
    return plgpu.SMEM(shape, dtype)


def operand(*shape):
    return plgpu.SMEM(shape, jnp.float16, transforms=(plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)))


def only(index, axis="thread"):
    return pl.when(jax.lax.axis_index(axis) == index)


def load(ref, layout):
    index = [()] if jax.__version_info__ < (0, 11) else []
    return plgpu.load(ref, *index, layout=layout, optimized=False)


def fetch(source, tile, barrier, **options):
    plgpu.copy_gmem_to_smem(source, tile, barrier, **options)
    plgpu.barrier_wait(barrier)


def send(tile, target, **options):
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(tile, target, **options)
    plgpu.wait_smem_to_gmem(0)


def meet(barrier):
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def simulate(function, *arguments, device="h100", **options):
    caller = inspect.currentframe().f_back.f_code
    return outcomes.simulate(function, *arguments, device=device, marked=caller, **options)


def codes(outcome):
    return {finding.code for finding in outcome.findings}
