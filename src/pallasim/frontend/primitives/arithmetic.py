"""Elementwise arithmetic and reductions."""

from typing import Any

import jax
import numpy as np
from jax import lax

from pallasim.dtypes import FLOAT32, bit_width, is_float, is_integer, is_signed
from pallasim.frontend import avals
from pallasim.frontend.translator import Translator, translates
from pallasim.garbage import causes
from pallasim.ir import PREDICATE, ArrayType, Value, constant
from pallasim.ir.dialects.common import BINARY, REDUCTIONS, UNARY
from pallasim.ir.simplify import unbroadcast


@translates(*UNARY, *BINARY)
def same_name(tr: Translator, eqn: Any, *operands: Value) -> Any:
    dtypes = {atom.aval.dtype for atom in eqn.invars}
    if any(avals.is_key(atom.aval) for atom in eqn.invars) or any("complex" in dtype.name for dtype in dtypes):
        return tr.evaluate_with_xla(eqn, *operands)
    result = tr.result_type(eqn)
    if len(dtypes) > 1 or eqn.params.get("out_dtype"):  # a power with an integer exponent, or a widening product
        operands = tuple(tr.convert(operand, result.dtype) for operand in operands)
    return tr.value(eqn.primitive.name, operands, result)


@translates("div", "rem")
def _divide(tr: Translator, eqn: Any, x: Value, y: Value) -> Any:
    """Both lowerings emit `arith.divsi` and its kin, which are undefined for a divisor of zero and on overflow."""
    result, known = same_name(tr, eqn, x, y), unbroadcast(y).constant
    if not is_integer(y.type.dtype) or (known is not None and np.all(np.asarray(known) > 0)):
        return result
    if eqn.primitive.name == "div" and is_signed(y.type.dtype):
        least = -1 << bit_width(y.type.dtype) - 1
        fits = tr.arithmetic("or", tr.compare("ne", x, least), tr.compare("ne", y, -1))
        result = tr.undefined_unless(result, fits, causes.DIVISION_OVERFLOW)
    return tr.undefined_unless(result, tr.compare("ne", y, 0), causes.DIVISION_BY_ZERO)


@translates("reciprocal")
def _reciprocal(tr: Translator, eqn: Any, x: Value) -> Any:
    result = same_name(tr, eqn, x)
    if tr.chip.platform != "tpu" or eqn.params.get("full_range", True):
        return result
    size, (least, most) = tr.arithmetic("abs", x), (constant(2.0**power, x.type.dtype) for power in (-126, 126))
    inside = tr.arithmetic("and", tr.compare("ge", size, least), tr.compare("lt", size, most))
    return tr.undefined_unless(result, inside, causes.RECIPROCAL_OUT_OF_RANGE)


@translates("neg")
def _negate(tr: Translator, eqn: Any, x: Value) -> Any:
    """Some lowerings subtract from zero, which never gives -0."""
    subtracts = tr.chip.platform == "tpu" or (jax.__version_info__ < (0, 11) and tr.options["semantics"] != "Lane")
    return tr.arithmetic("sub", 0, x) if subtracts and is_float(x.type.dtype) else same_name(tr, eqn, x)


@translates("sign")
def _sign(tr: Translator, eqn: Any, x: Value) -> Any:
    """A GPU gives 1 for a NaN, and 0 for -0."""
    if tr.chip.platform == "tpu" or not is_float(x.type.dtype):
        return same_name(tr, eqn, x)
    zero, one, minus_one = (constant(each, x.type.dtype) for each in (0, 1, -1))
    return tr.select(tr.compare("eq", x, zero), zero, tr.select(tr.compare("lt", x, zero), minus_one, one))


@translates("exp", "exp2")
def _exponential(tr: Translator, eqn: Any, x: Value) -> Any:
    """`approx_math` uses `ex2.approx.ftz`."""
    return _flushed_if_approximate(tr, same_name(tr, eqn, x), x.type.dtype)


@translates("log", "log2")
def _logarithm(tr: Translator, eqn: Any, x: Value) -> Any:
    """`approx_math` uses `lg2.approx.ftz`."""
    return same_name(tr, eqn, _flushed_if_approximate(tr, x, x.type.dtype))


def _flushed_if_approximate(tr: Translator, x: Any, dtype: np.dtype) -> Any:
    return tr.arithmetic("flush", x) if tr.options.get("approx_math") and dtype == FLOAT32 else x


@translates("add_any")
def _add_any(tr: Translator, eqn: Any, x: Value, y: Value) -> Value:
    return tr.arithmetic("add", x, y)


@translates("fmuladd")
def _multiply_add(tr: Translator, eqn: Any, x: Value, y: Value, z: Value) -> Value:
    return tr.arithmetic("add", tr.arithmetic("mul", x, y), z)


@translates("one_minus_square")
def _one_minus_square(tr: Translator, eqn: Any, x: Value) -> Value:
    return tr.arithmetic("mul", tr.arithmetic("add", 1, x), tr.arithmetic("sub", 1, x))


@translates("round")
def _round(tr: Translator, eqn: Any, x: Value) -> Value:
    to_even = eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return tr.arithmetic("round_even" if to_even else "round_away", x)


@translates("clamp")
def _clamp(tr: Translator, eqn: Any, low: Value, x: Value, high: Value) -> Value:
    return tr.arithmetic("min", tr.arithmetic("max", x, low), high)


@translates("integer_pow")
def _integer_power(tr: Translator, eqn: Any, x: Value) -> Value:
    exponent = eqn.params["y"]
    result = x if exponent else tr.broadcast(constant(1, x.type.dtype), x.type.shape)
    for bit in f"{abs(exponent):b}"[1:]:
        result = tr.arithmetic("square", result)
        if bit == "1":
            result = tr.arithmetic("mul", result, x)
    return tr.arithmetic("reciprocal", result) if exponent < 0 else result


@translates("select_n")
def _select(tr: Translator, eqn: Any, which: Value, *cases: Value) -> Any:
    if avals.is_key(eqn.outvars[0].aval) and which.type.shape:
        return tr.evaluate_with_xla(eqn, which, *cases)
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = which
        if which.type.dtype != PREDICATE.dtype:
            chosen = tr.value("ge", [which, constant(number)], ArrayType(which.type.shape, PREDICATE.dtype))
        result = tr.value("select", [chosen, case, result], result.type)
    return result


@translates("bitcast_convert_type")
def _reinterpret(tr: Translator, eqn: Any, x: Value) -> Value:
    result = tr.result_type(eqn)
    if bit_width(result.dtype) == bit_width(x.type.dtype):
        return tr.value("reinterpret", [x], result)
    if len(result.shape) > len(x.type.shape):
        return tr.value("bitcast", [tr.reshape(x, (*x.type.shape, 1))], result, axis=-1)
    return tr.reshape(tr.value("bitcast", [x], ArrayType((*result.shape, 1), result.dtype), axis=-1), result.shape)


@translates(*(f"reduce_{operation}" for operation in REDUCTIONS))
def reduce(tr: Translator, eqn: Any, x: Value) -> Any:
    if 0 in x.type.shape:
        return tr.evaluate_with_xla(eqn, x)
    operation = eqn.primitive.name.rpartition("_")[2]
    return tr.value("reduce", [x], tr.result_type(eqn), operation=operation, axes=tuple(map(int, eqn.params["axes"])))
