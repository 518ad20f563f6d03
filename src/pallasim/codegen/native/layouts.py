"""The native forms of operations that only move elements."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pallasim.codegen.native import arrays
from pallasim.codegen.native.arrays import Array, Index
from pallasim.codegen.native.frame import Frame
from pallasim.ir import ArrayType
from pallasim.llvm.lanes import Lanes


def _moved(type: ArrayType, x: Array, source: Callable[[Index], Index]) -> Array:
    return Array(type, lambda index, width: x.at(source(index), width), x.holds, x.pending)


def broadcast(frame: Frame, type: ArrayType, x: Array) -> Array:
    return _moved(type, frame.settled(x) if x.pending else x, lambda index: index)


def reshape(frame: Frame, type: ArrayType, x: Array) -> Array:
    old, new = x.type.shape, type.shape
    long = [axis for axis, size in enumerate(new) if size > 1]
    if old[-1:] != new[-1:] or [size for size in old if size > 1] != [new[axis] for axis in long]:
        return frame.reshaped(x, new)

    def source(index: Index) -> Index:
        positions = (index[axis] for axis in long)
        return [next(positions) if size > 1 else 0 for size in old]

    return _moved(type, x, source)


def transpose(frame: Frame, type: ArrayType, x: Array, permutation: tuple[int, ...]) -> Array:
    def source(index: Index) -> Index:
        return [index[axis] for axis in np.argsort(permutation).tolist()]

    if not permutation or permutation[-1] == len(permutation) - 1:
        return _moved(type, x, source)
    if list(permutation[:-2]) == list(range(len(permutation) - 2)):
        return transposed(frame, x)
    return frame.copied(_moved(type, frame.stored(x), source), widest=1)


def transposed(frame: Frame, x: Array) -> Array:
    """With the last two axes swapped. That is free for a product, and quick for `Place.fill` and so for a copy."""
    if x.swapped:
        return x.swapped
    x = frame.copied(x) if x.pending or arrays.fits_registers(x.type.shape) else x
    (*leading, rows, columns), dtype, assembly = x.type.shape, x.type.dtype, frame.assembly

    def read(index: Index, width: int) -> Lanes:
        *outer, row, column = index
        room = assembly.on_stack(width * dtype.itemsize)
        with assembly.counting(0, width) as lane:
            (room + lane * dtype.itemsize).store(x.at([*outer, column + lane, row]))
        return room.load(dtype, width)

    return Array(ArrayType((*leading, columns, rows), dtype), read, x.holds, 1, swapped=x)


def sliced(frame: Frame, type: ArrayType, x: Array, key: tuple[slice, ...]) -> Array:
    whole = [slice(None)] * (len(type.shape) - len(key))
    ranges = [range(size)[part] for size, part in zip(x.type.shape, [*key, *whole], strict=True)]

    def source(index: Index) -> Index:
        return [position * each.step + each.start for position, each in zip(index, ranges, strict=True)]

    if not ranges or ranges[-1].step == 1:
        return _moved(type, x, source)
    return frame.copied(_moved(type, frame.stored(x), source), widest=1)


def concatenate(frame: Frame, type: ArrayType, *parts: Array, axis: int) -> Array:
    slot, start = frame.temporary(type), [0] * len(type.shape)
    whole = frame.place(slot)
    for part in parts:
        replace(whole, address=whole.of(start)).fill(part.type.shape, part)
        start[axis] += part.type.shape[axis]
    return frame.get(slot)
