"""Hands a launch's operands from XLA to the simulator, and its outputs back."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import config, core
from jax._src.interpreters import mlir
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.xla_metadata import set_xla_metadata

from pallasim.dtypes import bit_width, is_float
from pallasim.frontend import avals
from pallasim.frontend.gathering import Gathering, Party, RollCall, Run
from pallasim.frontend.source_lines import equations_being_lowered
from pallasim.ir import ArrayType, Kernel

_TICKET = jax.ShapeDtypeStruct((), np.int32)


def lower_to_callback(ctx: Any, operands: Sequence[Any], kernel: Kernel, run: Run, metadata: str | None = None) -> Any:
    """`metadata` is what the chip's own call would show in the program's HLO."""
    inputs, outputs = [*map(avals.array_type, ctx.avals_in)], [*map(avals.array_type, ctx.avals_out)]
    route = _alone
    if _needs_all_devices(kernel):
        if _may_be_skipped():
            run = RollCall(run, kernel.mesh.size).answer
        else:
            route = _together

    def call(*arrays: Any) -> list[Any]:
        carried = [array.astype(_carrier(array.dtype)) for array in arrays]
        with set_xla_metadata(**{"kernel_metadata": metadata} if metadata else {}):
            results = route(kernel, run, inputs, outputs, carried)
        return [result.astype(type.dtype) for result, type in zip(results, outputs, strict=True)]

    physical = ctx.replace(
        avals_in=_plain(inputs), avals_out=_plain(outputs), tokens_in=mlir.TokenSet(), tokens_out=None
    )
    with (
        config._check_vma(False),
        core.extend_axis_env_nd(zip(kernel.mesh.names, kernel.mesh.shape, strict=True)),
    ):
        return mlir.lower_fun(call)(physical, *operands)


def _needs_all_devices(kernel: Kernel) -> bool:
    return kernel.mesh.size > 1 and (kernel.communicates or bool(kernel.replicated))


def _may_be_skipped() -> bool:
    """Whether the launch is in a branch or a `while` loop."""
    outwards = [eqn.primitive.name for eqn in equations_being_lowered()]
    # A scan, which is as long on every device, is lowered as a `while`.
    return "cond" in outwards or any(name == "while" and outer != "scan" for name, outer in pairwise([*outwards, ""]))


def _alone(kernel: Kernel, run: Run, inputs: list[ArrayType], outputs: list[ArrayType], arrays: list[Any]) -> Any:
    """One host call, which writes the outputs in place."""

    def on_host(number: int, _: Any, results: Sequence[Any], *buffers: Any) -> None:
        carriers = [*map(np.asarray, results)]
        made = [
            carrier if carrier.dtype == type.dtype else np.empty(type.shape, type.dtype)
            for carrier, type in zip(carriers, outputs, strict=True)
        ]
        run({number: (_unwrap(buffers, inputs, copy=False), made)})
        for carrier, array in zip(carriers, made, strict=True):
            if carrier is not array:
                carrier[...] = array

    if kernel.mesh.size == 1:
        return _host_call(partial(on_host, 0), _carriers(outputs), *arrays)
    party = Party()

    def on_each_device(context: Any, results: Sequence[Any], number: Any, *buffers: Any) -> None:
        with party.join():
            on_host(int(np.asarray(number)), context, results, *buffers)

    return _host_call(on_each_device, _carriers(outputs), jnp.int32(lax.axis_index(kernel.mesh.names)), *arrays)


def _together(kernel: Kernel, run: Run, inputs: list[ArrayType], outputs: list[ArrayType], arrays: list[Any]) -> Any:
    gathering = Gathering(run)

    def deposit(_: Any, ticket: Any, *buffers: Any) -> None:
        made = [np.empty(type.shape, type.dtype) for type in outputs]
        np.asarray(ticket)[...] = gathering.deposit(_unwrap(buffers, inputs, copy=True), made)

    def collect(_: Any, results: Sequence[Any], own: Any, tickets: Any) -> None:
        made = gathering.collect(int(np.asarray(own)), np.asarray(tickets))
        for result, array in zip(results, made, strict=True):
            np.asarray(result)[...] = array

    ticket = _host_call(deposit, _TICKET, *arrays)
    return _host_call(collect, _carriers(outputs), ticket, lax.all_gather(ticket, kernel.mesh.names))


def _host_call(function: Any, shapes: Any, *arrays: Any) -> Any:
    return buffer_callback(function, shapes, has_side_effect=True)(*arrays)


def _carrier(dtype: np.dtype) -> np.dtype:
    """XLA packs types narrower than a byte and NumPy does not, so they cross in a wider one."""
    if bit_width(dtype) >= 8:
        return dtype
    return np.dtype(np.float32 if is_float(dtype) else np.int8)


def _carriers(types: Sequence[ArrayType]) -> list[Any]:
    return [jax.ShapeDtypeStruct(type.shape, _carrier(type.dtype)) for type in types]


def _unwrap(buffers: Sequence[Any], types: Sequence[ArrayType], copy: bool) -> list[np.ndarray]:
    return [np.asarray(buffer).astype(type.dtype, copy=copy) for buffer, type in zip(buffers, types, strict=True)]


def _plain(types: Sequence[ArrayType]) -> list[Any]:
    return [core.ShapedArray(type.shape, type.dtype) for type in types]
