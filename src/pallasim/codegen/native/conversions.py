"""Arrays whose elements are a function of those of others, such as in another type."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pallasim.codegen import numerics
from pallasim.codegen.native.arrays import Array
from pallasim.codegen.native.frame import Frame
from pallasim.dtypes import BFLOAT16
from pallasim.ir import ArrayType
from pallasim.llvm.lanes import Lanes


def is_native(dtype: np.dtype) -> bool:
    """Whether native code can compute with this type. It can move any."""
    return (dtype.kind in "biuf" and dtype.isbuiltin == 1) or dtype == BFLOAT16


def mapped(type: ArrayType, function: Callable[..., Lanes], *operands: Array) -> Array:
    return Array(
        type,
        lambda index, width: function(*(each.at(index, width) for each in operands)),
        frozenset().union(*(each.holds for each in operands)),
        1 + sum(each.pending for each in operands),
    )


def converted(frame: Frame, x: Array, dtype: np.dtype) -> Array:
    source, type = x.type.dtype, replace(x.type, dtype=dtype)
    if source == dtype:
        return x
    if is_native(source):
        return mapped(type, lambda lanes: lanes.convert(dtype), x)
    # The float8 types and those narrower than a byte have few enough values to look up.
    with np.errstate(all="ignore"):
        values = numerics.convert(np.arange(256, dtype=np.uint8).view(source), dtype)
    table = frame.address_of(frame.constant(values, ArrayType((256,), dtype)))
    return mapped(type, lambda lanes: table.look_up(lanes, dtype), x)
