"""The native form of each pure operation that has one."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pallasim.codegen import numerics
from pallasim.codegen.elementwise import REDUCTIONS, ROWS
from pallasim.codegen.native import arrays
from pallasim.codegen.native.arrays import Array, Index
from pallasim.codegen.native.frame import Frame
from pallasim.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT32, bit_width
from pallasim.ir import ArrayType, Op
from pallasim.llvm import numpy_loops
from pallasim.llvm.lanes import FLOAT64, Lanes
from pallasim.products import Product, Rounding


def is_native(dtype: np.dtype) -> bool:
    """Whether native code can compute with this type. It can move any."""
    return (dtype.kind in "biuf" and dtype.isbuiltin == 1) or dtype == BFLOAT16


def has_form(op: Op) -> bool:
    dtypes = [value.type.dtype for value in (*op.operands, *op.results)]
    if op.name in ("select", "broadcast", "reshape", "transpose", "concatenate"):
        return True
    if op.name == "slice":
        return all(isinstance(part, slice) for part in op.attributes["key"])
    if op.name == "reinterpret":
        return bit_width(dtypes[0]) >= 8
    if op.name == "convert" and dtypes[0].itemsize == 1:
        return is_native(dtypes[1])
    if op.name == "dot":
        return _has_product(op)
    if not all(map(is_native, dtypes)):
        return False
    if op.name == "scan":
        return dtypes[0].itemsize >= 4 and bool(op.result.type.shape)
    if op.name == "reduce":
        axes = sorted(op.attributes["axes"])
        return bool(axes) and axes[-1] - axes[0] < len(axes)
    if op.name == "convert":
        return dtypes[0] != FLOAT64 or dtypes[1] not in (FLOAT16, BFLOAT16)
    return op.name in ROWS and ROWS[op.name].native is not None


def _has_product(op: Op) -> bool:
    (summed, _), (batch, _) = op.attributes["dimensions"]
    left, right, result = (value.type for value in (*op.operands[:2], op.result))
    if batch or op.named("start") or len(summed) != 1 or len(left.shape) != 2 or len(right.shape) != 2:
        return False
    product = op.attributes["product"]
    plain = result.dtype in (FLOAT32, BFLOAT16, FLOAT16, INT32) and not product.sums
    one_pass = all(each.parts == 1 for each in product.roundings if each)
    return plain and one_pass and product.working_type(left.dtype, right.dtype, left.shape[summed[0]]) == FLOAT32


def emit(frame: Frame, op: Op, operands: list[Array]) -> Array:
    type = ArrayType(op.result.type.shape, op.result.type.dtype)
    if op.signature.effect != "elementwise":
        attributes = {name: value for name, value in op.attributes.items() if name in _ATTRIBUTES}
        return _FORMS[op.name](frame, type, *operands, **attributes)
    # Work on a smaller operand would be repeated wherever it is broadcast.
    operands = [frame.settled(each) if each.pending and each.type.shape != type.shape else each for each in operands]
    if op.name == "convert":
        return _converted(frame, operands[0], type.dtype)
    if op.name == "reinterpret":
        return _mapped(type, lambda x: x.reinterpret(type.dtype), *operands)
    row = ROWS[op.name]
    form = row.native
    assert form is not None
    if not row.widens:
        return _mapped(type, form, *operands)
    return _mapped(type, lambda *lanes: form(*(each.widened() for each in lanes)).narrowed(type.dtype), *operands)


def _mapped(type: ArrayType, function: Callable[..., Lanes], *operands: Array) -> Array:
    return Array(
        type,
        lambda index, width: function(*(each.at(index, width) for each in operands)),
        frozenset().union(*(each.holds for each in operands)),
        1 + sum(each.pending for each in operands),
    )


def _converted(frame: Frame, x: Array, dtype: np.dtype) -> Array:
    source, type = x.type.dtype, replace(x.type, dtype=dtype)
    if source == dtype:
        return x
    if is_native(source):
        return _mapped(type, lambda lanes: lanes.convert(dtype), x)
    # The float8 types and those narrower than a byte have few enough values to look up.
    with np.errstate(all="ignore"):
        values = numerics.convert(np.arange(256, dtype=np.uint8).view(source), dtype)
    table = frame.address_of(frame.constant(values, ArrayType((256,), dtype)))
    return _mapped(type, lambda lanes: table.look_up(lanes, dtype), x)


def _moved(type: ArrayType, x: Array, source: Callable[[Index], Index]) -> Array:
    return Array(type, lambda index, width: x.at(source(index), width), x.holds, x.pending)


def _broadcast(frame: Frame, type: ArrayType, x: Array) -> Array:
    return _moved(type, frame.settled(x) if x.pending else x, lambda index: index)


def _reshape(frame: Frame, type: ArrayType, x: Array) -> Array:
    old, new = x.type.shape, type.shape
    long = [axis for axis, size in enumerate(new) if size > 1]
    if old[-1:] != new[-1:] or [size for size in old if size > 1] != [new[axis] for axis in long]:
        return frame.reshaped(x, new)

    def source(index: Index) -> Index:
        positions = (index[axis] for axis in long)
        return [next(positions) if size > 1 else 0 for size in old]

    return _moved(type, x, source)


def _transpose(frame: Frame, type: ArrayType, x: Array, permutation: tuple[int, ...]) -> Array:
    def source(index: Index) -> Index:
        return [index[axis] for axis in np.argsort(permutation).tolist()]

    if not permutation or permutation[-1] == len(permutation) - 1:
        return _moved(type, x, source)
    if list(permutation[:-2]) == list(range(len(permutation) - 2)):
        return _swap_last_axes(frame, type, frame.settled(x) if x.pending else x)
    return frame.copied(_moved(type, frame.stored(x), source), widest=1)


def _swap_last_axes(frame: Frame, type: ArrayType, x: Array) -> Array:
    """A square of `2**n` rows is transposed by `n` perfect shuffles."""
    assembly, (*leading, rows, columns), slot = frame.assembly, type.shape, frame.temporary(type)
    tile = math.gcd(16, rows, columns)
    for outer, _ in arrays.chunks(assembly, tuple(leading), widest=1):
        with assembly.counting(0, columns, tile) as column, assembly.counting(0, rows, tile) as row:
            lines = [x.at([*outer, column + each, row], tile).spread(tile) for each in range(tile)]
            for _ in range(tile.bit_length() - 1):
                pairs = zip(lines[: tile // 2], lines[tile // 2 :], strict=True)
                lines = [half for first, second in pairs for half in first.interleave(second)]
            for each, line in enumerate(lines):
                frame.place(slot).of([*outer, row + each, column]).store(line)
    return frame.get(slot)


def _slice(frame: Frame, type: ArrayType, x: Array, key: tuple[slice, ...]) -> Array:
    whole = [slice(None)] * (len(type.shape) - len(key))
    ranges = [range(size)[part] for size, part in zip(x.type.shape, [*key, *whole], strict=True)]

    def source(index: Index) -> Index:
        return [position * each.step + each.start for position, each in zip(index, ranges, strict=True)]

    if not ranges or ranges[-1].step == 1:
        return _moved(type, x, source)
    return frame.copied(_moved(type, frame.stored(x), source), widest=1)


def _concatenate(frame: Frame, type: ArrayType, *parts: Array, axis: int) -> Array:
    slot, start = frame.temporary(type), [0] * len(type.shape)
    whole = frame.place(slot)
    for part in parts:
        replace(whole, address=whole.of(start)).fill(part.type.shape, part)
        start[axis] += part.type.shape[axis]
    return frame.get(slot)


def _reduce(frame: Frame, type: ArrayType, x: Array, operation: str, axes: tuple[int, ...]) -> Array:
    """Makes the calls of the ufunc's loop that its `reduce` makes, so that floats add up in the same order."""
    wide, shape, ufunc = numerics.working_type(type.dtype), x.type.shape, REDUCTIONS[operation]
    outer, inner = math.prod(shape[: min(axes)]), math.prod(shape[max(axes) + 1 :])
    length, item = math.prod(shape[axis] for axis in axes), wide.itemsize
    terms = frame.address_of(_converted(frame, x, wide))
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
    return _converted(frame, frame.get(slot), type.dtype)


def _scan(frame: Frame, type: ArrayType, x: Array, operation: str) -> Array:
    combine = ROWS["add" if operation == "sum" else operation].native
    assert combine is not None
    slot = frame.put(frame.temporary(type), x)
    item, place = type.dtype.itemsize, frame.place(slot)
    if type.shape[-1] > 1:
        for index, _ in arrays.chunks(frame.assembly, (*type.shape[:-1], type.shape[-1] - 1), widest=1):
            before, address = place.of(index), place.of(index) + item
            address.store(combine(before.load(type.dtype), address.load(type.dtype)))
    return frame.get(slot)


def _rounded(x: Array, rounding: Rounding | None) -> Array:
    if rounding is None:
        return x

    def round(lanes: Lanes) -> Lanes:
        return (lanes == lanes).select(rounding.of_bits(lanes.reinterpret(UINT32), int).reinterpret(FLOAT32), lanes)

    return _mapped(x.type, round, x)


def _dot(frame: Frame, type: ArrayType, left: Array, right: Array, dimensions: Any, product: Product) -> Array:
    """Hands BLAS what `Contraction` hands it: two distinct row-major matrices, each perhaps transposed."""
    ([left_summed], [right_summed]), _ = dimensions
    (rows, columns), depth = type.shape, left.type.shape[left_summed]
    left = frame.stored(_rounded(_converted(frame, left, FLOAT32), product.roundings[0]))
    right = _rounded(_converted(frame, right, FLOAT32), product.roundings[1])
    right = frame.copied(right) if left.holds & right.holds else right
    left_strides, right_strides = ([each.type.shape[1] * 4, 4] for each in (left, right))
    strides = [*left_strides[:: 1 if left_summed else -1], *right_strides[:: -1 if right_summed else 1], columns * 4, 4]
    slot = frame.temporary(replace(type, dtype=FLOAT32))
    addresses = [frame.address_of(left), frame.address_of(right), frame.place(slot).address]
    numpy_loops.call(frame.assembly, np.matmul, FLOAT32, addresses, [1, rows, depth, columns], [0, 0, 0, *strides])
    return _converted(frame, frame.get(slot), type.dtype)


# Those that say what an operation computes. Any others are notes for the rules.
_ATTRIBUTES = ("permutation", "key", "axis", "axes", "operation", "dimensions", "product")
_FORMS: dict[str, Callable[..., Array]] = {
    "broadcast": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "concatenate": _concatenate,
    "reduce": _reduce,
    "scan": _scan,
    "dot": _dot,
}
