"""The rules of elementwise operations."""

from dataclasses import replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from pallasim.dtypes import BOOL, bit_width, is_float, is_integer, is_signed, raw_bits
from pallasim.garbage.marks import (
    BITS,
    CERTAIN,
    CLEAN,
    CODE,
    UNBOUNDED,
    all_bits,
    merged,
    retyped,
    whole,
    with_bits,
    with_flags,
)
from pallasim.garbage.step import Rule, Step

_ABSORBS = 2.0**96  # a float32 this large is not changed by adding a product of two 32-bit integers


def arithmetic(step: Step) -> np.ndarray:
    """For any function, which may give a NaN or an infinity."""
    return retyped(whole(step.computed(*step.codes), step.dtype), step.dtype)


def _keeps_finite(step: Step) -> np.ndarray:
    return whole(step.computed(*step.codes), step.dtype)


def _carries_upwards(step: Step, codes: Any = None) -> np.ndarray:
    """In a sum or a product of integers, garbage cannot reach the bits below it."""
    codes = step.computed(*step.codes) if codes is None else codes
    if not is_integer(step.dtype):
        return whole(codes, step.dtype)
    return with_bits(codes, (codes | -codes) & all_bits(step.dtype))


def times_zero(codes: np.ndarray, value: Any) -> np.ndarray:
    """What is left of garbage that is multiplied by zero.

    Garbage starts as a NaN. If it is finite now, the kernel has replaced NaNs, and perhaps infinities too.
    """
    return np.where(codes & UNBOUNDED, np.where(np.isfinite(value), codes & ~CERTAIN, codes), CLEAN)


def _multiply(step: Step) -> np.ndarray:
    sides = []
    for own, other in ((0, 1), (1, 0)):
        codes = step.codes[own]
        meets_clean = (codes != 0) & (step.codes[other] == 0)
        if meets_clean.any() and np.any(zeros := meets_clean & (step.value(other) == 0)):
            codes = np.where(zeros, times_zero(codes, step.value(own)) if is_float(step.dtype) else CLEAN, codes)
        sides.append(codes)
    return _carries_upwards(step, step.computed(*sides))


def _unless_absorbed(name: str, rule: Rule, step: Step) -> np.ndarray:
    """A mask of extreme values leaves nothing of garbage that cannot be a NaN or an infinity."""
    own = step.reachable.index(True)
    codes = step.codes[own]
    if all(step.reachable) or step.dtype == BOOL or not ((codes != 0) & (codes & UNBOUNDED == 0)).any():
        return rule(step)
    mask = step.value(1 - own)
    if is_float(step.dtype):
        size = np.abs(mask) if name in ("add", "sub") else mask if name == "max" else -mask
        absorbs = size.astype(np.float64) >= _ABSORBS
    else:
        absorbs = name in ("min", "max") and mask == getattr(ml_dtypes.iinfo(step.dtype), name)
    if not np.any(absorbs):
        return rule(step)
    left = np.where(absorbs & (codes & UNBOUNDED == 0), CLEAN, codes)
    return rule(replace(step, codes=[left if each else CLEAN for each in step.reachable]))


def _divide(step: Step) -> np.ndarray:
    """Dividing by a clean number of at least one gives no new NaN or infinity."""
    shrinks = step.codes[1] is CLEAN and is_float(step.dtype) and np.all(np.abs(step.value(1)) >= 1)
    return _keeps_finite(step) if shrinks else arithmetic(step)


def _bits_of(step: Step, position: int) -> np.ndarray:
    return raw_bits(np.asarray(step.value(position), step.operands[position].dtype)).astype(CODE)


def _masked(step: Step, dominant: int) -> tuple[np.ndarray, np.ndarray]:
    """The codes of both operands, without the bits that meet a clean bit of this value."""
    kept = []
    for own, other in ((0, 1), (1, 0)):
        codes = step.codes[own]
        if codes is not CLEAN:
            yielding = ~_bits_of(step, other) if dominant else _bits_of(step, other)
            codes = with_bits(codes, codes & BITS & (yielding | step.codes[other]))
        kept.append(codes)
    return kept[0], kept[1]


def _and(step: Step) -> np.ndarray:
    """Unpacking only passes garbage on. There the mask keeps whole groups of four bits."""
    if bit_width(step.dtype) > 32:
        return _keeps_finite(step)
    codes = merged(*_masked(step, 0))
    unpacks = step.dtype == BOOL or np.all((codes & np.uint64(0x11111111)) * np.uint64(15) == codes & BITS)
    return codes if unpacks else step.computed(codes)


def _or(step: Step) -> np.ndarray:
    """Packing only passes garbage on. There it fills a part of a word, and meets zeros alone."""
    if bit_width(step.dtype) > 32:
        return _keeps_finite(step)
    codes = merged(*_masked(step, 1))
    packs = np.all(codes & BITS == (step.codes[0] | step.codes[1]) & BITS)
    fills_all = any(np.any(each & BITS == all_bits(step.dtype)) for each in step.codes)
    return codes if packs and not fills_all else step.computed(codes)


def _bit_by_bit(step: Step) -> np.ndarray:
    return step.computed(*step.codes)


def _shift(step: Step, direction: str) -> np.ndarray:
    codes, width = step.codes[0], bit_width(step.dtype)
    if width > 32:
        return _keeps_finite(step)
    count, bits = np.minimum(_bits_of(step, 1), np.uint64(width)), codes & BITS
    if direction == "arithmetic":
        bits = _sign_extended(bits, width)
    moved = with_bits(codes, (bits << count if direction == "left" else bits >> count) & all_bits(step.dtype))
    if step.codes[1] is CLEAN:
        return moved
    return np.where(step.codes[1] != 0, _keeps_finite(step), moved)


def _sign_extended(bits: np.ndarray, width: int) -> np.ndarray:
    return bits | -(bits >> np.uint64(width - 1)) << np.uint64(width)


def _select(step: Step) -> np.ndarray:
    which, if_true, if_false = step.codes
    chosen = np.where(step.value(0), if_true, if_false) if if_true is not if_false else if_true
    if which is CLEAN:
        return chosen
    matters = (which != 0) & (((if_true | if_false) != 0) | (step.value(1) != step.value(2)))
    either = whole(step.computed(which, if_true, if_false), step.dtype)
    if is_float(step.dtype):
        finite = np.isfinite(step.value(1)) & np.isfinite(step.value(2))
        either = np.where(finite, either, with_flags(either, UNBOUNDED))
    return np.where(matters, either, chosen)


def _convert(step: Step) -> np.ndarray:
    """Another type for the same number only passes garbage on."""
    [codes], source, dtype = step.codes, step.operands[0].dtype, step.dtype
    if dtype == BOOL:
        return _keeps_finite(step)
    if is_integer(dtype) and not is_float(source) and max(bit_width(source), bit_width(dtype)) <= 32:
        bits = _sign_extended(codes & BITS, bit_width(source)) if is_signed(source) else codes & BITS
        return with_bits(codes, bits & all_bits(dtype))
    codes = whole(codes, dtype)
    return retyped(codes, dtype) if is_float(dtype) and _largest(source) > 2 * _largest(dtype) else codes


def _largest(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).max) if is_float(dtype) else 2.0 ** bit_width(dtype)


ABSORBING: dict[str, Rule] = {
    "add": _carries_upwards,
    "sub": _carries_upwards,
    "max": _keeps_finite,
    "min": _keeps_finite,
}
RULES: dict[str, Rule] = {
    **{name: partial(_unless_absorbed, name, rule) for name, rule in ABSORBING.items()},
    "neg": _carries_upwards,
    **dict.fromkeys(["abs", "ceil", "floor", "round_away", "round_even", "sign"], _keeps_finite),
    **dict.fromkeys(["xor", "not"], _bit_by_bit),
    "mul": _multiply,
    "div": _divide,
    "and": _and,
    "or": _or,
    "shift_left": lambda step: _shift(step, "left"),
    "shift_right_logical": lambda step: _shift(step, "logical"),
    "shift_right_arithmetic": lambda step: _shift(step, "arithmetic"),
    "select": _select,
    "convert": _convert,
    "flush": lambda step: whole(step.codes[0], step.dtype),
    "reinterpret": lambda step: retyped(step.codes[0], step.dtype),
}
# The other rules never ask for a value.
NEED_VALUES = frozenset(["mul", "div", "and", "or", "select", *(name for name in RULES if name.startswith("shift"))])
