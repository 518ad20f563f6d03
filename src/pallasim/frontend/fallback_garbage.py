"""Garbage rules for the primitives that XLA evaluates. One that has none may hand garbage to any of its results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax._src import core

from pallasim.dtypes import FLOAT32, UINT32
from pallasim.frontend import avals
from pallasim.frontend.fallback import Evaluator, unsharded
from pallasim.garbage import elementwise, rules
from pallasim.garbage.marks import BITS, CLEAN, CODE, merged, merged_along, retyped, whole
from pallasim.garbage.step import Rule, Step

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
    if name in _ELEMENTWISE:
        return lambda step: [elementwise.arithmetic(step)] * len(step.results)
    if name in _MOVES:
        clean_fill = {"fill_value": 0} if name == "gather" else {}
        move = _on_codes(
            eqn, lambda *arrays: eqn.primitive.bind(*arrays, **unsharded(params | clean_fill)), _MOVES[name]
        )
        return rules.moving(
            move, _MOVES[name], (lambda step: _gathered_by_garbage(step, params)) if clean_fill else None
        )
    if name.startswith("scatter"):
        return _combining_scatter(eqn)
    if name.startswith("cum"):
        return rules.running(params["axis"], params["reverse"])
    if name in ("argmax", "argmin"):
        return rules.along(params["axes"][0], keeps_axis=False)
    if name in ("sort", "top_k", "approx_top_k"):
        return rules.along(
            next((params[key] for key in ("dimension", "axis", "reduction_dimension") if key in params), -1)
        )
    return _convolution(eqn) if name == "conv_general_dilated" else None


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


def _gathered_by_garbage(step: Step, params: dict[str, Any]) -> np.ndarray:
    return np.expand_dims(merged_along(step.ranked(1), -1)[..., 0], params["dimension_numbers"].offset_dims)


def _combining_scatter(eqn: Any) -> Rule:
    """It computes with the elements that it hits, and leaves the others as they were."""

    def scatter(*arrays: Any) -> Any:
        return lax.scatter_max(*arrays, eqn.params["dimension_numbers"], mode=eqn.params["mode"])  # type: ignore[call-arg]

    largest = _on_codes(eqn, scatter, [0, 2])

    def rule(step: Step) -> np.ndarray:
        held, nothing = step.spread(0), np.zeros(step.operands[0].shape, CODE)
        hit = largest(nothing, step.value(1), np.ones(step.operands[2].shape, CODE)) != 0
        terms = rules.moving(lambda _, at, codes: largest(nothing, at, codes), [0, 2])(step)
        return merged(np.where(hit, CLEAN, held), whole(step.computed(np.where(hit, held, CLEAN), terms), step.dtype))

    return rule


def _convolution(eqn: Any) -> Rule:
    """An element is garbage if its window meets some on either side."""
    params = unsharded(eqn.params) | {"preferred_element_type": FLOAT32}
    count = _evaluator(eqn, lambda *sides: eqn.primitive.bind(*sides, **params), [0, 1], FLOAT32)

    def rule(step: Step) -> np.ndarray:
        found = []
        for own in (0, 1):
            if step.codes[own] is not CLEAN:
                sides = [
                    step.spread(each) != 0 if each == own else np.ones(step.operands[each].shape) for each in (0, 1)
                ]
                [counts] = count(*(each.astype(FLOAT32) for each in sides))
                found.append(np.where(counts > 0, merged_along(step.codes[own], None).ravel()[0], CLEAN))
        return retyped(whole(step.computed(*found), step.dtype), step.dtype)

    return rule
