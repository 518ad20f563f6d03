"""Kernels on a ring of devices."""

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P
from outcomes import like, normal

DMA, REGULAR = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR
HBM = pl.BlockSpec(memory_space=pl.ANY)
BLOCK = pltpu.VMEM((8, 128), np.float32)
SHARD = like(8, 128)
X = normal(32, 128)
SHIFTED = np.roll(X, 8, 0)


def on_mesh(body, spec=None, out_specs=None, check_vma=False, **sizes):
    sizes = sizes or {"ring": 4}
    spec = P(tuple(sizes)) if spec is None else spec

    def run(*arrays):
        devices = np.array(jax.devices()[: np.prod(list(sizes.values()))]).reshape(*sizes.values())
        mesh, outs = jax.sharding.Mesh(devices, tuple(sizes)), spec if out_specs is None else out_specs
        return jax.jit(jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=outs, check_vma=check_vma))(*arrays)

    return run


def call(kernel, *scratch, out=SHARD, **parameters):
    return pl.pallas_call(kernel, out, scratch_shapes=scratch, compiler_params=pltpu.CompilerParams(**parameters))


def me():
    return jax.lax.axis_index("ring")


def neighbour(step, axis="ring"):
    return {axis: (jax.lax.axis_index(axis) + step) % jax.lax.axis_size(axis)}


def meet(semaphore, *steps, axis="ring"):
    for step in steps:
        pl.semaphore_signal(semaphore, device_id=neighbour(step, axis))
    pl.semaphore_wait(semaphore, len(steps))


def shift_kernel(x, out, sent, received):
    pltpu.async_remote_copy(x, out, sent, received, neighbour(1)).wait()


def shift(x):
    return call(shift_kernel, DMA, DMA)(x)
