"""Views in native code: where each element of a ref lies, and whether it is in range."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pallasim.codegen.native import bindings
from pallasim.codegen.native.arrays import Array, Index, dense_strides, offset_of
from pallasim.codegen.native.frame import Frame
from pallasim.dtypes import BOOL, bit_width
from pallasim.ir import Op, Value
from pallasim.ir.builder import positions_of
from pallasim.llvm import numpy_loops
from pallasim.llvm.lanes import WORD, Lanes


@dataclass
class Element:
    address: Lanes
    inside: Any = True  # lanes, or True where that is known
    active: Any = True


@dataclass
class Ref:
    binding: bindings.Binding
    element: Callable[[Index], Element] | None  # None if only Python can work it out
    strided: tuple[Element, Sequence[Any]] | None = None  # the first element and the strides, if that says all
    steps: tuple[Op, ...] = ()  # from the ref that the region was given
    positions: dict[Value, Array] = field(default_factory=dict)  # the operands of those
    holds: frozenset[Any] = frozenset()


def has_form(op: Op) -> bool:
    before, after = op.operands[0].type, op.result.type
    same_width = bit_width(before.dtype) == bit_width(after.dtype)
    return op.name in _FORMS and same_width and all((*before.shape, *after.shape))


def given(frame: Frame, binding: bindings.Binding) -> Ref:
    shape = binding.type.shape
    if not all(shape):
        return Ref(binding, None)
    array = frame.word(binding.word + bindings.ARRAY).load()
    strides = (array + numpy_loops.ARRAY_STRIDES).load()
    leading = [(strides + 8 * axis).load() for axis in range(len(shape) - 1)]
    first = Element((array + numpy_loops.ARRAY_DATA).load())
    return Ref(binding, *_strided(first, [*leading, binding.type.dtype.itemsize][: len(shape)]))


def _strided(first: Element, strides: Sequence[Any]) -> tuple[Callable[[Index], Element], Any]:
    return (lambda index: replace(first, address=first.address + offset_of(index, strides))), (first, strides)


def derive(op: Op, ref: Ref, operands: dict[Value, Array]) -> Ref:
    """`operands` has all of the operation's but the ref."""
    element, strided = None, None
    if ref.element is not None and has_form(op):
        element, strided = _FORMS[op.name](op, ref, operands)
    holds = ref.holds.union(*(each.holds for each in operands.values()))
    return Ref(ref.binding, element, strided, (*ref.steps, op), ref.positions | operands, holds)


def both(first: Any, second: Any) -> Any:
    return second if first is True else first if second is True else first & second


def _within(position: Any, last: int) -> Any:
    """Whether `0 <= position <= last`."""
    if last < 0 or type(position) is int:
        return last >= 0 and 0 <= position <= last
    return position.binary("icmp ule", last, BOOL)


def _position(value: Value, operands: dict[Value, Array], index: Index = ()) -> Any:
    if value.constant is not None and not value.type.shape:
        return int(value.constant)
    return operands[value].at(index).convert(WORD)


def _index(op: Op, ref: Ref, operands: dict[Value, Array]) -> tuple[Any, Any]:
    positions, sizes = positions_of(op), op.operands[0].type.shape
    indexed = {axis: each.type.shape for axis, each in enumerate(positions) if isinstance(each, Value)}
    if ref.strided is not None and not any(indexed.values()):
        first, strides = ref.strided
        starts = [_position(each if isinstance(each, Value) else each[0], operands) for each in positions]
        inside, kept = first.inside, []
        for position, start, size, stride in zip(positions, starts, sizes, strides, strict=False):
            reach = 0 if isinstance(position, Value) else (position[1].constant - 1) * position[2]
            inside = both(inside, _within(start, size - 1 - reach))
            kept += [] if isinstance(position, Value) else [stride * position[2]]
        return _strided(Element(first.address + offset_of(starts, strides), inside), [*kept, *strides[len(starts) :]])

    # As in NumPy, arrays of indices put their shape where they stand, or first if a slice separates them.
    at = min(indexed) if indexed and max(indexed) - min(indexed) < len(indexed) else 0
    end = at + len(np.broadcast_shapes(*indexed.values()))

    def element(index: Index) -> Element:
        rest = iter([*index[:at], *index[end:]])
        before = [
            _position(each, operands, index[at:end])
            if isinstance(each, Value)
            else _position(each[0], operands) + next(rest) * each[2]
            for each in positions
        ]
        inside = True
        for axis, size in enumerate(sizes[: len(before)]):
            within = _within(before[axis], size - 1)
            inside = both(inside, within)
            if ref.strided is None:  # the parent may look this position up in an array of its own
                before[axis] = within.select(before[axis], 0) if isinstance(within, Lanes) else before[axis] * within
        assert ref.element is not None
        found = ref.element([*before, *rest])
        # A position out of range says nothing of the parent's mask, so Python decides.
        active = (
            found.active if found.active is True or inside is True else found.active | ~found.active.constant(inside)
        )
        return Element(found.address, both(found.inside, inside), active)

    return element, None


def _mask(op: Op, ref: Ref, operands: dict[Value, Array]) -> tuple[Any, Any]:
    def element(index: Index) -> Element:
        assert ref.element is not None
        found = ref.element(index)
        return replace(found, active=both(found.active, operands[op.operands[1]].at(index)))

    return element, None


def _transpose(op: Op, ref: Ref, operands: dict[Value, Array]) -> tuple[Any, Any]:
    permutation, element = op.attributes["permutation"], ref.element
    if ref.strided is not None:
        first, strides = ref.strided
        return _strided(first, [strides[axis] for axis in permutation])
    assert element is not None
    return (lambda index: element([index[axis] for axis in np.argsort(permutation).tolist()])), None


def _reshape(op: Op, ref: Ref, operands: dict[Value, Array]) -> tuple[Any, Any]:
    """Python takes over, as for an index out of range, if the elements turn out not to lie side by side."""
    if ref.strided is None:
        return None, None
    (first, strides), shape, dtype = ref.strided, op.operands[0].type.shape, op.result.type.dtype
    inside = first.inside
    for size, stride, dense in zip(shape, strides, [*dense_strides(shape, dtype), dtype.itemsize], strict=False):
        inside = both(inside, size == 1 or stride == dense)
    after = op.result.type.shape
    return _strided(Element(first.address, inside), [*dense_strides(after, dtype), dtype.itemsize][: len(after)])


_FORMS: dict[str, Callable[[Op, Ref, dict[Value, Array]], tuple[Any, Any]]] = {
    "index": _index,
    "mask_ref": _mask,
    "transpose_ref": _transpose,
    "reshape_ref": _reshape,
    "bitcast_ref": lambda op, ref, operands: (ref.element, ref.strided),
}
