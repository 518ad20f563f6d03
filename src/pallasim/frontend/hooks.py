"""Lowers Pallas launches on the CPU to calls of the simulator."""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, Protocol, runtime_checkable

import jax
from jax._src import sharding_impls
from jax._src.pallas.mosaic.error_handling import MosaicError
from jax._src.pallas.mpmd import mpmd_map_p
from jax._src.pallas.pallas_call import pallas_call_p

from pallasim.chips import Chip
from pallasim.findings import Finding, UsageError
from pallasim.frontend import fallback, legality
from pallasim.frontend.backward_lines import keep_backward_lines
from pallasim.frontend.callback import lower_to_callback
from pallasim.frontend.devices.patches import Patches
from pallasim.frontend.dispatch import make_launches_synchronous
from pallasim.frontend.launches import Launch, target_module, translate
from pallasim.frontend.manual_types import explain_refused_collectives, replicated_axes
from pallasim.frontend.pinned import treat_pinned_buffers_as_arrays
from pallasim.frontend.source_lines import launch_site
from pallasim.ir import DeviceMesh, Kernel

_PRIMITIVES = (pallas_call_p, mpmd_map_p)
_REAL_LOWERINGS = {"tpu": "mosaic", "gpu": "mosaic_gpu"}


class Simulator(Protocol):
    chip: Chip

    def refuse(self, kernel: Kernel | None, finding: Finding, error: Exception) -> NoReturn:
        """JAX's lowering refused the kernel, or its tracing refused a collective."""

    def prepare(self, kernel: Kernel, compiler_error: Callable[[str], Exception]) -> Any:
        """Checks and compiles a kernel, or raises what its compiler would."""

    def launch(self, prepared: Any, devices: Mapping[int, Any]) -> None: ...


@runtime_checkable
class Surveyor(Protocol):
    """Looks at launches instead of running them, even inside a simulation that starts later."""

    chip: Chip

    def survey(self, launch: Launch, primitive: Any, ctx: Any, operands: Sequence[Any]) -> Sequence[Any]: ...


class _CompilerError(MosaicError, jax.errors.JaxRuntimeError):
    """Pallas turns what Mosaic's compiler raises into the first; users' handlers expect either."""


def _compiler_error(text: str) -> Exception:
    return (jax.errors.JaxRuntimeError if text.startswith("RESOURCE_EXHAUSTED") else _CompilerError)(text)


_active: list[Any] = []


@contextmanager
def intercept(simulator: Simulator | Surveyor) -> Iterator[None]:
    # Imported here, so that the first launch does not take the blame for them.
    importlib.import_module(f"jax._src.pallas.{_REAL_LOWERINGS[simulator.chip.platform]}.pallas_call_registration")
    target_module(simulator.chip)
    with Patches() as patches:
        if not _active:
            make_launches_synchronous(patches)
            keep_backward_lines(patches)
            treat_pinned_buffers_as_arrays(patches)
            explain_refused_collectives(patches, lambda finding, error: _active[-1].refuse(None, finding, error))
            for primitive in _PRIMITIVES:
                patches.lower_on_cpu(primitive, partial(_lower, primitive))
        _active.append(simulator)
        patches.callback(_active.remove, simulator)
        yield


def _lower(primitive: Any, ctx: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    simulator = _active[-1]
    launch = _describe(primitive, ctx, params, simulator.chip)
    if surveyor := next((each for each in reversed(_active) if isinstance(each, Surveyor)), None):
        return surveyor.survey(launch, primitive, ctx, operands)
    is_triton = simulator.chip.platform == "gpu" and target_module(simulator.chip).is_triton(launch)
    if not is_triton and (error := legality.refusal(launch, primitive, ctx, operands)):
        simulator.refuse(translate(launch), legality.refusal_finding(launch, error), error)
    kernel = translate(launch)
    kernel.replicated = replicated_axes(ctx.avals_out, kernel.mesh)
    kernel.program_key = ctx.module_context.channel_iterator
    prepared = simulator.prepare(kernel, _compiler_error)
    for op in kernel.walk():
        if isinstance(function := op.attributes.get("function"), fallback.Evaluator):
            _ = function.compiled
    if ctx.tokens_in:
        ctx.set_tokens_out(ctx.tokens_in)
    return lower_to_callback(ctx, operands, kernel, partial(_run, prepared, simulator.chip), launch.hlo_metadata)


def _describe(primitive: Any, ctx: Any, params: dict[str, Any], chip: Chip) -> Launch:
    axes, mesh = ctx.module_context.axis_context, DeviceMesh()
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        names = tuple(name for name in axes.mesh.axis_names if name in {*axes.manual_axes, *axes.mesh.manual_axes})
        mesh = DeviceMesh(names, tuple(axes.mesh.shape[name] for name in names))
    site = launch_site(ctx.traceback, params.get("jaxpr") or params["jaxprs"][0])
    return Launch(primitive.name, params, list(ctx.avals_in), list(ctx.avals_out), site, mesh, chip)


def _run(prepared: Any, chip: Chip, devices: Mapping[int, Any]) -> None:
    simulator = next((each for each in reversed(_active) if each.chip == chip), None)
    if simulator is None:
        raise UsageError(f"this function was compiled under pallasim.simulate({chip.name!r}) and can only run there")
    simulator.launch(prepared, devices)
