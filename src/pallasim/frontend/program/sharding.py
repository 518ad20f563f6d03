"""`shard_map`, which runs a thread for each device, and collectives, in which each gets the values of all."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallasim.frontend import avals
from pallasim.frontend.primitives import shapes
from pallasim.frontend.program.translator import ProgramTranslator, in_programs
from pallasim.frontend.translator import Unsupported
from pallasim.ir import INDEX, ArrayType, DeviceMesh, Value, constant
from pallasim.ir.builder import Position

in_programs("preduced", "vary_unreduced_cast", "vary_unreduced_cast_p", "reduced_vary_cast", "reduced_vary_cast_p")(
    shapes.identity
)


def _as_tuple(names: Any) -> tuple[Any, ...]:
    return () if names is None else tuple(names) if isinstance(names, tuple | list) else (names,)


def _shard(tr: ProgramTranslator, spec: Any, shape: Sequence[int], axes: Sequence[Any]) -> list[Position]:
    if spec.unreduced:
        raise Unsupported("an unreduced array")
    positions: list[Position] = []
    for names, size in zip(getattr(spec, "partitions", spec), shape, strict=False):
        index, count = tr.joint_index([name for name in _as_tuple(names) if name in axes])
        positions.append((tr.arithmetic("mul", index, size // count), constant(size // count), 1))
    return positions


@in_programs("shard_map")
def _shard_map(tr: ProgramTranslator, eqn: Any, *operands: Value) -> list[Value]:
    mesh, outer = eqn.params["mesh"], (tr.mesh, tr.axes)
    axes = [name for name in mesh.axis_names if name in eqn.params["newly_manual_axes"]]
    inputs = [tr.array(each.type.shape, each.type.dtype, each) for each in operands]
    outputs = [tr.array(each.shape, each.dtype) for each in (avals.array_type(var.aval) for var in eqn.outvars)]
    try:
        with tr.region(*[INDEX] * len(axes)) as body:
            tr.axes = tr.axes | dict(zip(axes, body.arguments, strict=True))
            names = tuple(name for name in mesh.axis_names if name in tr.axes)
            tr.mesh = DeviceMesh(names, tuple(mesh.shape[name] for name in names))
            given = [
                tr.load(tr.index(ref, _shard(tr, spec, ref.type.shape, axes)), removable=True)
                for ref, spec in zip(inputs, eqn.params["in_specs"], strict=True)
            ]
            results = tr.call(eqn.params["jaxpr"], *given)
            for ref, spec, result in zip(outputs, eqn.params["out_specs"], results, strict=True):
                _store_shard(tr, ref, spec, result, axes)
    finally:
        tr.mesh, tr.axes = outer
    tr.emit("each_device", [], [], [body], axes={name: mesh.shape[name] for name in axes})
    return [tr.load(each, removable=True) for each in outputs]


def _store_shard(tr: ProgramTranslator, ref: Value, spec: Any, value: Value, axes: Sequence[Any]) -> None:
    """Of devices that have the same shard, the first gives it."""
    named = {name for names in getattr(spec, "partitions", spec) for name in _as_tuple(names)}
    with tr.region() as first:
        tr.emit("store", [tr.index(ref, _shard(tr, spec, ref.type.shape, axes)), value])
    with tr.region() as others:
        pass
    tr.emit("switch", [tr.joint_index([name for name in axes if name not in named])[0]], [], [first, others])


def _collective(combine: Callable[..., Any], tr: ProgramTranslator, eqn: Any, *operands: Value) -> list[Value]:
    """`combine` takes the stack of all devices' values, this device's place in it, and the equation's parameters."""
    axes = _as_tuple(eqn.params.get("axis_name", eqn.params.get("axes")))
    if eqn.params.get("axis_index_groups") or not all(name in tr.axes for name in axes):
        raise Unsupported(f"`{eqn.primitive.name}` among groups of devices")
    (index, count), results = tr.joint_index(axes), []
    for value in operands:
        type = ArrayType((count, *value.type.shape), value.type.dtype)
        stack = tr.value(
            "exchange", [value], type, axes=axes, dtype=type.dtype, only_passes_garbage=True, removable=True
        )
        results += tr.inline(lambda *each: combine(*each, **eqn.params), [type, INDEX], stack, index)
    return results


def _own_part(x: Any, index: Any, count: int, axis: int) -> Any:
    size = x.shape[axis] // count
    return lax.dynamic_slice_in_dim(x, index * size, size, axis)


def _all_gather(stack: Any, index: Any, all_gather_dimension: int, tiled: bool, **_: Any) -> Any:
    return (jnp.concatenate if tiled else jnp.stack)(list(stack), all_gather_dimension)


def _permute(stack: Any, index: Any, perm: Sequence[tuple[int, int]], **_: Any) -> Any:
    sources = np.full(len(stack), len(stack), np.int32)
    for source, target in perm:
        sources[target] = source
    return jnp.concatenate([stack, jnp.zeros_like(stack[:1])])[jnp.asarray(sources)[index]]


def _all_to_all(stack: Any, index: Any, split_axis: int, concat_axis: int, **_: Any) -> Any:
    return jnp.concatenate(list(_own_part(stack, index, len(stack), split_axis + 1)), concat_axis)


def _reduce_scatter(stack: Any, index: Any, scatter_dimension: int, tiled: bool, **_: Any) -> Any:
    part = _own_part(stack.sum(0, stack.dtype), index, len(stack), scatter_dimension)
    return part if tiled else part.squeeze(scatter_dimension)


_COLLECTIVES: dict[str, Callable[..., Any]] = {
    "psum psum_invariant unreduced_psum": lambda stack, index, **_: stack.sum(0, stack.dtype),
    "pmax": lambda stack, index, **_: stack.max(0),
    "pmin": lambda stack, index, **_: stack.min(0),
    "all_gather all_gather_invariant all_gather_reduced": _all_gather,
    "ppermute": _permute,
    "all_to_all": _all_to_all,
    "reduce_scatter unreduced_reduce_scatter": _reduce_scatter,
}
for _names, _combine in _COLLECTIVES.items():
    in_programs(*_names.split())(partial(_collective, _combine))
