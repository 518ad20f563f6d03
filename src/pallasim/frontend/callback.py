"""Hands a launch's operands from XLA to the simulator, in one host call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import core
from jax._src.interpreters import mlir
from jax.experimental.buffer_callback import buffer_callback

from pallasim.dtypes import bit_width, is_float
from pallasim.frontend import avals
from pallasim.ir import ArrayType, Kernel

# Runs a launch on the inputs and outputs of each device, by its number in the kernel's mesh.
Run = Callable[[Mapping[int, tuple[Sequence[np.ndarray], Sequence[np.ndarray]]]], None]


def _carrier(dtype: np.dtype) -> np.dtype:
    """XLA packs types narrower than a byte and NumPy does not, so they cross in a wider one."""
    if bit_width(dtype) >= 8:
        return dtype
    return np.dtype(np.float32 if is_float(dtype) else np.int8)


def lower_to_callback(ctx: Any, operands: Sequence[Any], kernel: Kernel, run: Run) -> Any:
    inputs, outputs = [*map(avals.array_type, ctx.avals_in)], [*map(avals.array_type, ctx.avals_out)]
    numbered = kernel.mesh.size > 1

    def on_host(_: Any, results: Sequence[Any], *buffers: Any) -> None:
        arrays, carriers = [*map(np.asarray, buffers)], [*map(np.asarray, results)]
        number = int(arrays.pop()) if numbered else 0
        given = [array.astype(type.dtype, copy=False) for array, type in zip(arrays, inputs, strict=True)]
        made = [
            carrier if carrier.dtype == type.dtype else np.empty(type.shape, type.dtype)
            for carrier, type in zip(carriers, outputs, strict=True)
        ]
        run({number: (given, made)})
        for carrier, array in zip(carriers, made, strict=True):
            if carrier is not array:
                carrier[...] = array

    def call(*arrays: Any) -> list[Any]:
        shapes = [jax.ShapeDtypeStruct(type.shape, _carrier(type.dtype)) for type in outputs]
        carried = [array.astype(_carrier(array.dtype)) for array in arrays]
        if numbered:
            carried.append(jnp.int32(lax.axis_index(kernel.mesh.names)))
        results = buffer_callback(on_host, shapes, has_side_effect=True)(*carried)
        return [result.astype(type.dtype) for result, type in zip(results, outputs, strict=True)]

    physical = ctx.replace(
        avals_in=_plain(inputs), avals_out=_plain(outputs), tokens_in=mlir.TokenSet(), tokens_out=None
    )
    with (
        jax._src.config._check_vma(False),
        core.extend_axis_env_nd(zip(kernel.mesh.names, kernel.mesh.shape, strict=True)),
    ):
        return mlir.lower_fun(call)(physical, *operands)


def _plain(types: Sequence[ArrayType]) -> list[Any]:
    return [core.ShapedArray(type.shape, type.dtype) for type in types]
