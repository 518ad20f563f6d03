"""What each elementwise operation computes: one row an operation, with its form in each tier."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pallasim.codegen import numerics


@dataclass(frozen=True)
class Row:
    """Templates over the operands and the element's `width` in bits. Types that NumPy lacks arrive widened."""

    numpy: str
    integers: str | None = None  # where arrays of integers need another form
    python: str | None = None  # for scalars that are Python's integers or booleans
    wraps: bool = False  # whether the Python form can leave the type's range
    booleans: str | None = None  # where Python's booleans need another form
    widens: bool = True  # false where the operation is about the bits of the declared type
    native: Callable[..., Any] | None = None  # from `Lanes` to `Lanes`; without it, native code asks Python


def _operator(symbol: str, native: Callable[..., Any], wraps: bool = False, booleans: str | None = None) -> Row:
    form = f"{{0}} {symbol} {{1}}"
    return Row(form, python=form, wraps=wraps, booleans=booleans, native=native)


def _exact(function: str, intrinsic: str) -> Row:
    """A function that IEEE 754 defines to the last bit."""
    return Row(f"np.{function}({{0}})", native=lambda x: x.intrinsic(intrinsic))


def _approximate(ufunc: np.ufunc) -> Row:
    return Row(f"np.{ufunc.__name__}({{0}})", native=lambda x: x.ufunc(ufunc))


ROWS: dict[str, Row] = {
    "add": _operator("+", operator.add, wraps=True, booleans="{0} | {1}"),
    "sub": _operator("-", operator.sub, wraps=True),
    "mul": _operator("*", operator.mul, wraps=True, booleans="{0} & {1}"),
    "div": Row(
        "{0} / {1}",
        "numerics.divide({0}, {1})",
        "numerics.divide_scalars({0}, {1})",
        wraps=True,
        native=lambda x, y: x / y if x.is_float else x.divide(y, "div"),
    ),
    "rem": Row(
        "np.fmod({0}, {1})",
        "numerics.remainder({0}, {1})",
        "{0} % {1} if {0} >= 0 < {1} else numerics.remainder_of_scalars({0}, {1})",
        native=lambda x, y: x.ufunc(np.fmod, y) if x.is_float else x.divide(y, "rem"),
    ),
    "max": Row(
        "np.maximum({0}, {1})", python="{0} if {0} > {1} else {1}", native=lambda x, y: x.extreme(y, np.maximum)
    ),
    "min": Row(
        "np.minimum({0}, {1})", python="{0} if {0} < {1} else {1}", native=lambda x, y: x.extreme(y, np.minimum)
    ),
    "and": _operator("&", operator.and_),
    "or": _operator("|", operator.or_),
    "xor": _operator("^", operator.xor),
    "not": Row("~{0}", python="~{0}", wraps=True, booleans="not {0}", native=operator.invert),
    "neg": Row("-{0}", python="-{0}", wraps=True, native=operator.neg),
    "abs": Row("np.abs({0})", python="abs({0})", wraps=True, native=abs),
    "sign": Row("numerics.sign({0})", "np.sign({0})", "({0} > 0) - ({0} < 0)", native=lambda x: x.sign()),
    "square": Row("{0} * {0}", python="{0} * {0}", wraps=True, native=lambda x: x * x),
    "eq": _operator("==", operator.eq),
    "ne": _operator("!=", operator.ne),
    "lt": _operator("<", operator.lt),
    "le": _operator("<=", operator.le),
    "gt": _operator(">", operator.gt),
    "ge": _operator(">=", operator.ge),
    "shift_left": Row(
        "{0} << {1}",
        python="{0} << {1} if 0 <= {1} < {width} else 0",
        wraps=True,
        native=lambda x, y: x.shift(y, "shl"),
    ),
    "shift_right_logical": Row(
        "numerics.shift_right({0}, {1}, {width}, False)",
        python="({0} & (1 << {width}) - 1) >> {1} if {1} >= 0 else 0",
        wraps=True,
        native=lambda x, y: x.shift(y, "lshr"),
    ),
    "shift_right_arithmetic": Row(
        "numerics.shift_right({0}, {1}, {width}, True)",
        python="numerics.shift_scalar_right({0}, {1}, {width})",
        wraps=True,
        native=lambda x, y: x.shift(y, "ashr"),
    ),
    "clz": Row("numerics.leading_zeros({0}, {width})", native=lambda x: x.intrinsic("ctlz", flag="false")),
    "population_count": Row("numerics.population_count({0}, {width})", native=lambda x: x.intrinsic("ctpop")),
    "select": Row(
        "np.where({0}, {1}, {2})",
        python="{1} if {0} else {2}",
        widens=False,
        native=lambda which, x, y: which.select(x, y),
    ),
    "nextafter": Row("np.nextafter({0}, {1})", widens=False),
    "atan2": Row("np.arctan2({0}, {1})"),
    "pow": Row("numerics.power({0}, {1})", "np.power({0}, {1})"),
    "is_finite": Row("np.isfinite({0})", native=lambda x: abs(x) < np.inf),
    "flush": Row(
        "np.where(np.abs({0}) < numerics.LEAST_NORMAL, {0} * 0, {0})",
        native=lambda x: (abs(x) < numerics.LEAST_NORMAL).select(x * 0.0, x),
    ),
    "logistic": Row("1 / (1 + numerics.exp(-{0}))", native=lambda x: 1 / (1 + numerics.exp(-x))),
    "exp": Row("numerics.exp({0})", native=numerics.exp),
    "exp2": Row("numerics.exp2({0})", native=numerics.exp2),
    "reciprocal": Row("1 / {0}", native=lambda x: 1 / x),
    "rsqrt": Row("1 / np.sqrt({0})", native=lambda x: 1 / x.intrinsic("sqrt")),
    "round_away": Row("numerics.round_away({0})", native=lambda x: x.intrinsic("round")),
    "round_even": _exact("rint", "rint"),
    **{name: _exact(name, name) for name in ("ceil", "floor", "sqrt")},
    **{each.__name__: _approximate(each) for each in (np.expm1, np.log, np.log1p, np.log2)},
    **{each.__name__: _approximate(each) for each in (np.cos, np.sin, np.tan, np.tanh)},
}

REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
