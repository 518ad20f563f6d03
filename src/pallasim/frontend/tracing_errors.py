"""Lets a program go on past a kernel that cannot be traced."""

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import ad_util
from jax._src.pallas import core as pallas_core
from jax._src.pallas import mpmd, pallas_call
from jax.experimental import pallas

from pallasim.findings import Finding, Location
from pallasim.frontend.devices.patches import Patches
from pallasim.frontend.own_failures import call_jax, own_failure, whole_tracebacks
from pallasim.frontend.placeholders import filler
from pallasim.frontend.refusals import Refusal
from pallasim.frontend.source_lines import is_users
from pallasim.frontend.translator import Unsupported

# Takes the kernel's name, where it is defined, its arguments and what went wrong. False lets the error through.
Report = Callable[[str, Location, Any, Refusal], bool]


def survive(patches: Patches, report: Report) -> None:
    def guard(launch: Any, body: Any, name: str | None, out_types: Any) -> Any:
        guarded = partial(_guarded, report, launch, body, name, out_types)
        return jax.jit(guarded, inline=True) if hasattr(launch, "lower") else guarded

    def guard_pipeline(make: Any, kernel: Any, out_shape: Any, **options: Any) -> Any:
        return guard(make(kernel, out_shape, **options), kernel, options.get("name"), out_shape)

    def guard_meshes(make: Any, bodies: Any, /, out_types: Any = (), **options: Any) -> Any:
        return guard(make(bodies, out_types, **options), bodies[0][1], options.get("name"), out_types)

    def guard_cores(make: Any, *arguments: Any, **options: Any) -> Any:
        launch = make(*arguments, **options)
        return lambda body: guard(partial(launch, body), body, options.get("name"), None)()

    patches.wrap(pallas_call, "_pallas_call", guard_pipeline)
    patches.wrap(mpmd, "_mpmd_map", guard_meshes)
    if "core_map" in vars(pallas):
        patches.wrap(pallas, "core_map", guard_cores)


def _guarded(report: Report, launch: Any, body: Any, name: str | None, out_types: Any, *arguments: Any) -> Any:
    try:
        with whole_tracebacks():
            return call_jax(launch, *arguments)
    except Exception as error:
        while isinstance(body, partial):
            body = body.func
        name = name or str(getattr(body, "__name__", "kernel"))
        finding, code = _finding(name, error), getattr(body, "__code__", None)
        own = code and is_users(code.co_filename) and Location(code.co_filename, code.co_firstlineno)
        if not report(name, own or finding.locations[0], arguments, Refusal(finding, error)):
            raise
    return jax.tree.map(_stand_in, out_types)


def _stand_in(out_type: Any) -> Any:
    try:
        zeros = ad_util.zeros_like_aval(pallas_core._convert_out_shape_to_aval(out_type))
    except ValueError:  # the very fault that was reported, such as a type that does not say how it varies over a mesh
        zeros = jnp.zeros(out_type.shape, out_type.dtype)
    return jnp.full_like(zeros, filler(zeros.dtype))


def _finding(name: str, error: Exception) -> Finding:
    site = Location("<unknown>", 0)
    for frame in (*traceback.extract_stack(), *traceback.extract_tb(error.__traceback__)):
        if is_users(frame.filename) and frame.lineno:
            site = Location(
                frame.filename, frame.lineno, "", frame.colno or 0, frame.end_lineno or 0, frame.end_colno or 0
            )
    if failure := own_failure(error):
        gap, locations = Unsupported.from_error(failure), (site.labelled("this kernel was not checked"),)
        message = f"pallasim cannot model {gap.what}"
        return Finding("unsupported", "unsupported", message, locations=locations, help=gap.help, severity="warning")
    return Finding(
        kind="illegal",
        code="lowering-refused",
        message=str(error).strip().partition("\n")[0] or type(error).__name__,
        locations=(site.labelled("cannot be traced"),),
        notes=(f"tracing `{name}` raised {type(error).__name__}, so the rest of that kernel was not checked",),
    )
