"""`pl.RefUnion` on a TensorCore."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from memories import DMA, HBM, TILE
from outcomes import both, like, normal, simulate

pytestmark = pytest.mark.skipif(not hasattr(pl, "RefUnion"), reason="new in JAX 0.12")
X = normal(8, 128)


def with_union(kernel, *groups, **options):
    return pl.pallas_call(pl.with_scoped(pl.RefUnion(*groups))(kernel), like(8, 128), **options)


@both
def test_members_of_one_group_live_together_and_other_groups_do_not(bug):
    def kernel(x, out, union):
        (first, second), other = union
        first[...] = x[...]
        (other if bug else second)[...] = 2 * x[...]  # !
        out[...] = first[...] + 1  # !

    outcome = simulate(with_union(kernel, (TILE, TILE), TILE), X)
    outcome.findings = [each for each in outcome.findings if not (bug and each.kind == "uninitialized")]
    outcome.is_clean_unless(bug, "union-member-overwritten", X + 1)


@both
def test_a_member_that_is_written_again_does_not_get_its_old_values_back(bug):
    def kernel(x, out, union):
        first, second = union
        first[...] = jnp.zeros(first.shape)
        second[...] = x[...]
        first[:8] = x[...]
        out[...] = first[pl.ds(8 * bug, 8)] + 1

    outcome = simulate(with_union(kernel, pltpu.VMEM((16, 128), jnp.float32), TILE), X)
    outcome.is_clean_unless(bug, "garbage-reaches-output", X + 1)


@both
def test_a_copy_of_one_member_must_end_before_another_is_written(bug):
    def kernel(x, out, sem, union):
        first, second = union
        pltpu.sync_copy(x, first)
        copy = pltpu.async_copy(first, out, sem)  # !
        if not bug:
            copy.wait()
        second[...] = jnp.zeros_like(second)  # !
        if bug:
            copy.wait()

    outcome = simulate(with_union(kernel, TILE, TILE, in_specs=[HBM], scratch_shapes=[DMA]), X)
    outcome.is_clean_unless(bug, "access-outside-lifetime", X)


def test_a_member_may_be_loaded_for_its_shape_or_to_be_discarded():
    def kernel(x, out, union):
        first, second = union
        first[...] = x[...]
        zeros = jnp.zeros_like(second[...])
        out[...] = jnp.where(zeros == 0, x[...], second[...])

    simulate(with_union(kernel, TILE, TILE), X).is_clean(X)


@both
def test_only_the_largest_group_counts_against_vmem(bug):
    def kernel(x, out, union):
        out[...] = x[...]

    large = pltpu.VMEM((1536, 128), np.float32)
    groups = [(large, large), TILE] if bug else [large, large]
    call = with_union(kernel, *groups, compiler_params=pltpu.CompilerParams(vmem_limit_bytes=1 << 20))
    simulate(call, X).is_clean_unless(bug, "scoped-vmem-limit", X)
