"""`exp` and `exp2` of float32, for NumPy's arrays and for `Lanes` alike, so that both tiers give the same bits.

NumPy's own loops cannot be fused with their neighbours, and on most processors its `exp2` takes one element at a time.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from pallasim.dtypes import FLOAT32, UINT32
from pallasim.llvm import jit
from pallasim.llvm.assembly import Assembly
from pallasim.llvm.lanes import WIDEST, Lanes

# The polynomials of least relative error, from the first power up, for exponents of two between -1/2 and 1/2.
_EXP = (1.0, 0.49999994, 0.166664317, 0.0416680016, 0.0083741555, 0.00138436537)
_EXP2 = (0.693147182, 0.240226477, 0.0555033237, 0.00961843692, 0.0013398875, 0.00015353362)

# Adding this rounds a number to an integer, and leaves that in the low bits together with twice an exponent's bias.
_ROUNDER = 1.5 * 2**23 + 2 * 127
_LOG2_E = 1.4426950408889634
_LN2_HIGH = 355 / 512  # short enough that its product with an exponent is exact
_LN2_LOW = 0.6931471805599453 - _LN2_HIGH

_WORTH_COMPILING = 1 << 14  # elements; NumPy takes a pass over them for each step of a formula


def exp(x: Any) -> Any:
    return _evaluated(_exp, np.exp, x)


def exp2(x: Any) -> Any:
    return _evaluated(_exp2, np.exp2, x)


def _evaluated(formula: Callable[[Any], Any], for_other_types: np.ufunc, x: Any) -> Any:
    if x.dtype != FLOAT32:
        return x.ufunc(for_other_types) if isinstance(x, Lanes) else for_other_types(x)
    if isinstance(x, Lanes) or x.size <= _WORTH_COMPILING:
        return formula(x)
    padded = np.concatenate([x.ravel(), np.zeros(-x.size % WIDEST, FLOAT32)])
    _in_place(formula)(padded.ctypes.data, padded.nbytes)
    return padded[: x.size].reshape(x.shape)


@cache
def _in_place(formula: Callable[[Any], Any]) -> Callable[..., None]:
    assembly = Assembly(2)
    start, size = assembly.parameters
    with assembly.counting(0, size, WIDEST * FLOAT32.itemsize) as offset:
        (start + offset).store(formula((start + offset).load(FLOAT32, WIDEST)))
    return jit.compile_for_good(assembly)


def _exp(x: Any) -> Any:
    x, vanishes = _in_range(x, -105, 89)
    rounded = x * _LOG2_E + _ROUNDER
    whole = rounded - _ROUNDER
    return _scaled(_polynomial(x - whole * _LN2_HIGH - whole * _LN2_LOW, _EXP), rounded, vanishes)


def _exp2(x: Any) -> Any:
    x, vanishes = _in_range(x, -151, 129)
    rounded = x + _ROUNDER
    return _scaled(_polynomial(x - (rounded - _ROUNDER), _EXP2), rounded, vanishes)


def _in_range(x: Any, lowest: int, highest: int) -> tuple[Any, Any]:
    """Masked scores are far below the range. They are set aside, since an underflow is slow on some processors."""
    vanishes = x < lowest
    return _replaced(_replaced(x, x > highest, highest), vanishes, 0), vanishes


def _polynomial(x: Any, coefficients: tuple[float, ...]) -> Any:
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = (total + coefficient) * x
    return total + 1


def _scaled(x: Any, rounded: Any, vanishes: Any) -> Any:
    """By the power of two in two steps, since the whole of it need not be a normal number."""
    exponent = _reinterpreted(rounded, UINT32)
    half = exponent >> 1
    first, second = (_reinterpreted(each << 23, FLOAT32) for each in (half, exponent - half))
    return x * first * _replaced(second, vanishes, 0)


def _replaced(x: Any, where: Any, value: int) -> Any:
    return where.select(x.constant(value), x) if isinstance(x, Lanes) else np.where(where, value, x)


def _reinterpreted(x: Any, dtype: np.dtype) -> Any:
    return x.reinterpret(dtype) if isinstance(x, Lanes) else x.view(dtype)
