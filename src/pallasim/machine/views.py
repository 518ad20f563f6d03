"""Views of a buffer, composed in any order and depth.

A `StridedView` is a NumPy view and costs nothing. Whatever NumPy cannot express (a gather, a mask, a reshape of a
slice, a position out of range) is a `MappedView`, which works out its elements one by one when it is accessed.
Making a view is never a fault; accessing it can be.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from pallasim.dtypes import bit_width, join_bits, raw_bits, split_bits, unsigned
from pallasim.machine.steps import (
    Bitcast,
    Key,
    Mask,
    Pad,
    Reshape,
    Step,
    Transpose,
    format_step,
    indices_before,
    shape_after,
)

_NEVER_PLAIN = (1,)


class Memory:
    """What a view needs of its buffer. Execution and analysis each add what they keep track of."""

    __slots__ = ("array", "key", "name", "on_chip", "tile")

    state: Any = _NEVER_PLAIN

    def __init__(self, name: str, array: np.ndarray, on_chip: bool, tile: tuple[int, ...], key: Any) -> None:
        self.name = name
        self.array = array
        self.on_chip = on_chip  # there a load out of range gives garbage; elsewhere it faults
        self.tile = tile
        self.key = key  # the target's name for it, equal on all cores and devices


B = TypeVar("B", bound=Memory)


class View(Generic[B]):
    """While `state[0]` is zero, generated code may use `array` directly, since there is nothing to check."""

    __slots__ = ("array", "buffer", "parent", "state", "step")

    array: Any
    buffer: B
    state: Any
    parent: Any
    step: Any
    shape: Any
    dtype: Any
    outside: np.ndarray | None = None  # which elements are out of range, if any
    splits_elements = False  # whether it can touch just a part of one of the buffer's

    def index(self, key: Key) -> View:
        """For a key of integers and slices that is known to be in range."""
        return MappedView(self, key)

    def checked(self, key: Key) -> View:
        """For any key."""
        for part, size in zip(key[:-1], self.shape, strict=False):
            if type(part) is slice:
                if not 0 <= part.start <= part.stop <= size:
                    return MappedView(self, key)
            elif type(part) is not int or not 0 <= part < size:
                return MappedView(self, key)
        return self.index(key)

    def derive(self, step: Step) -> View:
        return self.checked(step) if isinstance(step, tuple) else MappedView(self, step)

    def rebased(self, root: View) -> View:
        """The same view of another buffer of the same shape."""
        return root if self.parent is None else self.parent.rebased(root).derive(self.step)

    def within(self, array: np.ndarray) -> View:
        """The same view of a bare array of the buffer's shape."""
        return self.rebased(StridedView(Memory("", array, False, (), None), array))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_count(self) -> int:
        return self.size * bit_width(self.dtype) // 8

    def read(self) -> np.ndarray:
        """The elements, unchecked. The result may share memory with the buffer."""
        raise NotImplementedError

    def write(self, value: Any) -> None:
        raise NotImplementedError

    def add(self, value: Any) -> None:
        self.write(self.read() + value)

    def locate(self, shadow: np.ndarray) -> tuple[np.ndarray, Any]:
        """In an array of the buffer's shape, `array[index]` is each element that this view touches, once."""
        raise NotImplementedError

    def __str__(self) -> str:
        return self.buffer.name if self.parent is None else f"{self.parent}{format_step(self.step, self.parent.shape)}"


class StridedView(View):
    __slots__ = ()

    def __init__(self, buffer: Memory, array: np.ndarray, parent: View | None = None, step: Step | None = None) -> None:
        self.buffer = buffer
        self.state = buffer.state
        self.array = array
        self.parent = parent
        self.step = step

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def byte_count(self) -> int:
        array = self.array
        return array.nbytes if array.itemsize > 1 else array.size * bit_width(array.dtype) // 8

    def index(self, key: Key) -> View:
        return StridedView(self.buffer, self.array[key], self, key)

    def derive(self, step: Step) -> View:
        if isinstance(step, Mask) and type(self) is StridedView and self.array.ndim:
            return Masked(self, step)
        if isinstance(step, tuple | Mask | Pad):
            return super().derive(step)
        if isinstance(step, Bitcast) and bit_width(step.dtype) == bit_width(self.dtype):
            return self._retyped(step)
        if isinstance(step, Bitcast) and (bit_width(step.dtype) < bit_width(self.dtype) or type(self) is PackedView):
            return MappedView(self, step)
        try:
            array = self._apply(step, self.array)
        except ValueError:  # NumPy would have to copy for this reshape
            return MappedView(self, step)
        return PackedView(self, step, array, step.dtype) if isinstance(step, Bitcast) else self._like(step, array)

    def _like(self, step: Step, array: np.ndarray) -> View:
        return StridedView(self.buffer, array, self, step)

    def _retyped(self, step: Bitcast) -> View:
        return self._like(step, self.array.view(step.dtype))

    def _apply(self, step: Any, array: np.ndarray) -> np.ndarray:
        """Takes a step from this view, on an array that is laid out like it."""
        if type(step) is tuple:
            return array[step]
        rank = len(self.shape)
        if isinstance(step, Reshape):
            return array.reshape((*step.shape, *array.shape[rank:]), copy=False)
        if isinstance(step, Transpose):
            return array.transpose(*step.permutation, *range(rank, array.ndim))
        parts = bit_width(step.dtype) // bit_width(self.dtype)
        if parts == 1:
            return array
        split = (*array.shape[: step.axis], -1, parts, *array.shape[step.axis + 1 :])
        return np.moveaxis(array.reshape(split, copy=False), step.axis + 1, -1)

    def over(self, shadow: np.ndarray) -> np.ndarray:
        return shadow if self.parent is None else self.parent._apply(self.step, self.parent.over(shadow))

    def read(self) -> np.ndarray:
        return self.array

    def write(self, value: Any) -> None:
        self.array[...] = value

    def locate(self, shadow: np.ndarray) -> tuple[np.ndarray, Any]:
        return self.over(shadow), ...


class PackedView(StridedView):
    """A bitcast to a wider type: the last axis of `array` holds the parts of each element."""

    __slots__ = ("_dtype",)
    byte_count = View.byte_count  # type: ignore[assignment]

    def __init__(self, parent: View, step: Step, array: np.ndarray, dtype: np.dtype) -> None:
        super().__init__(parent.buffer, array, parent, step)
        self.state = _NEVER_PLAIN
        self._dtype = dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[:-1]

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    def index(self, key: Key) -> View:
        return self._like(key, self.array[key])

    def _like(self, step: Step, array: np.ndarray) -> View:
        return PackedView(self, step, array, self._dtype)

    def _retyped(self, step: Bitcast) -> View:
        return PackedView(self, step, self.array, step.dtype)

    def read(self) -> np.ndarray:
        return join_bits(self.array, self._dtype)

    def write(self, value: Any) -> None:
        parts = self.array.dtype
        self.array[...] = split_bits(np.asarray(value, self._dtype), bit_width(parts)).view(parts)


@dataclass
class _Elements:
    """Where the parts of a mapped view's elements lie. Arrays broadcast to the view's shape plus an axis of parts."""

    base: np.ndarray  # of the nearest strided view, with a leading axis so that even a scalar has an index
    indices: tuple[Any, ...]  # into `base`
    part: Any  # within an element of `base`
    width: int  # of a part, in bits
    touched: np.ndarray | None  # None when every part is
    outside: np.ndarray | None
    may_repeat: bool


class MappedView(View):
    def __init__(self, parent: View, step: Step) -> None:
        self.buffer = parent.buffer
        self.state = _NEVER_PLAIN
        self.array = None
        self.parent = parent
        self.step = step
        self.shape = shape_after(step, parent.shape, parent.dtype)
        self.dtype = step.dtype if isinstance(step, Bitcast) else parent.dtype

    @cached_property
    def _elements(self) -> _Elements:
        chain: list[View] = [self]
        while type(chain[-1]) is not StridedView:
            chain.append(chain[-1].parent)
        *views, base = chain
        width = min(bit_width(view.dtype) for view in chain)
        full = (*self.shape, bit_width(self.dtype) // width)
        *indices, part = np.indices(full, sparse=True)
        active: Any = np.True_
        inside: Any = np.True_
        may_repeat = width < bit_width(base.dtype)
        for view in views:
            step, shape = view.step, view.parent.shape
            match step:
                case Reshape():
                    flat = sum(index * math.prod(view.shape[axis + 1 :]) for axis, index in enumerate(indices))
                    indices = list(np.unravel_index(flat, shape))
                case Transpose():
                    indices = [indices[axis] for axis in np.argsort(step.permutation)]
                case Bitcast():
                    position = indices[step.axis] * (bit_width(view.dtype) // width) + part
                    indices[step.axis], part = divmod(position, bit_width(view.parent.dtype) // width)
                case Mask():
                    active = active & np.broadcast_to(step.active, shape)[tuple(indices)]
                case _:
                    if not isinstance(step, Pad):
                        indices = indices_before(step, indices)
                        may_repeat |= any(isinstance(each, np.ndarray) for each in step)
                    for axis, size in enumerate(shape):
                        if not np.all(within := (indices[axis] >= 0) & (indices[axis] < size)):
                            inside = inside & within
                            indices[axis] = np.where(within, indices[axis], 0)
        touched, stray = np.broadcast_to(active & inside, full), np.broadcast_to(active & ~inside, full)
        whole = (active & inside).all()
        outside = np.asarray(stray.any(-1)) if not inside.all() and stray.any() else None
        return _Elements(base.array[None], (0, *indices), part, width, None if whole else touched, outside, may_repeat)

    @property
    def outside(self) -> np.ndarray | None:  # type: ignore[override]
        return self._elements.outside

    def touched(self, array: Any) -> np.ndarray:
        """Spreads an array over the parts that are touched."""
        elements = self._elements
        spread = np.broadcast_to(array, (*self.shape, bit_width(self.dtype) // elements.width))
        return spread if elements.touched is None else spread[elements.touched]

    def read(self) -> np.ndarray:
        """Elements that are masked off or out of range read as zero."""
        elements = self._elements
        source, width = elements.base, elements.width
        if self.dtype.hasobject:
            return source[elements.indices].reshape(self.shape)
        if not self.size or not source.size:
            return np.zeros(self.shape, self.dtype)
        parts = raw_bits(np.asarray(source[elements.indices]))
        if width < bit_width(source.dtype):
            parts = (parts >> (elements.part * width).astype(parts.dtype)) & ((1 << width) - 1)
        if elements.touched is not None:
            parts = parts * elements.touched
        return join_bits(np.broadcast_to(parts, (*self.shape, bit_width(self.dtype) // width)), self.dtype, width)

    def write(self, value: Any) -> None:
        elements = self._elements
        target, width = elements.base.view(unsigned(elements.base.dtype)), elements.width
        parts = self.touched(split_bits(np.asarray(value, self.dtype), width)).astype(target.dtype)
        indices = tuple(map(self.touched, elements.indices))
        if width == bit_width(elements.base.dtype):
            target[indices] = parts
            return
        which = self.touched(elements.part)
        for part in range(bit_width(elements.base.dtype) // width):
            chosen = which == part
            words = tuple(index[chosen] for index in indices)
            field = target.dtype.type(((1 << width) - 1) << part * width)
            target[words] = target[words] & ~field | parts[chosen] << part * width

    def add(self, value: Any) -> None:
        """An element that a gather names twice gets both terms."""
        base = self._elements.base
        if self.dtype != base.dtype or self._elements.width != bit_width(self.dtype):
            return super().add(value)
        terms = self.touched(np.asarray(value, self.dtype)[..., None])
        np.add.at(base, tuple(map(self.touched, self._elements.indices)), terms)

    @property
    def part_width(self) -> int:
        """In bits. A part is no wider than an element of any view in the chain."""
        return self._elements.width

    @property
    def parts(self) -> np.ndarray:
        """Which part of its element in the buffer each of `offsets` stands for."""
        return self.touched(self._elements.part).ravel()

    def in_place(self, parts: np.ndarray) -> np.ndarray:
        """The inverse of `touched`, with zeros for the rest."""
        spread = np.zeros((*self.shape, bit_width(self.dtype) // self.part_width), parts.dtype)
        if self._elements.touched is None:
            return parts.reshape(spread.shape)
        spread[self._elements.touched] = parts
        return spread

    @property
    def splits_elements(self) -> bool:  # type: ignore[override]
        return self.part_width < bit_width(self.buffer.array.dtype)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The positions in the flattened buffer of the touched parts, in the view's order."""
        base = self._elements.base
        start = base.ctypes.data - self.buffer.array.ctypes.data
        offsets = start + sum(index * step for index, step in zip(self._elements.indices, base.strides, strict=True))
        return self.touched(offsets // base.itemsize).ravel()

    @cached_property
    def _distinct_offsets(self) -> np.ndarray:
        return np.unique(self.offsets) if self._elements.may_repeat else self.offsets

    def locate(self, shadow: np.ndarray) -> tuple[np.ndarray, Any]:
        return shadow.reshape(-1), self._distinct_offsets


class Rows(MappedView):
    """Whole rows of a strided view, all in range. It costs by the row, where any other gather costs by the element."""

    outside = None
    splits_elements = False

    def __init__(self, parent: StridedView, rows: np.ndarray) -> None:
        super().__init__(parent, (rows, ...))
        self._rows = rows

    @cached_property
    def distinct(self) -> np.ndarray:
        return np.unique(self._rows)

    def read(self) -> np.ndarray:
        return self.parent.array[self._rows]

    def write(self, value: Any) -> None:
        self.parent.array[self._rows] = value

    def add(self, value: Any) -> None:
        if self.distinct.size == self._rows.size:
            self.parent.array[self._rows] += value
        else:
            np.add.at(self.parent.array, self._rows, value)

    def locate(self, shadow: np.ndarray) -> tuple[np.ndarray, Any]:
        return self.parent.over(shadow), self.distinct


class Masked(MappedView):
    """Some elements of a strided view, which NumPy can pick without their places."""

    outside = None
    splits_elements = False

    @cached_property
    def active(self) -> np.ndarray:
        return np.broadcast_to(self.step.active, self.shape)

    def read(self) -> np.ndarray:
        return np.where(self.active, self.parent.array, np.zeros((), self.dtype))

    def write(self, value: Any) -> None:
        np.copyto(self.parent.array, np.asarray(value, self.dtype), where=self.active)

    def locate(self, shadow: np.ndarray) -> tuple[np.ndarray, Any]:
        return self.parent.over(shadow), self.active


def rows_of(view: View, rows: np.ndarray) -> View:
    return Rows(view, rows) if type(view) is StridedView else view.checked((rows, ...))


def same_elements(first: View, second: View) -> bool:
    """For two views of one buffer that have the same size."""
    if first.array is not None and second.array is not None:
        return first.array.__array_interface__ == second.array.__array_interface__
    return np.array_equal(MappedView(first, (...,)).offsets, MappedView(second, (...,)).offsets)
