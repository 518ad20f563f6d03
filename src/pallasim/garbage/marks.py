"""One 64-bit code for each element of an array, which is zero where the element is clean.

The low half has a bit for each bit of the element that is garbage; an element of 64 bits is garbage as a whole or not
at all. Above it stand two flags and the number of a trail. An array of codes need only broadcast to its value's shape,
so whole rows of garbage cost one column.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, Literal

import ml_dtypes
import numpy as np

from pallasim.dtypes import BOOL, bit_width, is_float

CODE = np.dtype(np.uint64)
BITS = np.uint64((1 << 32) - 1)
CERTAIN = np.uint64(1 << 32)  # without it, the element may not depend on garbage after all
UNBOUNDED = np.uint64(1 << 33)  # it may be a NaN or an infinity, which a zero does not cancel
TRAIL_SHIFT = np.uint64(34)
COMPUTED = np.uint64(1 << 63)  # it went through arithmetic. Being the top bit, this wins where trails meet
CLEAN = np.zeros((), CODE)
_UNITED = BITS | CERTAIN | UNBOUNDED  # the fields that add up where trails meet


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


def by_rows(array: np.ndarray) -> np.ndarray:
    """Its first column, if all are the same."""
    return array[..., :1] if array.ndim and (array == array[..., :1]).all() else array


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


def merged(*codes: Any) -> np.ndarray:
    """For an element that depends on several. It keeps the trail of one."""
    return np.asarray(reduce(lambda a, b: np.maximum(a, b) | (a | b) & _UNITED, codes, CLEAN))


def merged_along(codes: np.ndarray, axes: Any) -> np.ndarray:
    """The axes stay, with a size of one."""
    return codes.max(axes, keepdims=True, initial=0) | np.bitwise_or.reduce(codes, axes, keepdims=True) & _UNITED


def merged_so_far(codes: np.ndarray, axis: int) -> np.ndarray:
    return np.maximum.accumulate(codes, axis) | np.bitwise_or.accumulate(codes, axis) & _UNITED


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
