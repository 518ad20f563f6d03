import inspect
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from outcomes import both, like, simulate

BY_ADDRESS = "acc_addr" in inspect.signature(pltpu.matmul_pop).parameters
needs_fifo = pytest.mark.skipif(not hasattr(pltpu, "matmul_lhs_fifo"), reason="new in JAX 0.11")
X, IDENTITY = np.ones((16, 256), np.float32), np.eye(256, dtype=np.float32)


def by_hand(body, device="tpu-7x", x=X, w=IDENTITY, **options):
    """`body` takes the two operands, the output, and functions that multiply into an accumulator and pop it."""

    def kernel(x, w, out, *accumulator):
        if BY_ADDRESS:
            multiply = partial(pltpu.matmul_acc_lhs, 0, mxu_index=0)
            pop = partial(pltpu.matmul_pop, 0, out.shape, jnp.float32, mxu_index=0)
        else:
            multiply, pop = partial(pltpu.matmul_acc_lhs, *accumulator), partial(pltpu.matmul_pop, *accumulator)
        body(x[...], w[...], out, multiply, pop)

    def run():
        scoped = kernel if BY_ADDRESS else pl.with_scoped(pltpu.ACC(0)(x.shape, jnp.float32))(kernel)
        return pl.pallas_call(scoped, like(*x.shape), **options)(x, w)

    return simulate(run, device=device, marked=body)


@both
def test_a_staging_register_is_loaded_before_the_next_push(bug):
    def body(x, w, out, multiply, pop):
        pltpu.matmul_push_rhs(w, 0, 0)  # !
        pltpu.matmul_push_rhs(w, 0 if bug else 1, 0)  # !
        multiply(x, load_staged_rhs=0)
        multiply(x, load_staged_rhs=None if bug else 1)
        out[...] = pop()

    by_hand(body).is_clean_unless(bug, "matrix-unit-full", 2 * X)


@both
def test_loading_empties_a_staging_register(bug):
    def body(x, w, out, multiply, pop):
        pltpu.matmul_push_rhs(w, 0, 0)
        multiply(x, load_staged_rhs=0)
        multiply(x, load_staged_rhs=0 if bug else None)  # !
        out[...] = pop()

    by_hand(body).is_clean_unless(bug, "matrix-unit-empty", 2 * X)


@both
def test_nothing_is_left_staged_after_the_last_step(bug):
    def body(x, w, out, multiply, pop):
        pl.when(pl.program_id(0) == 0)(lambda: pltpu.matmul_push_rhs(w, 0, 0))
        multiply(x, load_staged_rhs=0)
        pl.when(pl.program_id(0) < 2 + bug)(lambda: pltpu.matmul_push_rhs(w, 0, 0))  # !
        out[...] = pop()

    by_hand(body, grid=(3,)).is_clean_unless(bug, "matrix-unit-not-drained", X)


@pytest.mark.parametrize("semantics", ["arbitrary", "parallel"])
@both
def test_nothing_is_left_in_an_accumulator(bug, semantics):
    def body(x, w, out, multiply, pop):
        pltpu.matmul_push_rhs(w, 0, 0)
        multiply(x, load_staged_rhs=0)
        out[...] = pop()
        if bug:
            pl.when(pl.program_id(0) == 1)(lambda: multiply(x))  # !

    outcome = by_hand(body, grid=(2,), compiler_params=pltpu.CompilerParams(dimension_semantics=[semantics]))
    outcome.is_clean_unless(bug, "matrix-unit-not-drained", X)


@pytest.mark.parametrize("fault", [None, "unit", "right", "rows"])
def test_operands_fit_the_unit(fault):
    def body(x, w, out, multiply, pop):
        pltpu.matmul_push_rhs(w[:128] if fault == "right" else w, 0, 2 if fault == "unit" else 0)
        multiply(x.astype(jnp.bfloat16) if fault == "rows" else x, load_staged_rhs=0)
        out[...] = pop()

    by_hand(body, x=X[:8]).is_clean_unless(fault, "matrix-unit-operand", X[:8])


@pytest.mark.skipif(not BY_ADDRESS, reason="this JAX refuses the accumulator itself")
@both
def test_accumulators_need_a_7x(bug):
    def body(x, w, out, multiply, pop):
        pltpu.matmul_push_rhs(w, 0, 0)
        multiply(x, load_staged_rhs=0)  # !
        out[...] = pop()

    by_hand(body, "tpu-v6e" if bug else "tpu-7x").is_clean_unless(bug, "matrix-unit-generation", X)


def through_fifo(pushed, popped, device="tpu-v6e"):
    def kernel(x, w, out):
        pltpu.matmul_push_rhs(w[...], 0, 0)
        for number in range(pushed):
            pltpu.matmul_lhs_fifo(x[...], 0, load_staged_rhs=None if number else 0)
        for _ in range(popped):
            out[...] = pltpu.matmul_pop_fifo(out.shape, jnp.float32, 0)

    return simulate(pl.pallas_call(kernel, like(*X.shape)), X, IDENTITY, device=device)


@needs_fifo
@pytest.mark.parametrize(
    ("pushed", "popped", "code"),
    [(2, 2, None), (2, 1, "matrix-unit-not-drained"), (1, 2, "matrix-unit-empty"), (32, 32, "matrix-unit-full")],
)
def test_the_result_fifo(pushed, popped, code):
    through_fifo(pushed, popped).is_clean_unless(code, code, X)


@needs_fifo
def test_blind_spot_the_fifo_holds_anything_short_of_what_is_known_to_overflow():
    through_fifo(31, 31).is_clean(X)


@needs_fifo
def test_a_7x_has_no_result_fifo():
    through_fifo(1, 1, "tpu-7x").has_fault("matrix-unit-generation")


@both
@pytest.mark.skipif(not BY_ADDRESS, reason="this JAX allocates accumulators")
def test_the_accumulators_of_a_7x_hold_256_registers(bug):
    address = 256 - 64 + bug

    def kernel(x, out):
        pltpu.matmul_push_rhs(x[...], staging_register=0, mxu_index=0)
        pltpu.matmul_acc_lhs(address, x[...], mxu_index=0, load_staged_rhs=0)
        out[...] = pltpu.matmul_pop(address, out.shape, jnp.float32, mxu_index=0)

    x = np.ones((256, 256), np.float32)
    outcome = simulate(pl.pallas_call(kernel, like(256, 256)), x, device="tpu-7x")
    if bug:
        assert "index-out-of-bounds" in {finding.code for finding in outcome.findings}
    else:
        outcome.is_clean(x @ x)
