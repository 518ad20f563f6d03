"""Conversions between types, as each chip makes them. The IR's own `convert` is XLA's on a CPU."""

from typing import Any

import ml_dtypes
import numpy as np

from pallasim.dtypes import BFLOAT16, BOOL, FLOAT32, UINT32, bit_width, is_float, is_integer, is_signed
from pallasim.frontend.devices.casts import integer_for_nan
from pallasim.frontend.translator import Translator, translates
from pallasim.ir import ArrayType, Value, constant


@translates("convert_element_type")
def _convert(tr: Translator, eqn: Any, x: Value) -> Value:
    return cast(tr, x, tr.result_type(eqn).dtype)


def cast(tr: Translator, x: Value, dtype: np.dtype) -> Value:
    if x.type.dtype == dtype:
        return x
    if x.constant is not None and not x.type.shape and not is_float(x.type.dtype) and dtype != BOOL:
        return constant(x.constant, dtype)
    return (_on_tpu if tr.chip.platform == "tpu" else _on_gpu)(tr, x, dtype)


def _on_tpu(tr: Translator, x: Value, dtype: np.dtype) -> Value:
    source = x.type.dtype
    if is_float(source) and is_integer(dtype):
        for_nan = constant(integer_for_nan(tr.chip, source, dtype), dtype)
        return tr.select(tr.compare("eq", x, x), tr.convert(x, dtype), for_nan)
    if (source, dtype) == (FLOAT32, BFLOAT16) and not _is_flushed(x):
        x = tr.arithmetic("flush", x)
    return tr.convert(x, dtype)


def _is_flushed(x: Value) -> bool:
    """Whether it comes straight from arithmetic, which gives no subnormal on a TPU."""
    return x.definition is not None and x.definition.name in ("add", "sub", "mul", "div", "dot")


def _on_gpu(tr: Translator, x: Value, dtype: np.dtype) -> Value:
    """Follows `FragmentedArray.astype`."""
    source = x.type.dtype
    if dtype == BOOL:  # it converts to an integer of one bit, and does not compare with zero
        return tr.compare("ge", x, 1) if is_float(source) else tr.compare("ne", tr.arithmetic("and", x, 1), 0)
    if not is_float(source):
        return tr.convert(x, dtype)
    if is_integer(dtype) and bit_width(dtype) < 16 and tr.options["semantics"] == "Lane":
        # Nothing clamps first, and the instruction saturates at the 16 bits of the narrowest register.
        return tr.convert(tr.convert(x, np.dtype(np.int16 if is_signed(dtype) else np.uint16)), dtype)
    if is_float(dtype) and bit_width(dtype) <= 8:
        x = tr.convert(x, FLOAT32)
        return _next_power_of_two(tr, x, dtype) if ml_dtypes.finfo(dtype).nmant == 0 else _saturated(tr, x, dtype)
    return tr.convert(x, dtype)


def _saturated(tr: Translator, x: Value, dtype: np.dtype) -> Value:
    """`cvt.rn.satfinite`. A type that has no NaN gets its largest value instead."""
    largest = constant(ml_dtypes.finfo(dtype).max, FLOAT32)
    if bit_width(dtype) < 8:
        x = tr.select(tr.compare("eq", x, x), x, largest)
    return tr.convert(tr.arithmetic("max", tr.arithmetic("min", x, largest), tr.arithmetic("neg", largest)), dtype)


def _next_power_of_two(tr: Translator, x: Value, dtype: np.dtype) -> Value:
    """`cvt.rp.satfinite.ue8m0x2`, whose result is the exponent of a float32, with 2^-127 for 0 and a NaN for 255."""
    bits = tr.value("reinterpret", [tr.arithmetic("abs", x)], ArrayType(x.type.shape, UINT32))
    exponent = tr.arithmetic("shift_right_logical", tr.arithmetic("add", bits, (1 << 23) - 1), 23)
    exponent = tr.select(tr.compare("gt", bits, 1 << 22), tr.arithmetic("min", exponent, 254), constant(0, UINT32))
    exponent = tr.select(tr.compare("eq", x, x), exponent, constant(255, UINT32))
    return tr.value("reinterpret", [tr.convert(exponent, np.dtype(np.uint8))], ArrayType(x.type.shape, dtype))
