"""Short names for where a TensorCore kernel keeps things."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

HBM = pl.BlockSpec(memory_space=pl.ANY)
SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)
VMEM = pl.BlockSpec(memory_space=pltpu.VMEM)
TILE = pltpu.VMEM((8, 128), jnp.float32)
DMA = pltpu.SemaphoreType.DMA
REGULAR = pltpu.SemaphoreType.REGULAR
ROWS = pl.BlockSpec((8, 128), lambda i, *_: (i, 0))
FIRST_ROWS = pl.BlockSpec((8, 128), lambda *_: (0, 0))


def semantics(*names):
    return pltpu.CompilerParams(dimension_semantics=names)


def all_cores():
    if jax.__version_info__ < (0, 11):
        return pltpu.create_tensorcore_mesh("core")
    return pltpu.TensorCoreMesh(axis_name="core")
