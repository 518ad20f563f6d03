"""Arithmetic where NumPy's differs from `jax.lax`'s. Generated code calls these."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from pallasim.dtypes import BFLOAT16, BOOL, FLOAT32, bit_width, is_float, is_integer, is_signed, raw_bits, unsigned


def working_type(dtype: np.dtype) -> np.dtype:
    """The type in which to compute before rounding or wrapping to `dtype`."""
    if is_float(dtype):
        return FLOAT32 if dtype.itemsize < 4 else dtype
    return np.dtype("i1" if is_signed(dtype) else "u1") if bit_width(dtype) < 8 else dtype


def convert(x: Any, dtype: np.dtype) -> Any:
    """Floats saturate on their way to integers, and NaN becomes zero."""
    if x.dtype == BFLOAT16:
        x = np.left_shift(x.view(np.uint16), 16, dtype=np.uint32).view(FLOAT32)
    else:
        x = x.astype(working_type(x.dtype), copy=False)
    if is_float(x.dtype) and is_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)
        wide, x = working_type(dtype), np.nan_to_num(x.astype(np.float64))
        x = np.where(x >= float(limits.max), wide.type(limits.max), np.maximum(x, limits.min).astype(wide))
    elif dtype != BOOL and not is_float(x.dtype):
        x = x.astype(working_type(dtype), copy=False)
    return x.astype(dtype, copy=False)


def divide_scalars(x: int, y: int) -> int:
    """Rounds towards zero. As in XLA, dividing by zero gives all ones."""
    if y == 0:
        return -1
    return x // y if (x < 0) == (y < 0) else -(-x // y)


def remainder_of_scalars(x: int, y: int) -> int:
    return x if y == 0 else x % abs(y) if x >= 0 else -(-x % abs(y))


def remainder(x: Any, y: Any) -> Any:
    return np.where(y == 0, x, np.fmod(x, y))


def divide(x: Any, y: Any) -> Any:
    quotient = (x - np.fmod(x, y)) // y
    return np.where(y == 0, ~np.zeros_like(quotient), quotient)


def shift_right(x: Any, y: Any, width: int, arithmetic: bool) -> Any:
    kind = np.dtype(f"{'i' if arithmetic else 'u'}{x.dtype.itemsize}")
    unused = kind.type(x.dtype.itemsize * 8 - width)
    bits = (x.view(kind) << unused) >> unused if unused else x.view(kind)
    return (bits >> y.view(kind)).view(x.dtype)


def shift_scalar_right(x: int, y: int, width: int) -> int:
    """Repeats the top bit, also of an unsigned type."""
    half = 1 << width - 1
    return ((x + half & 2 * half - 1) - half) >> (y if y >= 0 else width)


def leading_zeros(x: Any, width: int) -> Any:
    bits = x.view(unsigned(x.dtype))
    for shift in (1, 2, 4, 8, 16, 32):
        bits = bits | bits >> shift
    return (width - np.minimum(np.bitwise_count(bits), width)).astype(x.dtype)


def population_count(x: Any, width: int) -> Any:
    return np.bitwise_count(x.view(unsigned(x.dtype)) & (1 << width) - 1).astype(x.dtype)


def power(x: Any, y: Any) -> Any:
    """NumPy takes a square root for a lone exponent of a half, which has no value at minus infinity."""
    if y.size == 1 and y == 0.5:
        x = np.where(x == -np.inf, -x, x) + 0
    return np.power(x, y)


def round_away(x: Any) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def sign(x: Any) -> Any:
    return np.where(x == 0, x, np.sign(x))


def reinterpret(x: Any, dtype: np.dtype) -> Any:
    return raw_bits(x).view(dtype)


def identity(ufunc: np.ufunc, dtype: np.dtype) -> Any:
    """What a reduction starts from."""
    if ufunc.identity is not None:
        return np.array(ufunc.identity).astype(dtype)[()]
    if dtype == BOOL:
        return np.bool_(ufunc is np.minimum)
    low, high = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(low if ufunc is np.maximum else high)


def row_major(x: Any, dtype: np.dtype) -> np.ndarray:
    """The order in which NumPy and BLAS add floats depends on the layout, which must not show in results."""
    return np.asarray(x if x.dtype == dtype else convert(x, dtype), order="C")


@cache
def product_type(left: np.dtype, right: np.dtype, result: np.dtype, depth: int) -> np.dtype:
    """BLAS has no integers, so they are multiplied in the narrowest float that holds every such sum exactly."""
    if is_float(result):
        return working_type(result)
    bits = sum(bit_width(each) - is_signed(each) for each in (left, right))
    return np.dtype(np.float32 if depth << bits <= 1 << 24 else np.float64 if depth << bits <= 1 << 53 else np.int64)


def dot(left: tuple[int, ...], right: tuple[int, ...], dimensions: Any, dtype: np.dtype) -> Callable[[Any, Any], Any]:
    """A `lax.dot_general` for operands of these shapes, through BLAS."""
    (left_summed, right_summed), (left_batch, right_batch) = dimensions
    left_free = [axis for axis in range(len(left)) if axis not in (*left_summed, *left_batch)]
    right_free = [axis for axis in range(len(right)) if axis not in (*right_summed, *right_batch)]
    batch = [left[axis] for axis in left_batch]
    rows, columns = [left[axis] for axis in left_free], [right[axis] for axis in right_free]
    depth = math.prod(left[axis] for axis in left_summed)
    left_order, left_shape = (*left_batch, *left_free, *left_summed), (*batch, math.prod(rows), depth)
    right_order, right_shape = (*right_batch, *right_summed, *right_free), (*batch, depth, math.prod(columns))
    shape, floating = (*batch, *rows, *columns), is_float(dtype)

    def multiply(x: Any, y: Any) -> Any:
        wide = product_type(x.dtype, y.dtype, dtype, depth)
        x, y = row_major(x, wide), row_major(y, wide)
        if np.may_share_memory(x, y):  # NumPy has another routine for a matrix and its own transpose
            y = y.copy()
        x, y = x.transpose(left_order).reshape(left_shape), y.transpose(right_order).reshape(right_shape)
        product = (x @ y).reshape(shape)
        return product if wide == dtype else convert(product if floating else product.astype(np.int64), dtype)

    return multiply
