"""Views in native code: where each element of a ref lies, and whether it is in range."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pallasim.codegen.native.arrays import Array, Index, Place, dense_strides, offset_of
from pallasim.dtypes import BOOL, bit_width
from pallasim.ir import Op, RefType, Value
from pallasim.ir.builder import positions_of
from pallasim.llvm.lanes import WORD, Lanes
from pallasim.machine.buffers import DATA


@dataclass
class Element:
    address: Lanes
    inside: Any = True  # lanes, or True where that is known
    active: Any = True


@dataclass
class Ref:
    state: Lanes  # the address of its buffer's
    buffer_size: int
    type: RefType
    element: Callable[[Index], Element] | None  # None if only Python can work it out
    strided: tuple[Element, Sequence[int]] | None = None  # the first element and the strides, if that says all
    parts: tuple[int, int] | None = None  # if each element is several of its buffer's: how many, and their stride
    masked: tuple[Ref, Array] | None = None  # if it is a dense ref under a mask
    steps: tuple[Op, ...] = ()  # from what the region was given
    positions: dict[Value, Array] = field(default_factory=dict)  # the operands of those
    holds: frozenset[Any] = frozenset()

    def word(self, number: int) -> Lanes:
        """The address of a word of the state."""
        return self.state + 8 * number

    @property
    def first(self) -> Element:
        assert self.strided
        return self.strided[0]

    @property
    def strides(self) -> Sequence[int]:
        assert self.strided
        return self.strided[1]

    @property
    def place(self) -> Place:
        return Place(self.first.address, self.strides[:-1], self.type.dtype)

    @property
    def is_whole(self) -> bool:
        return bool(self.strided) and math.prod(self.type.shape) == self.buffer_size

    @property
    def is_dense(self) -> bool:
        """Whether the elements along its last axis lie side by side."""
        return bool(self.strided) and not self.parts and self._runs_along(-1)

    @property
    def is_readable(self) -> bool:
        """Whether it can be read a vector at a time, if need be with its last two axes swapped."""
        swapped = not self.parts and len(self.type.shape) > 1
        return bool(self.strided) and (self._runs_along(-1) or (swapped and self._runs_along(-2)))

    def _runs_along(self, axis: int) -> bool:
        item = self.type.dtype.itemsize // (self.parts[0] if self.parts else 1)
        return not self.type.shape or self.type.shape[axis] == 1 or self.strides[axis] == item

    def only(self, element: Element) -> Ref:
        return replace(self, type=replace(self.type, shape=()), strided=(element, ()))


def whole(state: Lanes, type: RefType) -> Ref:
    """Buffers are row-major."""
    if not all(type.shape):
        return Ref(state, 0, type, None)
    strides = [*dense_strides(type.shape, type.dtype), type.dtype.itemsize][: len(type.shape)]
    return Ref(state, math.prod(type.shape), type, *_strided(Element((state + 8 * DATA).load()), strides))


def _strided(first: Element, strides: Sequence[Any]) -> tuple[Callable[[Index], Element], Any]:
    return (lambda index: replace(first, address=first.address + offset_of(index, strides))), (first, strides)


def derive(op: Op, parents: list[Ref], operands: dict[Value, Array]) -> Ref:
    """`operands` has all of the operation's but the refs."""
    assert isinstance(op.result.type, RefType)
    ref = parents[0]
    derived = replace(ref, type=op.result.type, element=None, strided=None, masked=None)
    if op.name == "mask_ref" and ref.is_dense:
        derived.masked = ref, operands[op.operands[1]]
    if (ref.element or ref.strided) and op.name in _FORMS and all((*ref.type.shape, *op.result.type.shape)):
        if op.name == "bitcast_ref" and bit_width(ref.type.dtype) != bit_width(op.result.type.dtype):
            derived.strided, derived.parts = _packed(op, ref)
        else:
            element, derived.strided = _FORMS[op.name](op, ref, operands)
            derived.element = None if ref.parts else element
    derived.steps = (*(step for each in parents for step in each.steps), op)
    derived.positions = {value: array for each in parents for value, array in each.positions.items()} | operands
    derived.holds = frozenset().union(*(each.holds for each in parents), *(each.holds for each in operands.values()))
    return derived


def merged_axes(
    shape: Sequence[int], all_strides: Sequence[Sequence[int]], item: int
) -> tuple[tuple[int, ...], list[list[int]]]:
    """The same elements of several refs in as few axes as can be, of which the last is dense in all."""
    sizes, merged = [1], [[item] for _ in all_strides]
    for axis in reversed([axis for axis, size in enumerate(shape) if size > 1]):
        if all(strides[axis] == own[0] * sizes[0] for strides, own in zip(all_strides, merged, strict=True)):
            sizes[0] *= shape[axis]
        else:
            sizes.insert(0, shape[axis])
            merged = [[strides[axis], *own] for strides, own in zip(all_strides, merged, strict=True)]
    return tuple(sizes), merged


def reshaped_strides(ref: Ref, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """None if the elements do not lie so that strides can say it. NumPy knows, and needs no memory for it."""
    item = ref.type.dtype.itemsize // (ref.parts[0] if ref.parts else 1)
    probe = np.lib.stride_tricks.as_strided(np.empty(0, f"u{item}"), ref.type.shape, ref.strides)
    try:
        return probe.reshape(shape, copy=False).strides
    except ValueError:
        return None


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
        is_plain = found.active is True or inside is True
        active = found.active if is_plain else found.active | ~found.active.constant(inside)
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
    strides = reshaped_strides(ref, op.result.type.shape) if ref.strided else None
    return (None, None) if strides is None else _strided(ref.first, strides)


def _packed(op: Op, ref: Ref) -> tuple[Any, tuple[int, int] | None]:
    """Neighbours along an axis become the parts of one wider element."""
    narrow, wide, axis = bit_width(ref.type.dtype), bit_width(op.result.type.dtype), op.attributes["axis"]
    if not ref.strided or ref.parts or not 8 <= narrow < wide:
        return None, None
    strides = [*ref.strides]
    strides[axis] *= wide // narrow
    return (ref.first, strides), (wide // narrow, ref.strides[axis])


_FORMS: dict[str, Callable[[Op, Ref, dict[Value, Array]], tuple[Any, Any]]] = {
    "index": _index,
    "mask_ref": _mask,
    "transpose_ref": _transpose,
    "reshape_ref": _reshape,
    **dict.fromkeys(["bitcast_ref", "as_buffer"], lambda op, ref, operands: (ref.element, ref.strided)),
}
