"""What a kernel that is not run returns: values that no one would take for a result."""

from typing import Any

import ml_dtypes
import numpy as np
from jax._src import core
from jax._src.interpreters import mlir

from pallasim.dtypes import is_float, is_integer
from pallasim.frontend import avals


def filler(dtype: np.dtype) -> Any:
    if is_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)
        return np.array(limits.min or limits.max).astype(dtype)
    return np.array(np.nan if is_float(dtype) else 0).astype(dtype)


def lower_to_placeholders(ctx: Any) -> list[Any]:
    if ctx.tokens_in:
        ctx.set_tokens_out(ctx.tokens_in)
    types = map(avals.array_type, ctx.avals_out)
    return [mlir.full_like_aval(ctx, filler(each.dtype), core.ShapedArray(each.shape, each.dtype)) for each in types]
