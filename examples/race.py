import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def kernel(x, out, buffer, sem):
    copy = pltpu.async_copy(x, buffer, sem)
    out[...] = buffer[...] + 1  # too early
    copy.wait()


x = jax.numpy.ones((8, 128))
scratch = [pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA]
pl.pallas_call(kernel, x, in_specs=[pl.BlockSpec(memory_space=pl.ANY)], scratch_shapes=scratch)(x)
