"""Primitives that rearrange the elements of values."""

import itertools
from collections.abc import Callable
from functools import wraps
from typing import Any

from pallasim.frontend import avals
from pallasim.frontend.translator import Translator, translates
from pallasim.ir import ArrayType, Value


def _unless_keys(rule: Callable[..., Any]) -> Callable[..., Any]:
    """An array of PRNG keys has more dimensions than its primitive's parameters say."""

    @wraps(rule)
    def checked(tr: Translator, eqn: Any, *operands: Value) -> Any:
        return (Translator.evaluate_with_xla if avals.is_key(eqn.outvars[0].aval) else rule)(tr, eqn, *operands)

    return checked


@translates(
    "copy",
    "optimization_barrier",
    "pvary",
    "reshard",
    "sharding_constraint",
    "stage",
    "stop_gradient",
    "name",
    "with_memory_space_constraint",
    "random_wrap",
    "random_unwrap",
)
def identity(tr: Translator, eqn: Any, *operands: Value) -> Any:
    return operands


@translates("iota")
def _iota(tr: Translator, eqn: Any) -> Value:
    result, axis = tr.result_type(eqn), eqn.params["dimension"]
    line = tr.value("iota", [], ArrayType((result.shape[axis],), result.dtype))
    return tr.broadcast(tr.reshape(line, line.type.shape + (1,) * (len(result.shape) - axis - 1)), result.shape)


@translates("broadcast_in_dim")
@_unless_keys
def _broadcast_in_dim(tr: Translator, eqn: Any, x: Value) -> Value:
    shape = tr.result_type(eqn).shape
    sizes = dict(zip(eqn.params["broadcast_dimensions"], x.type.shape, strict=True))
    if sizes:
        x = tr.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))])
    return tr.broadcast(x, shape)


@translates("broadcast_to")
def _broadcast_to(tr: Translator, eqn: Any, x: Value) -> Value:
    return tr.broadcast(x, tr.result_type(eqn).shape)


def transpose(tr: Translator, x: Value, permutation: Any) -> Value:
    permutation = tuple(map(int, permutation))
    result = ArrayType(tuple(x.type.shape[axis] for axis in permutation), x.type.dtype)
    return tr.value("transpose", [x], result, permutation=permutation)


@translates("transpose")
@_unless_keys
def _transpose(tr: Translator, eqn: Any, x: Value) -> Value:
    return transpose(tr, x, eqn.params["permutation"])


@translates("reshape", "squeeze")
def _reshape(tr: Translator, eqn: Any, x: Value) -> Value:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        x = transpose(tr, x, eqn.params["dimensions"])
    return tr.reshape(x, tr.result_type(eqn).shape)


@translates("slice")
def _slice(tr: Translator, eqn: Any, x: Value) -> Value:
    strides = eqn.params["strides"] or itertools.repeat(1)
    key = tuple(map(slice, eqn.params["start_indices"], eqn.params["limit_indices"], strides))
    return tr.value("slice", [x], tr.result_type(eqn), key=key)


@translates("rev")
def _reverse(tr: Translator, eqn: Any, x: Value) -> Value:
    key = tuple(slice(None, None, -1 if axis in eqn.params["dimensions"] else 1) for axis in range(len(x.type.shape)))
    return tr.value("slice", [x], x.type, key=key)


@translates("split", "unstack")
def _split(tr: Translator, eqn: Any, x: Value) -> list[Value]:
    axis, count = eqn.params["axis"], len(eqn.outvars)
    bounds = [0, *itertools.accumulate(map(int, eqn.params.get("sizes", [1] * count)))]
    parts = []
    for var, (start, stop) in zip(eqn.outvars, itertools.pairwise(bounds), strict=True):
        shape = (*x.type.shape[:axis], stop - start, *x.type.shape[axis + 1 :])
        part = tr.value("slice", [x], ArrayType(shape, x.type.dtype), key=(*[slice(None)] * axis, slice(start, stop)))
        parts.append(tr.reshape(part, avals.array_type(var.aval).shape))
    return parts


@translates("concatenate")
def _concatenate(tr: Translator, eqn: Any, *parts: Value) -> Value:
    return tr.value("concatenate", parts, tr.result_type(eqn), axis=eqn.params["dimension"])


@translates("stack")
def _stack(tr: Translator, eqn: Any, *parts: Value) -> Value:
    axis, shape = eqn.params["axis"], parts[0].type.shape
    layers = [tr.reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts]
    return tr.value("concatenate", layers, tr.result_type(eqn), axis=axis)


@translates("tile")
@_unless_keys
def _tile(tr: Translator, eqn: Any, x: Value) -> Value:
    for axis, count in enumerate(eqn.params["reps"]):
        shape = (*x.type.shape[:axis], x.type.shape[axis] * count, *x.type.shape[axis + 1 :])
        if count == 0 or x.type.shape[axis] == 1:
            x = tr.broadcast(x, shape)
        elif count > 1:
            x = tr.value("concatenate", [x] * count, ArrayType(shape, x.type.dtype), axis=axis)
    return x
