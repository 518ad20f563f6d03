"""Emits checks of where windows start, wherever the program itself does not prove them aligned."""

import math

from pallasim.dtypes import INT32, bit_width
from pallasim.ir import Builder, Value, constant
from pallasim.ir.builder import positions_of

_TMA_BITS = 128


def _divisor(value: Value) -> int:
    """A number that surely divides the value. Zero means that the value is zero."""
    op = value.definition
    if value.constant is not None:
        return abs(value.constant)
    if op and op.name == "multiple_of":
        return math.lcm(*op.attributes["divisors"])
    if op and op.name == "mul":
        return _divisor(op.operands[0]) * _divisor(op.operands[1])
    return math.gcd(*map(_divisor, op.operands)) if op and op.name in ("add", "sub") else 1


def require_multiple(builder: Builder, terms: list[Value], divisor: int, of: str) -> None:
    if divisor > 1 and math.gcd(*map(_divisor, terms)) % divisor:
        total = constant(0)
        for term in terms:
            total = builder.arithmetic("add", total, builder.convert(term, INT32))
        builder.emit("check_start", [total], divisor=divisor, of=of)


def _starts(ref: Value) -> list[list[Value]]:
    """For each dimension of a window, the terms that add up to its start in the whole array."""
    op = ref.definition
    if op and op.name == "on_device":
        return _starts(op.operands[0])
    if op is None or op.name != "index":
        return [[] for _ in ref.type.shape]
    outer, positions = _starts(op.operands[0]), positions_of(op)
    sliced = [[*terms, each[0]] for terms, each in zip(outer, positions, strict=False) if isinstance(each, tuple)]
    kept = sliced + outer[len(positions) :]
    gathered: list[list[Value]] = [[]] * (len(ref.type.shape) - len(kept))
    return gathered + kept


def check_window(builder: Builder, window: Value, tiling: tuple[int, ...]) -> None:
    """For the side in GMEM of a copy whose side in SMEM has this tiling."""
    starts = _starts(window)
    if starts and not tiling:
        require_multiple(builder, starts[-1], _TMA_BITS // bit_width(window.type.dtype), "row")
    for terms, tile in zip(reversed(starts), reversed(tiling), strict=False):
        require_multiple(builder, terms, tile, "window")
