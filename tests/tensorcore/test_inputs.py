"""Which inputs a kernel may change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from memories import HBM, SMEM, VMEM
from outcomes import both, like, normal, simulate

ONES = np.ones((8, 128))


def overwrite(x, out, *_):
    out[...] = jnp.ones_like(out)
    pltpu.sync_copy(out, x)  # !


@both
def test_an_input_in_hbm_may_change_only_if_it_is_aliased(bug):
    x, aliases = jnp.zeros((8, 128)), {} if bug else {0: 1}
    shapes, specs = [like(8, 128)] * (2 - bug), [VMEM, HBM][: 2 - bug]
    call = pl.pallas_call(overwrite, shapes, in_specs=[HBM], out_specs=specs, input_output_aliases=aliases)
    simulate(call, x, marked=overwrite).is_clean_unless(bug, "input-overwritten", [ONES, ONES], "error")
    assert not x.any()


@both
def test_an_array_from_empty_may_serve_as_scratch(bug):
    call = jax.jit(pl.pallas_call(overwrite, like(8, 128), in_specs=[HBM]))
    program = jax.jit(lambda: call((jnp.zeros if bug else pl.empty)((8, 128), jnp.float32)))
    simulate(program, marked=overwrite).is_clean_unless(bug, "input-overwritten", ONES)


@both
def test_a_write_that_does_not_happen_changes_nothing(bug):
    def kernel(flag, x, out):
        out[...] = jnp.ones_like(out)
        pl.when(flag[0] == 1)(lambda: pltpu.sync_copy(out, x))  # !

    call = pl.pallas_call(kernel, like(8, 128), in_specs=[SMEM, HBM])
    simulate(call, np.int32([bug]), normal(8, 128)).is_clean_unless(bug, "input-overwritten", ONES)


@pytest.mark.parametrize("space", [pltpu.VMEM, pltpu.SMEM], ids=str)
@both
def test_a_block_is_a_copy_unless_xla_keeps_the_array_in_that_memory(bug, space):
    part = (0, 0) if space is pltpu.SMEM else ...

    def kernel(x, out):
        x[part] += 1  # !
        out[...] = jnp.ones_like(out)

    call = pl.pallas_call(kernel, like(8, 128), in_specs=[pl.BlockSpec(memory_space=space)])
    program = jax.jit(lambda x: call(pltpu.with_memory_space_constraint(x, space) if bug else x))
    simulate(program, normal(8, 128)).is_clean_unless(bug, "input-overwritten", ONES)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="new in JAX 0.12")
def test_an_operand_in_any_space_is_where_its_constraint_says():
    def kernel(x, out):
        out[0] = pltpu.has_memory_space(x, pltpu.VMEM).astype(jnp.int32)

    call = pl.pallas_call(kernel, like(1, dtype=jnp.int32), in_specs=[HBM], out_specs=SMEM)
    program = jax.jit(lambda x: (call(x), call(pltpu.with_memory_space_constraint(x, pltpu.VMEM))))
    simulate(program, normal(8, 128)).is_clean((np.zeros(1), np.ones(1)))
