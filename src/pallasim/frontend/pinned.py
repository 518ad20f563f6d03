"""Pinned buffers, which keep XLA from moving an array on the chip, are plain arrays on the CPU."""

from typing import Any

import jax.numpy as jnp
from jax._src import core
from jax._src.interpreters import mlir
from jax._src.state import primitives as state_primitives
from jax._src.state.types import AbstractLinVal

from pallasim.frontend.devices.patches import Patches


def treat_pinned_buffers_as_arrays(patches: Patches) -> None:
    patches.set_item(mlir.ir_type_handlers, AbstractLinVal, _tensor_type)
    patches.lower_on_cpu(state_primitives.pin_p, _unchanged)
    patches.lower_on_cpu(state_primitives.unpin_p, _unchanged)
    patches.lower_on_cpu(state_primitives.create_linear_p, _create)


def _tensor_type(aval: Any) -> Any:
    return mlir.ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype))


def _unchanged(ctx: Any, operand: Any, **_: Any) -> list[Any]:
    return [operand]


def _create(ctx: Any, **_: Any) -> Any:
    [aval] = ctx.avals_out
    plain = ctx.replace(avals_out=[core.ShapedArray(aval.shape, aval.dtype)])
    return mlir.lower_fun(lambda: jnp.empty(aval.shape, aval.dtype), multiple_results=False)(plain)
