"""The native form of a matrix product, which calls the matrix kernel."""

import math
import operator
from dataclasses import replace
from typing import Any

import numpy as np

from pallasim.codegen.native import arrays, layouts
from pallasim.codegen.native.arrays import Array, Place
from pallasim.codegen.native.conversions import converted, is_native, mapped
from pallasim.codegen.native.frame import Frame
from pallasim.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT32
from pallasim.ir import ArrayType, Op
from pallasim.llvm.assembly import address_of
from pallasim.llvm.lanes import WORD, Lanes
from pallasim.products import Product, Rounding
from pallasim.products.contractions import Contraction
from pallasim.products.matrix_kernel import kernel_for


def can_multiply(product: Product, left_type: np.dtype, right_type: np.dtype) -> bool:
    """Whether `multiply_into` gives the bits of this product, for operands of these element types."""
    return product.result == FLOAT32 and _suits_kernel(product, left_type, right_type)


def _suits_kernel(product: Product, *dtypes: np.dtype) -> bool:
    return product.is_one_pass and not product.sums and all(is_native(each) or each.itemsize == 1 for each in dtypes)


def has_form(op: Op) -> bool:
    left, right, product = op.operands[0].type, op.operands[1].type, op.attributes["product"]
    depth = math.prod(left.shape[axis] for axis in op.attributes["dimensions"][0][0])
    return (
        op.result.type.dtype in (FLOAT32, BFLOAT16, FLOAT16, INT32)
        and _suits_kernel(product, left.dtype, right.dtype)
        and product.working_type(left.dtype, right.dtype, depth) == FLOAT32
        and 0 not in (*left.shape, *right.shape)
    )


def multiply_into(
    frame: Frame,
    target: Place,
    shape: tuple[int, ...],
    left: Array,
    right: Array,
    accumulate: Lanes | bool,
    product: Product,
) -> None:
    """Adds `left @ right` to float32 elements of this shape, or overwrites them. All three may be stacks of matrices.

    An operand that lies in memory is read where it is, so it must not overlap the target.
    """
    assembly, (*stack, rows, columns), depth = frame.assembly, shape, left.type.shape[-1]
    assert (left.type.shape, right.type.shape) == ((*stack, rows, depth), (*stack, depth, columns))
    assert target.dtype == FLOAT32
    kernel = kernel_for(product.in_bfloat16, depth)

    def placed(x: Array, rounding: Rounding | None, accepted: tuple[np.dtype, ...]) -> Place:
        if x.swapped:
            x = frame.copied(x)
        if rounding and kernel.factors == FLOAT32:  # otherwise to convert is to round
            x = _rounded(converted(frame, x, FLOAT32), rounding)
        if x.place and x.type.dtype in accepted:
            return x.place
        x = x if x.type.dtype == kernel.factors else converted(frame, converted(frame, x, FLOAT32), kernel.factors)
        return arrays.dense(frame.address_of(x), x.type)

    swapped = right.swapped if kernel.takes_transposed(depth) else None
    first = placed(left, product.roundings[0], (kernel.factors,))
    second = placed(swapped or right, product.roundings[1], kernel.RIGHT_TYPES)
    adds = accumulate.convert(WORD) if isinstance(accumulate, Lanes) else int(accumulate)
    for index, _ in arrays.chunks(assembly, tuple(stack), widest=1):
        matrices: Any = [(each.of(index), each.strides[-1]) for each in (target, first, second)]
        for function, arguments in kernel.calls((rows, columns, depth), matrices, adds, second.dtype, bool(swapped)):
            assembly.call(address_of(function), *arguments)


def _rounded(x: Array, rounding: Rounding) -> Array:
    def round(lanes: Lanes) -> Lanes:
        return (lanes == lanes).select(rounding.of_bits(lanes.reinterpret(UINT32), int).reinterpret(FLOAT32), lanes)

    return mapped(x.type, round, x)


def dot(
    frame: Frame,
    type: ArrayType,
    left: Array,
    right: Array,
    start: Array | None = None,
    *,
    dimensions: Any,
    product: Product,
) -> Array:
    """Integers come here only if float32 holds every sum of their terms exactly."""
    layout = Contraction(left.type.shape, right.type.shape, dimensions)
    left, right = _as_matrices(frame, left, *layout.left_axes), _as_matrices(frame, right, *layout.right_axes)
    slot = frame.temporary(replace(type, dtype=FLOAT32))
    sums = arrays.dense(frame.place(slot).address, ArrayType(layout.stack_shape, FLOAT32))
    if start and product.adds_in_float32:
        frame.put(slot, converted(frame, start, FLOAT32))
    multiply_into(frame, sums, layout.stack_shape, left, right, bool(start) and product.adds_in_float32, product)
    result = converted(frame, frame.get(slot), type.dtype)
    return mapped(type, operator.add, result, start) if start and not product.adds_in_float32 else result


def _as_matrices(
    frame: Frame, x: Array, stack: tuple[int, ...], rows: tuple[int, ...], columns: tuple[int, ...]
) -> Array:
    """Those axes of `x` become the leading ones, the rows and the columns."""
    old, order = x.type.shape, (*stack, *rows, *columns)
    if len(old) - 1 in rows:
        return layouts.transposed(frame, _as_matrices(frame, x, stack, columns, rows))
    if order != tuple(range(len(old))):
        x = layouts.transpose(frame, replace(x.type, shape=tuple(old[axis] for axis in order)), x, order)
    shape = (*(old[axis] for axis in stack), *(math.prod(old[axis] for axis in axes) for axes in (rows, columns)))
    return x if shape == x.type.shape else layouts.reshape(frame, replace(x.type, shape=shape), x)
