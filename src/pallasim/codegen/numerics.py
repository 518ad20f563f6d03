"""Arithmetic where NumPy's differs from `jax.lax`'s. Generated code calls these."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from pallasim.codegen.exponentials import exp as exp
from pallasim.codegen.exponentials import exp2 as exp2
from pallasim.dtypes import BOOL, FLOAT32, bit_width, is_float, is_integer, is_signed, raw_bits, unsigned
from pallasim.llvm.lanes import WIDEST
from pallasim.products import widened

LEAST_NORMAL = np.finfo(FLOAT32).smallest_normal


def working_type(dtype: np.dtype) -> np.dtype:
    """The type in which to compute before rounding or wrapping to `dtype`."""
    if is_float(dtype):
        return FLOAT32 if dtype.itemsize < 4 else dtype
    return np.dtype("i1" if is_signed(dtype) else "u1") if bit_width(dtype) < 8 else dtype


def convert(x: Any, dtype: np.dtype) -> Any:
    """Floats saturate on their way to integers, and NaN becomes zero."""
    x = widened(x).astype(working_type(x.dtype), copy=False)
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


def partial_results(length: int) -> int:
    """How many a reduction of a row keeps, which take its elements in turn. They are then combined by halves."""
    return min(WIDEST, 1 << (length - 1).bit_length())


def reduce(ufunc: np.ufunc, axes: tuple[int, ...], x: Any) -> Any:
    """In the working type. Floats are combined in the order of native code, whatever their layout."""
    wide = working_type(x.dtype)
    x, start = np.asarray(x if x.dtype == wide else convert(x, wide), order="C"), identity(ufunc, wide)
    kept = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    length = math.prod(x.shape[axis] for axis in axes)
    if not is_float(wide) or length < 2 or math.prod(x.shape[min(axes) :]) != length:
        return ufunc.reduce(x, axes, wide, initial=start)
    rows, count = x.reshape(-1, length), partial_results(length)
    if length % count:
        rows = np.concatenate([rows, np.full((len(rows), -length % count), start)], 1)
    results = ufunc.reduce(rows.reshape(len(rows), rows.shape[1] // count, count), 1, initial=start).T.copy()
    while count := count // 2:
        results = ufunc(results[:count], results[count:])
    return results.reshape(kept)[()]
