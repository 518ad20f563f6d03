"""Small kernels, one of each outcome, for the tests of the library, the command and the pytest plugin."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallasim

BLOCK = jax.ShapeDtypeStruct((8, 128), jnp.float32)
RACE = "read-before-wait"


def _launch(kernel):
    scratch = [pltpu.VMEM(BLOCK.shape, BLOCK.dtype), pltpu.SemaphoreType.DMA]
    in_specs = [pl.BlockSpec(memory_space=pl.ANY)]
    return pl.pallas_call(kernel, out_shape=BLOCK, in_specs=in_specs, scratch_shapes=scratch)(jnp.ones(BLOCK.shape))


def clean():
    def kernel(source, out, buffer, semaphore):
        pltpu.async_copy(source, buffer, semaphore).wait()
        out[...] = buffer[...]

    return _launch(kernel)


def racy():
    def kernel(source, out, buffer, semaphore):
        copy = pltpu.async_copy(source, buffer, semaphore)
        out[...] = buffer[...]
        copy.wait()

    return _launch(kernel)


def racy_but_silenced():
    def kernel(source, out, buffer, semaphore):
        copy = pltpu.async_copy(source, buffer, semaphore)
        out[...] = buffer[...]  # pallasim: ignore[deadlock, read-before-wait]
        copy.wait()

    return _launch(kernel)


def racy_and_wrongly_silenced():
    def kernel(source, out, buffer, semaphore):
        copy = pltpu.async_copy(source, buffer, semaphore)
        out[...] = buffer[...]  # pallasim: ignore[deadlock]
        copy.wait()

    return _launch(kernel)


def warned():
    def kernel(source, out, buffer, semaphore):
        out[...] = buffer[...]

    return _launch(kernel)


def refused():
    def kernel(source, out, buffer, semaphore):
        out[...] = source[...]

    return _launch(kernel)


def endless():
    def kernel(source, out, buffer, semaphore):
        @pl.loop(0, 2**31 - 1)
        def _(_):
            pltpu.async_copy(source, out, semaphore).wait()

    return _launch(kernel)


def keeps_float32():
    """Whether a product keeps a bit that bfloat16 lacks."""

    def kernel(x, y, out):
        out[...] = x[...] @ y[...]

    x = jnp.full(BLOCK.shape, 1 + 2**-12)
    return bool((pl.pallas_call(kernel, BLOCK)(x, jnp.eye(128)) == x).all())


def codes_of(program, device="tpu-v6e", **options):
    """The codes of all that a simulation of `program` finds, whether it raises or not."""
    try:
        with pallasim.simulate(device, **options) as run:
            program()
    except pallasim.KernelError as error:
        return [finding.code for finding in error.findings]
    return [finding.code for finding in run.findings]
