"""Matrix products that name one of the chip's algorithms, most of which the CPU's lowering refuses."""

import dataclasses
from typing import Any

import numpy as np
from jax import lax
from jax._src.interpreters import mlir

from pallasim.frontend.devices.patches import Patches

_KNOWN_TO_THE_CPU = ("DEFAULT", "F32_F32_F32", "F64_F64_F64")


def operand_type(precision: Any, dtype: Any) -> np.dtype:
    """What an algorithm rounds its operands to. Those of several passes keep float32's precision."""
    accepted = getattr(precision, "supported_lhs_types", None)
    return np.dtype(dtype if not accepted or dtype in accepted else accepted[0])


def install(patches: Patches) -> None:
    rules = mlir._platform_specific_lowerings["cpu"]
    entry = rules[lax.dot_general_p]

    def rule(ctx: Any, *operands: Any, precision: Any, **params: Any) -> Any:
        if not isinstance(precision, lax.DotAlgorithmPreset) or precision.name in _KNOWN_TO_THE_CPU:
            return entry.rule(ctx, *operands, precision=precision, **params)

        def multiply(*sides: Any) -> Any:
            rounded = [side.astype(operand_type(precision, side.dtype)).astype(np.float32) for side in sides]
            plain = params | {"precision": None, "preferred_element_type": np.dtype(np.float32)}
            return lax.dot_general_p.bind(*rounded, **plain).astype(ctx.avals_out[0].dtype)

        return mlir.lower_fun(multiply, multiple_results=False)(ctx, *operands)

    patches.set_item(rules, lax.dot_general_p, dataclasses.replace(entry, rule=rule))
