"""What each elementwise operation computes: one row an operation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """Templates over the operands and the element's `width` in bits. Types that NumPy lacks arrive widened."""

    numpy: str
    integers: str | None = None  # where arrays of integers need another form
    python: str | None = None  # for scalars that are Python's integers or booleans
    wraps: bool = False  # whether the Python form can leave the type's range
    booleans: str | None = None  # where Python's booleans need another form
    widens: bool = True  # false where the operation is about the bits of the declared type


def _operator(symbol: str, wraps: bool = False, booleans: str | None = None) -> Row:
    form = f"{{0}} {symbol} {{1}}"
    return Row(form, python=form, wraps=wraps, booleans=booleans)


ROWS = {
    "add": _operator("+", wraps=True, booleans="{0} | {1}"),
    "sub": _operator("-", wraps=True),
    "mul": _operator("*", wraps=True, booleans="{0} & {1}"),
    "div": Row("{0} / {1}", "numerics.divide({0}, {1})", "numerics.divide_scalars({0}, {1})", wraps=True),
    "rem": Row(
        "np.fmod({0}, {1})",
        "numerics.remainder({0}, {1})",
        "{0} % {1} if {0} >= 0 < {1} else numerics.remainder_of_scalars({0}, {1})",
    ),
    "max": Row("np.maximum({0}, {1})", python="{0} if {0} > {1} else {1}"),
    "min": Row("np.minimum({0}, {1})", python="{0} if {0} < {1} else {1}"),
    "and": _operator("&"),
    "or": _operator("|"),
    "xor": _operator("^"),
    "not": Row("~{0}", python="~{0}", wraps=True, booleans="not {0}"),
    "neg": Row("-{0}", python="-{0}", wraps=True),
    "abs": Row("np.abs({0})", python="abs({0})", wraps=True),
    "sign": Row("numerics.sign({0})", "np.sign({0})", "({0} > 0) - ({0} < 0)"),
    "square": Row("{0} * {0}", python="{0} * {0}", wraps=True),
    "eq": _operator("=="),
    "ne": _operator("!="),
    "lt": _operator("<"),
    "le": _operator("<="),
    "gt": _operator(">"),
    "ge": _operator(">="),
    "shift_left": Row("{0} << {1}", python="{0} << {1} if 0 <= {1} < {width} else 0", wraps=True),
    "shift_right_logical": Row(
        "numerics.shift_right({0}, {1}, {width}, False)",
        python="({0} & (1 << {width}) - 1) >> {1} if {1} >= 0 else 0",
        wraps=True,
    ),
    "shift_right_arithmetic": Row("numerics.shift_right({0}, {1}, {width}, True)"),
    "clz": Row("numerics.leading_zeros({0}, {width})"),
    "population_count": Row("numerics.population_count({0}, {width})"),
    "select": Row("np.where({0}, {1}, {2})", python="{1} if {0} else {2}", widens=False),
    "nextafter": Row("np.nextafter({0}, {1})", widens=False),
    "atan2": Row("np.arctan2({0}, {1})"),
    "pow": Row("np.power({0}, {1})"),
    "is_finite": Row("np.isfinite({0})"),
    "logistic": Row("1 / (1 + np.exp(-{0}))"),
    "reciprocal": Row("1 / {0}"),
    "rsqrt": Row("1 / np.sqrt({0})"),
    "round_away": Row("numerics.round_away({0})"),
    "round_even": Row("np.rint({0})"),
    **{
        name: Row(f"np.{name}({{0}})")
        for name in (
            "ceil",
            "cos",
            "exp",
            "exp2",
            "expm1",
            "floor",
            "log",
            "log1p",
            "log2",
            "sin",
            "sqrt",
            "tan",
            "tanh",
        )
    },
}

REDUCTIONS = {
    "sum": "np.add",
    "prod": "np.multiply",
    "max": "np.maximum",
    "min": "np.minimum",
    "and": "np.bitwise_and",
    "or": "np.bitwise_or",
    "xor": "np.bitwise_xor",
}
