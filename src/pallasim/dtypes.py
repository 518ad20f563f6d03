"""Element types: their widths and their bits. NumPy gives every sub-byte element a byte of its own."""

from functools import cache

import ml_dtypes
import numpy as np

BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
UINT32 = np.dtype(np.uint32)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
OBJECT = np.dtype(object)


@cache
def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


@cache
def is_integer(dtype: np.dtype) -> bool:
    return "int" in dtype.name


@cache
def is_signed(dtype: np.dtype) -> bool:
    return dtype.name.startswith("int")


@cache
def bit_width(dtype: np.dtype) -> int:
    if is_float(dtype):
        return int(ml_dtypes.finfo(dtype).bits)
    return int(ml_dtypes.iinfo(dtype).bits) if is_integer(dtype) else dtype.itemsize * 8


@cache
def unsigned(dtype: np.dtype) -> np.dtype:
    """The unsigned type that takes as many bytes."""
    return np.dtype(f"u{dtype.itemsize}")


def raw_bits(array: np.ndarray) -> np.ndarray:
    bits = array.view(unsigned(array.dtype))
    width = bit_width(array.dtype)
    return bits & ((1 << width) - 1) if width < 8 else bits


def join_bits(parts: np.ndarray, dtype: np.dtype, width: int = 0) -> np.ndarray:
    """Packs the last axis into one `dtype` element, the first part lowest. Parts are `width` bits wide."""
    width = width or bit_width(parts.dtype)
    bits = raw_bits(parts)
    joined = bits[..., 0].astype(unsigned(dtype))
    for part in range(1, parts.shape[-1]):
        joined |= np.left_shift(bits[..., part], part * width, dtype=joined.dtype)
    return joined.view(dtype)


def split_bits(array: np.ndarray, width: int) -> np.ndarray:
    """The inverse of `join_bits`: unsigned parts of `width` bits along a new last axis."""
    bits = raw_bits(array)
    shifts = np.arange(0, bit_width(array.dtype), width, dtype=bits.dtype)
    return ((bits[..., None] >> shifts) & ((1 << width) - 1)).astype(f"u{max(width // 8, 1)}")


def bitcast(array: np.ndarray, dtype: np.dtype, axis: int) -> np.ndarray:
    """The same bits as `dtype`. Neighbours along `axis` share one element of the wider type."""
    old, new = bit_width(array.dtype), bit_width(dtype)
    if old == new:
        return array.view(dtype)
    axis %= array.ndim
    before, after = array.shape[:axis], array.shape[axis + 1 :]
    if old < new:
        return join_bits(np.moveaxis(array.reshape(*before, -1, new // old, *after), axis + 1, -1), dtype)
    return np.moveaxis(split_bits(array, new), -1, axis + 1).reshape(*before, -1, *after).view(dtype)


def differences(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    differs = raw_bits(first) != raw_bits(second)
    if is_float(first.dtype) and differs.any():
        with np.errstate(invalid="ignore"):  # zeros of either sign are the same result, and so are all NaNs
            differs &= (first != second) & ((first == first) | (second == second))
    return differs
