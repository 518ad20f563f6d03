"""The native forms of reductions and scans."""

import math
from dataclasses import replace

from pallasim.codegen import numerics
from pallasim.codegen.elementwise import REDUCTIONS, ROWS
from pallasim.codegen.native import arrays
from pallasim.codegen.native.arrays import Array
from pallasim.codegen.native.conversions import converted
from pallasim.codegen.native.frame import Frame
from pallasim.ir import ArrayType
from pallasim.llvm import numpy_loops


def reduce(frame: Frame, type: ArrayType, x: Array, operation: str, axes: tuple[int, ...]) -> Array:
    """Makes the calls of the ufunc's loop that its `reduce` makes, so that floats add up in the same order."""
    wide, shape, ufunc = numerics.working_type(type.dtype), x.type.shape, REDUCTIONS[operation]
    outer, inner = math.prod(shape[: min(axes)]), math.prod(shape[max(axes) + 1 :])
    length, item = math.prod(shape[axis] for axis in axes), wide.itemsize
    terms = frame.address_of(converted(frame, x, wide))
    slot = frame.temporary(replace(type, dtype=wide))
    results = frame.place(slot).address
    frame.put(slot, frame.constant(numerics.identity(ufunc, wide), ArrayType((), wide)))
    assembly = frame.assembly
    with assembly.counting(0, outer) as row:
        first, result = terms + row * (length * inner * item), results + row * (inner * item)
        if inner == 1:
            numpy_loops.call(assembly, ufunc, wide, [result, first, result], [length], [0, item, 0])
        else:
            with assembly.counting(0, length) as term:
                numpy_loops.call(
                    assembly, ufunc, wide, [result, first + term * (inner * item), result], [inner], [item] * 3
                )
    return converted(frame, frame.get(slot), type.dtype)


def scan(frame: Frame, type: ArrayType, x: Array, operation: str) -> Array:
    combine = ROWS["add" if operation == "sum" else operation].native
    assert combine is not None
    slot = frame.put(frame.temporary(type), x)
    item, place = type.dtype.itemsize, frame.place(slot)
    if type.shape[-1] > 1:
        for index, _ in arrays.chunks(frame.assembly, (*type.shape[:-1], type.shape[-1] - 1), widest=1):
            before, address = place.of(index), place.of(index) + item
            address.store(combine(before.load(type.dtype), address.load(type.dtype)))
    return frame.get(slot)
