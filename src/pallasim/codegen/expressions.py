"""The Python expression for each pure operation."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pallasim import dtypes
from pallasim.codegen import numerics
from pallasim.codegen.elementwise import REDUCTIONS, ROWS
from pallasim.codegen.source import Source, from_numpy, is_python_scalar, wrapped
from pallasim.dtypes import BOOL, bit_width, is_float
from pallasim.ir import Op, Value
from pallasim.products.contractions import Contraction


def expression(source: Source, op: Op) -> str:
    if op.name in ROWS:
        return _elementwise(source, op)
    if op.name == "convert" and is_python_scalar(op.operands[0].type) and is_python_scalar(op.result.type):
        return _convert_python_scalar(source, op)
    return from_numpy(_FORMS[op.name](source, op, *map(source.as_numpy, op.operands)), op.result.type)


def _elementwise(source: Source, op: Op) -> str:
    row, result, dtype = ROWS[op.name], op.result.type, op.operands[-1].type.dtype
    width = bit_width(dtype)
    if op.name == "select" and not op.operands[0].type.shape and len({each.type for each in op.operands[1:]}) == 1:
        return "{1} if {0} else {2}".format(*map(source.name, op.operands))
    if row.python and all(is_python_scalar(operand.type) for operand in op.operands):
        names = [source.name(operand) for operand in op.operands]
        if dtype == BOOL:
            return (row.booleans or row.python).format(*names, width=width)
        text = row.python.format(*names, width=width)
        return wrapped(text, dtype) if row.wraps else text
    template = row.numpy if is_float(dtype) else row.integers or row.numpy
    operands = [_widened(source, each) if row.widens else source.as_numpy(each) for each in op.operands]
    text = template.format(*operands, width=width)
    return from_numpy(_narrowed(source, text, result.dtype) if row.widens else text, result)


def _widened(source: Source, value: Value) -> str:
    wide = numerics.working_type(value.type.dtype)
    if wide == value.type.dtype:
        return source.as_numpy(value)
    text = f"numerics.convert({source.as_numpy(value)}, {source.object(wide)})"
    return text if value.constant is None else source.object(source.evaluate(text))


def _narrowed(source: Source, text: str, dtype: np.dtype) -> str:
    return text if numerics.working_type(dtype) == dtype else f"({text}).astype({source.object(dtype)})"


def _convert_python_scalar(source: Source, op: Op) -> str:
    [value], dtype = op.operands, op.result.type.dtype
    if dtype == BOOL:
        return f"{source.name(value)} != 0"
    return f"+{source.name(value)}" if value.type.dtype == BOOL else wrapped(source.name(value), dtype)


def _reduce(source: Source, op: Op, x: str) -> str:
    reduce = partial(numerics.reduce, REDUCTIONS[op.attributes["operation"]], tuple(op.attributes["axes"]))
    return _narrowed(source, f"{source.object(reduce)}({x})", op.result.type.dtype)


def _dot(source: Source, op: Op, *operands: str) -> str:
    left, right = (operand.type.shape for operand in op.operands[:2])
    multiply = partial(Contraction(left, right, op.attributes["dimensions"]).multiply, op.attributes["product"])
    return f"{source.object(multiply)}({', '.join(operands)})"


def _slice(source: Source, op: Op, x: str) -> str:
    """On an array that runs backwards NumPy has other routines for `tan` and the like, with other last bits."""
    key = op.attributes["key"]
    backwards = any(isinstance(part, slice) and (part.step or 1) < 0 for part in key)
    return f"{x}[{source.object(key)}]{'.copy()' * backwards}"


def _dtype(source: Source, op: Op) -> str:
    return source.object(op.result.type.dtype)


_FORMS: dict[str, Callable[..., str]] = {
    "convert": lambda source, op, x: f"numerics.convert({x}, {_dtype(source, op)})",
    "reinterpret": lambda source, op, x: f"numerics.reinterpret({x}, {_dtype(source, op)})",
    "iota": lambda source, op: f"numerics.convert(np.arange({op.result.type.shape[0]}), {_dtype(source, op)})",
    "broadcast": lambda source, op, x: f"np.broadcast_to({x}, {op.result.type.shape})",
    "reshape": lambda source, op, x: f"{x}.reshape({op.result.type.shape})",
    "transpose": lambda source, op, x: f"{x}.transpose({op.attributes['permutation']})",
    "slice": _slice,
    "concatenate": lambda source, op, *parts: f"np.concatenate([{', '.join(parts)}], {op.attributes['axis']})",
    "bitcast": lambda source, op, x: (
        f"{source.object(dtypes.bitcast)}({x}, {_dtype(source, op)}, {op.attributes['axis']})"
    ),
    "reduce": _reduce,
    "dot": _dot,
    "roll": lambda source, op, x, shift: f"np.roll({x}, {shift}, {op.attributes['axis']})",
}
