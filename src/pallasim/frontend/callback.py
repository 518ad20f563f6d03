"""Hands a launch's operands from XLA to the simulator, and its outputs back."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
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
from pallasim.frontend.gathering import ExitBarrier, Gathering, Rendezvous, RunLaunch
from pallasim.frontend.huge_pages import ask_for_huge_pages
from pallasim.frontend.source_lines import equations_being_lowered, lowering_frames
from pallasim.ir import ArrayType, Kernel

_TICKET = jax.ShapeDtypeStruct((), np.int32)


def lower_to_callback(
    ctx: Any, operands: Sequence[Any], kernel: Kernel, run: RunLaunch, metadata: str | None = None
) -> Any:
    """`metadata` is what the chip's own call would show in the program's HLO."""
    inputs, outputs = [*map(avals.array_type, ctx.avals_in)], [*map(avals.array_type, ctx.avals_out)]
    route: Callable[..., Any] = partial(_in_one_call, ExitBarrier().join)
    if _needs_all_devices(kernel):
        if _may_be_skipped():
            run = Rendezvous(run, kernel.mesh.size, may_be_skipped=True).arrive
        elif _is_whole_program(ctx, kernel):
            run = Rendezvous(run, kernel.mesh.size, may_be_skipped=False).arrive
            route = partial(_in_one_call, nullcontext)
        else:
            route = _around_a_collective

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


def _is_whole_program(ctx: Any, kernel: Kernel) -> bool:
    """Whether the program only passes its arguments to the launch and returns its results, on all of its devices.

    Any collective in it then comes before or after the launch on every device. `pvary` changes only a type.
    """
    frames = lowering_frames()
    return (
        bool(frames)
        and ctx.module_context.axis_context.mesh.size == kernel.mesh.size
        and all(
            all(eqn is frame["eqn"] or eqn.primitive.name == "pvary" for eqn in frame["jaxpr"].eqns)
            and all(any(result is own for own in frame["eqn"].outvars) for result in frame["jaxpr"].outvars)
            for frame in frames
        )
    )


def _in_one_call(
    around: Callable[[], AbstractContextManager[None]],
    kernel: Kernel,
    run: RunLaunch,
    inputs: list[ArrayType],
    outputs: list[ArrayType],
    arrays: list[Any],
) -> Any:
    """Works in XLA's own buffers. `around` surrounds the call on each device of several."""

    def on_host(number: int, _: Any, results: Sequence[Any], *buffers: Any) -> None:
        carriers, made = _output_arrays(results, outputs)
        run({number: (_unwrap(buffers, inputs, copy=False), made)})
        _widen(made, carriers)

    def on_each_device(context: Any, results: Sequence[Any], number: Any, *buffers: Any) -> None:
        with around():
            on_host(int(np.asarray(number)), context, results, *buffers)

    if kernel.mesh.size == 1:
        return _host_call(partial(on_host, 0), _carriers(outputs), *arrays)
    return _host_call(on_each_device, _carriers(outputs), jnp.int32(lax.axis_index(kernel.mesh.names)), *arrays)


def _around_a_collective(
    kernel: Kernel, run: RunLaunch, inputs: list[ArrayType], outputs: list[ArrayType], arrays: list[Any]
) -> Any:
    """The inputs are copied, since XLA may reuse their buffers once the first host call has returned."""
    gathering = Gathering(run)

    def deposit(_: Any, ticket: Any, *buffers: Any) -> None:
        np.asarray(ticket)[...] = gathering.deposit(_unwrap(buffers, inputs, copy=True))

    def collect(_: Any, results: Sequence[Any], own: Any, tickets: Any) -> None:
        carriers, made = _output_arrays(results, outputs)
        gathering.collect(int(np.asarray(own)), np.asarray(tickets).tolist(), made)
        _widen(made, carriers)

    ticket = _host_call(deposit, _TICKET, *arrays)
    return _host_call(collect, _carriers(outputs), ticket, lax.all_gather(ticket, kernel.mesh.names))


def _output_arrays(buffers: Sequence[Any], types: Sequence[ArrayType]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """XLA's buffers, and the arrays that the launch writes. They differ only for types narrower than a byte."""
    carriers = [*map(np.asarray, buffers)]
    for carrier in carriers:
        ask_for_huge_pages(carrier)
    return carriers, [
        carrier if carrier.dtype == type.dtype else np.empty(type.shape, type.dtype)
        for carrier, type in zip(carriers, types, strict=True)
    ]


def _widen(arrays: Sequence[np.ndarray], carriers: Sequence[np.ndarray]) -> None:
    for array, carrier in zip(arrays, carriers, strict=True):
        if carrier is not array:
            carrier[...] = array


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
