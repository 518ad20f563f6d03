"""One 64-bit code for each element of an array, which is zero where the element is clean.

The low half has a bit for each bit of the element that is garbage; an element of 64 bits is garbage as a whole or not
at all. Above it stand its flags and the number of a trail, or of a set of them. An array of codes need only broadcast
to its value's shape, so whole rows of garbage cost one column.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, Literal

import ml_dtypes
import numpy as np

from pallasim.dtypes import BOOL, bit_width, is_float
from pallasim.garbage import unions

CODE = np.dtype(np.uint64)
BITS = np.uint64((1 << 32) - 1)
CERTAIN = np.uint64(unions.CERTAIN << 32)  # without it, the element may not depend on garbage after all
UNBOUNDED = np.uint64(1 << 33)  # it may be a NaN or an infinity, which a zero does not cancel
COMPUTED = np.uint64(unions.COMPUTED << 32)  # it went through arithmetic
KEY = ~(BITS | UNBOUNDED)  # the fields that name its trails
CLEAN = np.zeros((), CODE)


@dataclass(eq=False, slots=True)
class Marks:
    """Of a value in which some element is garbage. Generated code tests its truth, which a bare array has not."""

    codes: np.ndarray


MaybeMarks = Marks | Literal[0]
Given = tuple[MaybeMarks]  # what an operation gets for its one operand of data


def marks_of(codes: Any) -> MaybeMarks:
    codes = without_repeats(np.asarray(codes))
    return Marks(codes) if codes.any() else 0


def codes_of(marks: MaybeMarks) -> np.ndarray:
    return marks.codes if marks else CLEAN


def rearranged(marks: MaybeMarks, shape: tuple[int, ...], move: Callable[[np.ndarray], Any]) -> MaybeMarks:
    """Of what `move` makes of a value of this shape."""
    return marks and marks_of(move(np.broadcast_to(marks.codes, shape)))


@dataclass(slots=True)
class Marked:
    """An array with its marks, inside one operation of a target."""

    value: np.ndarray
    marks: MaybeMarks

    @property
    def codes(self) -> np.ndarray:
        return np.broadcast_to(codes_of(self.marks), self.value.shape)

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Marked":
        return Marked(move(self.value), rearranged(self.marks, self.value.shape, move))

    @staticmethod
    def concatenate(parts: "Sequence[Marked]", axis: int) -> "Marked":
        value = np.concatenate([each.value for each in parts], axis)
        if not any(each.marks for each in parts):
            return Marked(value, 0)
        return Marked(value, marks_of(np.concatenate([each.codes for each in parts], axis)))


def without_repeats(array: np.ndarray) -> np.ndarray:
    """Undoes `np.broadcast_to`."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def by_rows(array: np.ndarray, axes: int = 1) -> np.ndarray:
    """The first element of each row, if the others are the same. A row spans so many of the last axes."""
    first = array[(*(slice(1 if axis >= array.ndim - axes else None) for axis in range(array.ndim)), ...)]
    return first if (array == first).all() else array


def spread_along(codes: np.ndarray, shape: tuple[int, ...], axes: Iterable[int]) -> np.ndarray:
    """The codes of a value of this shape, whole along these axes and as short as before along the others."""
    sizes = [*(1,) * (len(shape) - codes.ndim), *codes.shape]
    for axis in axes:
        sizes[axis] = shape[axis]
    return np.broadcast_to(codes, sizes)


def all_bits(dtype: np.dtype) -> np.uint64:
    return np.uint64(1 if dtype == BOOL else (1 << min(bit_width(dtype), 32)) - 1)


def with_bits(codes: Any, bits: Any) -> np.ndarray:
    return np.where(bits != 0, codes & ~BITS | bits, CLEAN)


def with_flags(codes: Any, flags: Any) -> np.ndarray:
    return np.where(codes != 0, codes | flags, CLEAN)


def whole(codes: Any, dtype: np.dtype) -> np.ndarray:
    """For a result of `dtype` in which each bit depends on all of the operand's."""
    kept = codes & ~(BITS if is_float(dtype) else BITS | UNBOUNDED)
    return np.where(codes != 0, kept | all_bits(dtype), CLEAN)


def retyped(codes: Any, dtype: np.dtype) -> np.ndarray:
    """For the same bits read as `dtype`."""
    return with_flags(codes, UNBOUNDED) if _has_nan(dtype) else np.asarray(codes & ~UNBOUNDED)


def keys_in(codes: np.ndarray) -> list[int]:
    """There is seldom more than one, and sorting costs far more than finding that out."""
    keys = np.asarray(codes)[codes != 0] & KEY
    return ((keys[:1] if (keys == keys[:1]).all() else np.unique(keys)) >> np.uint64(32)).tolist()


def has_key(codes: np.ndarray, key: int) -> np.ndarray:
    return codes & KEY == np.uint64(key << 32)


def with_key(codes: Any, key: int) -> np.ndarray:
    return codes & ~KEY | np.uint64(key << 32) if key else CLEAN


def merged(*codes: Any) -> np.ndarray:
    """For an element that depends on several. It keeps the trails of all."""
    return np.asarray(reduce(_united, [each for each in codes if each is not CLEAN] or [CLEAN]))


def _united(first: Any, second: Any) -> np.ndarray:
    both = np.asarray(first | second)
    differ = ((first ^ second) & KEY != 0) & (first != 0) & (second != 0)
    if differ.any():
        pairs = (first & KEY | (second & KEY) >> np.uint64(32))[differ]
        distinct, which = (pairs[:1], 0) if (pairs == pairs[0]).all() else np.unique(pairs, return_inverse=True)
        keys = [unions.key_of(unions.members(each >> 32) | unions.members(each % 2**32)) for each in distinct.tolist()]
        both[differ] = both[differ] & ~KEY | (np.array(keys, CODE) << np.uint64(32))[which]
    return both


def merged_by(combine: Callable[[np.ndarray], np.ndarray], codes: np.ndarray) -> np.ndarray:
    """`combine` need only be right for codes that all have the same trails, as a bitwise or is."""
    keys = keys_in(codes)
    if len(keys) < 2:
        return combine(codes)
    return reduce(_united, (combine(np.where(has_key(codes, key), codes, CLEAN)) for key in keys))


def merged_along(codes: np.ndarray, axes: Any) -> np.ndarray:
    """The axes stay, with a size of one."""
    return merged_by(lambda each: np.bitwise_or.reduce(each, axes, keepdims=True), codes)


def merged_so_far(codes: np.ndarray, axis: int) -> np.ndarray:
    return merged_by(lambda each: np.bitwise_or.accumulate(each, axis), codes)


def joined(parts: np.ndarray, width: int) -> np.ndarray:
    """Of an element that packs the last axis, whose parts are `width` bits wide. The first part is lowest."""
    rest = merged_along(parts, -1)[..., 0]
    if width * parts.shape[-1] > 32:
        return with_flags(rest, BITS)
    shifts = np.arange(parts.shape[-1], dtype=CODE) * np.uint64(width)
    return with_bits(rest, np.bitwise_or.reduce((parts & BITS) << shifts, -1))


def part_of(codes: np.ndarray, part: Any, width: int) -> np.ndarray:
    """The inverse of `joined`, for the parts with these numbers."""
    shifts = (np.asarray(part) * width % 32).astype(CODE)
    return with_bits(codes, (codes & BITS) >> shifts & np.uint64((1 << min(width, 32)) - 1))


@cache
def _has_nan(dtype: np.dtype) -> bool:
    return is_float(dtype) and bit_width(dtype) >= 8


@cache
def poison(dtype: np.dtype) -> Any:
    """What garbage reads as: a NaN or the least integer, as in JAX's interpreters, so that it shows in assertions."""
    if is_float(dtype) or dtype.kind == "c":
        return np.array(np.nan).astype(dtype)[()]
    return np.True_ if dtype == BOOL else np.array(ml_dtypes.iinfo(dtype).min or ml_dtypes.iinfo(dtype).max, dtype)[()]
