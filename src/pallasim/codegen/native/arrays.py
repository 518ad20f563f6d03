"""Values as native code has them: a way to get any run of lanes. Chains of elementwise work fuse by composing these."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from pallasim.ir import ArrayType, Type
from pallasim.llvm.assembly import Assembly
from pallasim.llvm.lanes import WIDEST, Lanes, transposed_square

# A position along each axis, known or not. Lanes start there and run along the last axis.
Index = Sequence[Any]


@dataclass(eq=False)
class Array:
    type: ArrayType
    read: Callable[[Index, int], Lanes]  # may give a scalar, if all the lanes are equal
    holds: frozenset[Any] = frozenset()  # the memory that must not change while it is in use
    pending: int = 0  # the operations that each read carries out
    address: Lanes | None = None  # if its elements lie there in row-major order
    place: Place | None = None  # if its elements lie in memory, with any strides
    swapped: Array | None = None  # if it is this array with the last two axes swapped, and so is slow to read by rows

    def at(self, index: Index = (), width: int = 1) -> Lanes:
        """Reads with an index into any shape that this one broadcasts to."""
        shape = self.type.shape
        own = [0 if size == 1 else each for size, each in zip(shape, index[len(index) - len(shape) :], strict=True)]
        return self.read(own, width if shape and shape[-1] > 1 else 1)


@dataclass
class Place:
    """Elements in memory. The last axis is dense, and the others have these strides in bytes."""

    address: Lanes
    strides: Sequence[Any]
    dtype: np.dtype

    def of(self, index: Index) -> Lanes:
        return self.address + offset_of(index, [*self.strides, self.dtype.itemsize])

    def array(self, shape: tuple[int, ...], holds: frozenset[Any] = frozenset()) -> Array:
        known = all(type(stride) is int for stride in self.strides)
        dense = known and list(self.strides) == dense_strides(shape, self.dtype)
        return Array(
            ArrayType(shape, self.dtype),
            lambda index, width: self.of(index).load(self.dtype, width),
            holds,
            address=self.address if dense else None,
            place=self,
        )

    def fill(self, shape: tuple[int, ...], array: Array, widest: int = WIDEST) -> None:
        assert array.type.dtype == self.dtype, "wider elements would run past the end"
        if array.swapped and array.type.shape == shape:
            self._fill_swapped(shape, array.swapped)
            return
        for index, width in chunks(self.address.assembly, shape, widest):
            self.of(index).store(array.at(index, width).spread(width))

    def _fill_swapped(self, shape: tuple[int, ...], array: Array) -> None:
        assembly, (*leading, rows, columns) = self.address.assembly, shape
        tile = math.gcd(16, rows, columns)
        for outer, _ in chunks(assembly, tuple(leading), widest=1):
            with assembly.counting(0, columns, tile) as column, assembly.counting(0, rows, tile) as row:
                lines = [array.at([*outer, column + each, row], tile).spread(tile) for each in range(tile)]
                for each, line in enumerate(transposed_square(lines)):
                    self.of([*outer, row + each, column]).store(line)


def offset_of(index: Index, strides: Sequence[Any]) -> Any:
    return sum(each * stride for each, stride in zip(index, strides, strict=False) if type(each) is not int or each)


def dense_strides(shape: tuple[int, ...], dtype: np.dtype) -> list[int]:
    return [math.prod(shape[axis:]) * dtype.itemsize for axis in range(1, len(shape))]


def dense(address: Lanes, type: Type) -> Place:
    return Place(address, dense_strides(type.shape, type.dtype), type.dtype)


def fits_registers(shape: tuple[int, ...]) -> bool:
    return not shape or math.prod(shape) == shape[-1] <= WIDEST


def in_registers(lanes: Lanes, shape: tuple[int, ...] = ()) -> Array:
    def read(index: Index, width: int) -> Lanes:
        if lanes.width in (1, width):
            return lanes
        room = lanes.assembly.staging(lanes.width * lanes.dtype.itemsize)
        room.store(lanes)
        return (room + index[-1] * lanes.dtype.itemsize).load(lanes.dtype, width)

    return Array(ArrayType(shape, lanes.dtype), read)


def chunks(assembly: Assembly, shape: tuple[int, ...], widest: int = WIDEST) -> Iterator[tuple[Index, int]]:
    """Loops over an array. The caller's loop body is emitted once for whole vectors and once for what is left."""
    if not shape:
        yield (), 1
        return
    with ExitStack() as loops:
        row = [loops.enter_context(assembly.counting(0, size)) for size in shape[:-1]]
        whole, rest = shape[-1] // widest * widest, shape[-1] % widest
        if whole:
            with assembly.counting(0, whole, widest) as lane:
                yield [*row, lane], widest
        if rest:
            yield [*row, whole], rest
