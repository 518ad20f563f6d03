"""Short ways to launch and simulate GPU kernels."""

import inspect

import jax
import jax.numpy as jnp
import outcomes
import pytest
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import llvm
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

TWO_THREADS = {"num_threads": 2, "thread_name": "thread"}
PAIR = {"cluster": (2,), "cluster_names": ("block",)}
since_0_12 = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="this version of JAX lacks it")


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


def ptx(text, *integers):
    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WG_SPLAT(()),) * len(integers))
    def body(_, *values):
        registers = [value.registers.item() for value in values]
        llvm.inline_asm(
            ir.Type.parse("!llvm.void"), registers, text, ",".join("r" * len(values)), has_side_effects=True
        )

    body(*integers)


def emitting(function):
    def body(_):
        function()

    return plgpu.inline_mgpu()(body)


def on_gpus(call, count):
    mesh, rows = jax.sharding.Mesh(jax.devices()[:count], ("gpu",)), jax.P("gpu")
    return jax.jit(jax.shard_map(call, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False))


def simulate(function, *arguments, device="h100", **options):
    caller = inspect.currentframe().f_back.f_code
    return outcomes.simulate(function, *arguments, device=device, marked=caller, **options)


def codes(outcome):
    return {finding.code for finding in outcome.findings}
