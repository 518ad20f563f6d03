"""Runs small kernels on the subcores of a tpu-7x, which have 16 lanes."""

import inspect
import linecache
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

import pallasim

LANES = np.arange(16, dtype=np.int32)
DMA = pltpu.SemaphoreType.DMA
both = pytest.mark.parametrize("bug", [False, True], ids=["correct", "faulty"])
needs_jax_12 = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="new in JAX 0.12")


def vmem(*shape, dtype=jnp.int32):
    return pltpu.VMEM(shape, dtype)


def smem(*shape, dtype=jnp.int32):
    return pltpu.SMEM(shape, dtype)


def shared(*shape, dtype=jnp.int32):
    return pltpu.VMEM_SHARED(shape, dtype)


def subcore():
    return jax.lax.axis_index("subcore")


@dataclass
class Result:
    kernel: object
    values: object
    findings: list

    def is_clean(self, expected):
        assert self.findings == []
        jax.tree.map(np.testing.assert_array_equal, self.values, expected)

    def has_fault(self, code):
        """The only kind of finding is `code`, and it names every line of the kernel that ends in `# !`."""
        assert {finding.code for finding in self.findings} == {code}
        lines, first = inspect.getsourcelines(self.kernel)
        marked = {first + n for n, line in enumerate(lines) if line.rstrip().endswith("# !")}
        assert marked <= {at.line for finding in self.findings for at in finding.locations}

    def apart_from_replicas(self):
        """The same result without the warning that cores repeat each other's writes, which it must have."""
        others = [finding for finding in self.findings if finding.code != "replicated-write"]
        assert others or [finding.severity for finding in self.findings] == ["warning"]
        return Result(self.kernel, self.values, others)

    def is_clean_unless(self, bug, code, expected):
        self.has_fault(code) if bug else self.is_clean(expected)

    def codes_by_comment(self):
        """Each finding's code, beside the comment on its line."""
        return [
            (finding.code, linecache.getline(at.file, at.line).rpartition("# ")[2].strip())
            for finding in self.findings
            for at in finding.locations[:1]
        ]


def run(kernel, inputs, like, *scratch, subcores=1, cores=1, device="tpu-7x", seed=0, ignore=(), **parameters):
    """`like` has the type of the result. With no subcores, the kernel runs on the scalar subcore."""
    try:
        with pallasim.simulate(device, seed=seed, ignore=ignore) as simulation:
            if subcores:
                names = {"core_axis_name": "core", "subcore_axis_name": "subcore"}
                mesh = plsc.VectorSubcoreMesh(**names, num_cores=cores, num_subcores=subcores)
            else:
                mesh = plsc.ScalarSubcoreMesh(axis_name="core", num_cores=cores)
            call = pl.kernel(
                kernel,
                out_type=jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), like),
                mesh=mesh,
                scratch_types=scratch,
                compiler_params=pltpu.CompilerParams(**{"needs_layout_passes": False, **parameters}),
            )
            values = jax.tree.map(np.asarray, jax.jit(call)(*inputs))
    except pallasim.KernelError as error:
        return Result(kernel, None, error.findings)
    return Result(kernel, values, simulation.findings)


def in_vmem(body, inputs, like, *scratch, **options):
    """Runs `body` on copies of the inputs in VMEM, then a buffer for each result, then the scratch."""
    arrays = [*inputs, *jax.tree.leaves(like)]

    def kernel(*refs):
        far, near = refs[: len(arrays)], refs[len(arrays) :]
        pltpu.sync_copy(far[: len(inputs)], near[: len(inputs)])
        body(*near)
        pltpu.sync_copy(near[len(inputs) : len(arrays)], far[len(inputs) :])

    result = run(kernel, inputs, like, *(vmem(*each.shape, dtype=each.dtype) for each in arrays), *scratch, **options)
    result.kernel = body
    return result
