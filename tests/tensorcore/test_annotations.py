"""The promises of `pltpu.annotate`."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from memories import HBM
from outcomes import both, like, normal, simulate

pytestmark = pytest.mark.skipif(not hasattr(pltpu, "annotate"), reason="new in JAX 0.11")
X = normal(16, 128)


def check(body, bug, expected):
    """`body` takes an output, and a buffer that a copy has filled."""

    def kernel(x, out, buffer):
        pltpu.sync_copy(x, buffer)
        body(out, buffer)

    call = pl.pallas_call(kernel, like(8, 128), in_specs=[HBM], scratch_shapes=[pltpu.VMEM((16, 128), jnp.float32)])
    simulate(call, X, marked=body).is_clean_unless(bug, "false-annotation", expected)


def unordered(ref):
    return pltpu.annotate(ref, no_hazard_no_deps=True)


@pytest.mark.parametrize("first", ["store", "load"])
@both
def test_no_store_covers_the_annotated_slice_for_the_whole_kernel(bug, first):
    def body(out, buffer):
        for action in sorted(["store", "load"], key=first.__ne__):
            if action == "store":
                buffer[pl.ds(0 if bug else 8, 8)] = jnp.zeros((8, 128))  # !
            else:
                out[...] = pltpu.annotate(buffer.at[:8], no_store=True)[...]  # !

    check(body, bug, X[:8])


@pytest.mark.parametrize("annotated", ["store", "load", "both"])
@both
def test_a_load_can_pass_a_store(bug, annotated):
    def body(out, buffer):
        target, source = (buffer if annotated == other else unordered(buffer) for other in ("load", "store"))
        target[pl.ds(0 if bug else 8, 8)] = jnp.zeros((8, 128))  # !
        out[...] = source[:8]  # !

    check(body, bug, X[:8])


@both
def test_a_store_stays_only_behind_a_load_whose_value_it_needs(bug):
    def body(out, buffer):
        old = unordered(buffer)[:8]  # !
        unordered(buffer)[:8] = jnp.ones((8, 128)) if bug else old + 1  # !
        out[...] = old

    check(body, bug, X[:8])


@both
def test_two_stores_can_change_places(bug):
    def body(out, buffer):
        unordered(buffer)[:8] = jnp.zeros((8, 128))  # !
        unordered(buffer)[pl.ds(0 if bug else 8, 8)] = jnp.ones((8, 128))  # !
        pltpu.sync_copy(buffer.at[8:], out)

    check(body, bug, np.ones((8, 128)))


@both
def test_only_a_loop_that_is_not_unrolled_keeps_its_iterations_in_order(bug):
    def body(out, buffer):
        @pl.loop(0, 3, unroll=bug)
        def _(_):
            unordered(buffer)[:8] += 1  # !

        pltpu.sync_copy(buffer.at[:8], out)

    check(body, bug, X[:8] + 1 + 1 + 1)


@pytest.mark.parametrize("sound", ["no_hazard", "no_bank_conflict"])
def test_the_other_annotations_promise_nothing(sound):
    def body(out, buffer):
        buffer = pltpu.annotate(buffer, **{sound: True})
        buffer[:8] = jnp.ones((8, 128))
        out[...] = buffer[:8]

    check(body, False, np.ones((8, 128)))
