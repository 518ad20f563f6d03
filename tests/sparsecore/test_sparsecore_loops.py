"""`parallel_loop`, whose iterations must be independent."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc
from subcores import LANES, both, in_vmem, run, smem, vmem

from pallasim.targets.tpu.sparsecore_loops import Claims

CODE = "parallel-loop-dependence"
X = np.arange(64, dtype=np.int32)


@pytest.fixture
def claimed(monkeypatch):
    """Gets an element for each access that is checked at run time."""
    calls, claim = [], Claims.claim
    monkeypatch.setattr(Claims, "claim", lambda *a, **k: calls.append(claim(*a, **k)))
    return calls


@pytest.mark.parametrize("offset", [-16, -1, 0, 1, 16])
def test_an_iteration_may_read_only_its_own_elements_of_what_is_written(offset, claimed):
    def body(x, out):
        @plsc.parallel_loop(16, 48, 16)
        def _(i):
            x[pl.ds(i, 16)] = 2 * x[pl.ds(i + offset, 16)]  # !

        out[...] = x[pl.ds(32, 16)]

    in_vmem(body, [X], LANES).is_clean_unless(offset, CODE, 2 * X[32:48])
    assert bool(claimed) == bool(offset)


@both
def test_stores_may_not_overlap(bug):
    def body(out):
        @plsc.parallel_loop(0, 49, 8 if bug else 16, carry=jnp.int32(0))
        def _(i, count):
            out[pl.ds(i, 16)] = jnp.full(16, count)  # !
            return count + 1

    in_vmem(body, [], X).is_clean_unless(bug, CODE, X // 16)


@both
def test_iterations_may_set_one_flag_to_one_value(bug):
    def body(x, seen):
        seen[...] = jnp.zeros(16, jnp.int32)

        @plsc.parallel_loop(0, 64, 16)
        def _(i):
            plsc.store_scatter(seen, [x[pl.ds(i, 16)] % 5], jnp.full(16, i + 1 if bug else 1))  # !

    in_vmem(body, [X], LANES).is_clean_unless(bug, CODE, LANES < 5)


@both
def test_a_sum_needs_atomic_adds(bug, claimed):
    def body(x, total):
        total[...] = jnp.zeros(16, jnp.int32)

        @plsc.parallel_loop(0, 64, 16)
        def _(i):
            if bug:
                total[...] += x[pl.ds(i, 16)]  # !
            else:
                plsc.addupdate(total.at[...], x[pl.ds(i, 16)])

    in_vmem(body, [X], LANES).is_clean_unless(bug, CODE, X.reshape(4, 16).sum(0))
    assert bool(claimed) == bug


@both
def test_a_temporary_must_belong_to_the_iteration(bug):
    def body(x, out, outer):
        @plsc.parallel_loop(0, 64, 16)
        def _(i):
            def through(temporary):
                temporary[0] = i  # !
                out[pl.ds(i, 16)] = x[pl.ds(i, 16)] - temporary[0]

            through(outer) if bug else pl.run_scoped(through, smem(1))

    in_vmem(body, [X], X, smem(1)).is_clean_unless(bug, CODE, X % 16)


@both
def test_copies_count_as_accesses(bug):
    def kernel(x, out, rows):
        @plsc.parallel_loop(0, 4)
        def _(i):
            slot = rows.at[i % 2 if bug else i]
            pltpu.sync_copy(x.at[i], slot)  # !
            pltpu.sync_copy(slot, out.at[i])

    x = X.reshape(4, 16)
    run(kernel, [x], x, vmem(4, 16)).is_clean_unless(bug, CODE, x)


def test_carried_offsets_and_dynamic_bounds_are_legal():
    def body(x, out):
        @plsc.parallel_loop(x[pl.ds(0, 16)][0], x[pl.ds(48, 16)][15], x[pl.ds(16, 16)][0], carry=jnp.int32(0))
        def _(i, count):
            values = x[pl.ds(i, 16)]
            plsc.store_compressed(out.at[pl.ds(count, 16)], values, mask=values % 4 == 0)
            return count + 4

    in_vmem(body, [X], LANES).is_clean(X[::4])


@pytest.mark.parametrize("seed", range(16))
def test_nested_loops_are_reported_exactly_when_two_iterations_meet(seed):
    random = np.random.default_rng(seed)
    stride, inner, shift = (int(random.choice(each)) for each in ([-32, 16, 32, 48], [0, 8, 16], [0, 0, 1, 16]))

    def start(i, j):
        return 64 + stride * i + inner * j

    def body(x, out):
        @plsc.parallel_loop(0, 3)
        def _(i):
            @pl.loop(0, 2)
            def _(j):
                x.at[pl.ds(start(i, j), 16)][...] = x[pl.ds(start(i, j) + shift, 16)] + 1

        out[...] = jnp.arange(16)

    def touched(i, *offsets):
        return {start(i, j) + offset + lane for j in range(2) for offset in offsets for lane in range(16)}

    meet = any(touched(a, 0) & touched(b, 0, shift) for a, b in itertools.permutations(range(3), 2))
    in_vmem(body, [np.arange(256, dtype=np.int32)], LANES).is_clean_unless(meet, CODE, LANES)


@both
def test_scatters_to_consecutive_lanes_need_no_check_at_run_time(bug, claimed):
    def body(x, out):
        lanes = jnp.arange(16)
        out[pl.ds(48, 16)] = lanes
        _, ranks = plsc.sort_key_val(-x[pl.ds(0, 16)], lanes)

        @plsc.parallel_loop(0, 4)
        def _(i):
            plsc.store_scatter(out, [(15 if bug else 16) * i + lanes], ranks + i)  # !

    in_vmem(body, [X], X).is_clean_unless(bug, CODE, 15 - X % 16 + X // 16)
    assert bool(claimed) == bug
