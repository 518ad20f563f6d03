"""Garbage rules for the primitives that XLA evaluates. One that has none may hand garbage to any of its results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax
from jax._src import core

from pallasim.dtypes import FLOAT32, UINT32
from pallasim.frontend import avals
from pallasim.frontend.fallback import Evaluator, unsharded
from pallasim.garbage import elementwise, rules
from pallasim.garbage.marks import BITS, CLEAN, CODE, merged, merged_along, merged_by, retyped, whole
from pallasim.garbage.step import Rule, Step
from pallasim.ir.dialects.common import BINARY, UNARY

_ELEMENTWISE = frozenset(
    """acos acosh asin asinh atan atanh bessel_i0e bessel_i1e cbrt complex conj cosh digamma erf erf_inv erfc igamma
    igammac imag lgamma mulhi polygamma polynomial real reduce_precision sinh threefry2x32 zeta""".split()  # noqa: SIM905
)
# The positions of the operands whose elements are moved.
_MOVES = {
    "dynamic_slice": [0],
    "dynamic_update_slice": [0, 1],
    "gather": [0],
    "pad": [0, 1],
    "roll": [0],
    "scatter": [0, 2],
}


def rule_for(eqn: Any) -> Rule | None:
    name, params = eqn.primitive.name, eqn.params
    if any(avals.is_key(each.aval) for each in (*eqn.invars, *eqn.outvars)):
        return None
    if name in _ELEMENTWISE or name in UNARY or name in BINARY:
        return lambda step: [elementwise.arithmetic(step)] * len(step.results)
    if name in _MOVES:
        clean_fill = {"fill_value": 0} if name == "gather" else {}
        move = _on_codes(
            eqn, lambda *arrays: eqn.primitive.bind(*arrays, **unsharded(params | clean_fill)), _MOVES[name]
        )
        if name == "scatter":
            return rules.moving(move, _MOVES[name], partial(_scattered_by_garbage, eqn, _scatter_codes(eqn)))
        return rules.moving(move, _MOVES[name], partial(_gathered_by_garbage, params) if clean_fill else None)
    if name.startswith("scatter"):
        return _combining_scatter(eqn)
    if name.startswith("cum"):
        return rules.running(params["axis"], params["reverse"])
    if name in ("argmax", "argmin"):
        return rules.along(params["axes"][0], keeps_axis=False)
    if name in ("sort", "top_k", "approx_top_k"):
        axis = next((params[key] for key in ("dimension", "axis", "reduction_dimension") if key in params), -1)
        return rules.along(axis, keys=params.get("num_keys"))
    if name in ("reduce_window_sum", "reduce_window_max", "reduce_window_min"):
        return _summing(eqn, partial(lax.reduce_window_sum_p.bind, **params), [0])
    if name in ("conv_general_dilated", "ragged_dot_general"):
        in_floats = unsharded(params) | {"preferred_element_type": FLOAT32}
        return _summing(eqn, partial(eqn.primitive.bind, **in_floats), [0, 1])
    return None


def _evaluator(eqn: Any, function: Callable[..., Any], data: Sequence[int], dtype: np.dtype) -> Evaluator:
    types = [
        core.ShapedArray(each.aval.shape, dtype if position in data else each.aval.dtype)
        for position, each in enumerate(eqn.invars)
    ]
    return Evaluator(lambda *arrays: [function(*arrays)], types)


def _on_codes(eqn: Any, function: Callable[..., Any], data: Sequence[int]) -> Callable[..., np.ndarray]:
    """JAX has no 64-bit integers by default, so each half of the codes is moved on its own."""
    evaluate = _evaluator(eqn, function, data, UINT32)

    def half(arrays: Sequence[np.ndarray], shift: np.uint64) -> np.ndarray:
        words = [(each >> shift & BITS).astype(UINT32) if at in data else each for at, each in enumerate(arrays)]
        return evaluate(*words)[0].astype(CODE) << shift

    return lambda *arrays: half(arrays, np.uint64(32)) | half(arrays, np.uint64(0))


def _gathered_by_garbage(params: dict[str, Any], step: Step) -> np.ndarray:
    return np.expand_dims(merged_along(step.ranked(1), -1)[..., 0], params["dimension_numbers"].offset_dims)


def _scatter_codes(eqn: Any) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """From indices and the codes of the updates, to those of the elements that they hit."""

    def scatter(*arrays: Any) -> Any:
        return lax.scatter_max(*arrays, eqn.params["dimension_numbers"], mode=eqn.params["mode"])  # type: ignore[call-arg]

    largest, shapes = _on_codes(eqn, scatter, [0, 2]), [each.aval.shape for each in eqn.invars]
    return lambda at, codes: merged_by(
        lambda each: largest(np.zeros(shapes[0], CODE), at, np.broadcast_to(each, shapes[2])), codes
    )


def _scattered_by_garbage(eqn: Any, scatter: Callable[..., np.ndarray], step: Step) -> np.ndarray:
    """An update may land anywhere along the axes for which its index is garbage."""
    numbers, indices = eqn.params["dimension_numbers"], step.spread(1)
    updates = np.expand_dims(merged_along(indices, -1)[..., 0], numbers.update_window_dims)
    if eqn.primitive.name == "scatter-add":
        updates = np.where((step.value(2) == 0) & (step.codes[2] == 0), CLEAN, updates)
    axes = tuple(axis for at, axis in enumerate(numbers.scatter_dims_to_operand_dims) if indices[..., at].any())
    return merged_along(scatter(np.where(indices != 0, 0, step.value(1)), updates), axes)


def _combining_scatter(eqn: Any) -> Rule:
    """It computes with the elements that it hits, and leaves the others as they were."""
    scatter = _scatter_codes(eqn)
    arriving = rules.moving(
        lambda _, at, codes: scatter(at, codes), [0, 2], partial(_scattered_by_garbage, eqn, scatter)
    )

    def rule(step: Step) -> np.ndarray:
        held, hit = step.spread(0), scatter(step.value(1), np.ones((), CODE)) != 0
        terms = step.computed(np.where(hit, held, CLEAN), arriving(step))
        return merged(np.where(hit, CLEAN, held), whole(terms, step.dtype))

    return rule


def _summing(eqn: Any, function: Callable[..., Any], data: Sequence[int]) -> Rule:
    """For a sum over windows or groups. `function` adds up the same terms in float32, and so can count garbage."""
    evaluate = _evaluator(eqn, function, data, FLOAT32)

    def reached(step: Step, own: int, codes: np.ndarray) -> np.ndarray:
        operands = [
            np.full(each.shape, codes != 0 if at == own else 1, FLOAT32) if at in data else step.value(at)
            for at, each in enumerate(step.operands)
        ]
        return np.where(evaluate(*operands)[0] > 0, np.bitwise_or.reduce(codes, None), CLEAN)

    def rule(step: Step) -> list[np.ndarray]:
        if any(codes is not CLEAN for at, codes in enumerate(step.codes) if at not in data):
            return rules.unknown(step)
        found = [merged_by(partial(reached, step, at), step.codes[at]) for at in data if step.codes[at] is not CLEAN]
        return [retyped(whole(step.computed(*found), step.dtype), step.dtype)]

    return rule
