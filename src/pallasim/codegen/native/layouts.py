"""The native forms of operations that only move elements."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from pallasim.codegen.native import arrays
from pallasim.codegen.native.arrays import WIDEST, Array, Index
from pallasim.codegen.native.conversions import mapped
from pallasim.codegen.native.frame import Frame
from pallasim.dtypes import BOOL, bit_width, unsigned
from pallasim.ir import ArrayType, Op
from pallasim.llvm.lanes import Lanes


def _moved(type: ArrayType, x: Array, source: Callable[[Index], Index]) -> Array:
    return Array(type, lambda index, width: x.at(source(index), width), x.holds, x.pending)


def broadcast(frame: Frame, type: ArrayType, x: Array) -> Array:
    return _moved(type, frame.settled(x) if x.pending else x, lambda index: index)


def reshape(frame: Frame, type: ArrayType, x: Array) -> Array:
    old, new = x.type.shape, type.shape
    long = [axis for axis, size in enumerate(new) if size > 1]
    if old[-1:] != new[-1:] or [size for size in old if size > 1] != [new[axis] for axis in long]:
        return frame.seen_as(x, type)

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
    first = parts[0]
    if axis == len(type.shape) - 1 and len(parts) > 2 and first.type.shape[-1] >= WIDEST and len(set(parts)) == 1:
        return _repeated(frame, type, first)
    slot, start = frame.temporary(type), [0] * len(type.shape)
    whole = frame.place(slot)
    for part in parts:
        replace(whole, address=whole.of(start)).fill(part.type.shape, part)
        start[axis] += part.type.shape[axis]
    return frame.get(slot)


def _repeated(frame: Frame, type: ArrayType, x: Array) -> Array:
    """Along the last axis. A run of lanes may cross a seam, so the copy of `x` goes on with its own first lanes."""
    *leading, size = x.type.shape
    head = _moved(replace(x.type, shape=(*leading, WIDEST)), x, lambda index: index)
    longer = concatenate(frame, replace(x.type, shape=(*leading, size + WIDEST)), x, head, axis=len(leading))
    return _moved(type, longer, lambda index: [*index[:-1], frame.assembly.constant(index[-1]).binary("urem", size)])


def can_bitcast(op: Op) -> bool:
    """Memory packs neighbours in a row by itself, unless they are narrower than a byte."""
    dtypes, rank = (op.operands[0].type.dtype, op.result.type.dtype), len(op.result.type.shape)
    old, new = map(bit_width, dtypes)
    return BOOL not in dtypes and (old == new or min(old, new) >= 8 or op.attributes["axis"] % rank < rank - 1)


def bitcast(frame: Frame, type: ArrayType, x: Array, axis: int) -> Array:
    source, target = x.type.dtype, type.dtype
    old, new = bit_width(source), bit_width(target)
    if old == new:
        return mapped(type, lambda lanes: lanes.reinterpret(target), x)
    axis %= len(type.shape)
    if axis == len(type.shape) - 1:
        return frame.seen_as(x, type)
    x = frame.settled(x) if x.pending else x
    narrow, ratio = min(old, new), max(old, new) // min(old, new)

    def bits(index: Index, position: Any, width: int) -> Lanes:
        return x.at([*index[:axis], position, *index[axis + 1 :]], width).reinterpret(unsigned(source))

    def low(lanes: Lanes) -> Lanes:
        return lanes & (1 << narrow) - 1 if narrow < 8 else lanes

    def joined(index: Index, width: int) -> Lanes:
        parts = [low(bits(index, index[axis] * ratio + each, width)).convert(unsigned(target)) for each in range(ratio)]
        return reduce(operator.or_, [part << each * narrow for each, part in enumerate(parts)]).reinterpret(target)

    def split(index: Index, width: int) -> Lanes:
        position = frame.assembly.constant(index[axis])
        shift = ((position & ratio - 1) * narrow).convert(unsigned(source))
        whole = bits(index, position.binary("udiv", ratio), width)
        return low((whole >> shift).convert(unsigned(target))).reinterpret(target)

    return Array(type, joined if old < new else split, x.holds, ratio)
