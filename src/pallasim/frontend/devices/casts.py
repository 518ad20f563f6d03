"""A TPU turns a NaN into a large integer, where a CPU and a GPU give zero. XLA's conversions there do so too."""

import dataclasses
from typing import Any

import ml_dtypes
import numpy as np
from jax import lax
from jax._src.interpreters import mlir

from pallasim.chips import Chip
from pallasim.dtypes import BFLOAT16, bit_width, is_float, is_integer, is_signed
from pallasim.frontend.devices.patches import Patches
from pallasim.frontend.own_failures import call_jax


def integer_for_nan(chip: Chip, source: np.dtype, dtype: np.dtype) -> int:
    """The instruction gives its type's largest value, as was measured on a v4.

    Mosaic's `canonicalize_fptosi` uses that of int32 and keeps the low bits, unless the chip has one for these types.
    """
    direct = bit_width(dtype) in (4, 8) and chip.generation >= (6 if source == BFLOAT16 else 7)
    return -1 if is_signed(dtype) and bit_width(dtype) < 32 and not direct else int(ml_dtypes.iinfo(dtype).max)


def install(patches: Patches, chip: Chip) -> None:
    entry = mlir._lowerings[lax.convert_element_type_p]

    def rule(ctx: Any, x: Any, **params: Any) -> Any:
        converted, [before], [after] = call_jax(entry.rule, ctx, x, **params), ctx.avals_in, ctx.avals_out
        plain = all(isinstance(aval.dtype, np.dtype) for aval in (before, after))
        if not (
            plain and is_float(before.dtype) and is_integer(after.dtype) and ctx.module_context.platforms == ("cpu",)
        ):
            return converted

        def with_nans(x: Any, converted: Any) -> Any:
            return lax.select(
                x == x, converted, lax.full_like(converted, integer_for_nan(chip, before.dtype, after.dtype))
            )

        return mlir.lower_fun(with_nans, multiple_results=False)(ctx.replace(avals_in=[before, after]), x, *converted)

    if chip.platform == "tpu":
        patches.set_item(mlir._lowerings, lax.convert_element_type_p, dataclasses.replace(entry, rule=rule))
