"""Lets a program that was written for the chip compile for the CPU."""

import dataclasses
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from jax._src import compiler, xla_bridge
from jax._src.export import _export
from jax._src.interpreters import mlir
from jax._src.lax.control_flow import conditionals
from jax._src.lib import xla_client

from pallasim.chips import Chip
from pallasim.findings import Finding, KernelError
from pallasim.frontend.devices.backend import lowering_platform
from pallasim.frontend.devices.patches import Patches
from pallasim.frontend.own_failures import call_jax

Branches = tuple[tuple[str, ...] | None, ...]  # the platforms that take each branch; None marks the default
_DEBUG_OPTIONS = type(xla_client.CompileOptions().executable_build_options.debug_options)


def install(patches: Patches, chip: Chip) -> None:
    platform = lowering_platform(chip)

    def get_backend(original: Callable[..., Any], context: Any, *args: Any, **kwargs: Any) -> Any:
        """Without a back end, Mosaic's lowering assumes the oldest compiler and refuses newer features."""
        if tuple(context.platforms) == (platform,):
            return xla_bridge.get_backend()
        return original(context, *args, **kwargs)

    patches.wrap(mlir.ModuleContext, "get_backend", get_backend)
    patches.wrap(compiler, "get_compile_options", _without_chip_options)
    _retarget(patches, conditionals.platform_index_p, "platforms", partial(_branches_for_cpu, platform))
    _retarget(patches, conditionals.cond_p, "branches_platforms", partial(_branches_for_cpu, platform))
    _retarget(patches, _export.call_exported_p, "exported", partial(_exported_for_cpu, platform))


def _retarget(patches: Patches, primitive: Any, parameter: str, rewrite: Callable[[Any], Any]) -> None:
    """Rewrites a parameter that names platforms whenever its primitive is lowered for the CPU."""
    entry = mlir._lowerings[primitive]

    def rule(context: Any, *args: Any, **params: Any) -> Any:
        if params.get(parameter) and tuple(context.module_context.platforms) == ("cpu",):
            params[parameter] = rewrite(params[parameter])
        return call_jax(entry.rule, context, *args, **params)

    patches.set_item(mlir._lowerings, primitive, dataclasses.replace(entry, rule=rule))


def _branches_for_cpu(platform: str, branches: Branches) -> Branches:
    """Gives the CPU the branch of `lax.platform_dependent` that is meant for `platform`."""
    if not any(names is None or platform in names for names in branches):
        raise NotImplementedError(f"lax.platform_dependent has no branch for platform {platform}, and no default")
    return tuple(None if names is None else ("cpu",) if platform in names else () for names in branches)


def _exported_for_cpu(platform: str, exported: Any) -> Any:
    """Lets the CPU run what was exported for `platform`, unless that holds a kernel which is compiled already."""
    if platform not in exported.platforms:
        return exported
    if re.search(r"@(tpu_custom_call|mosaic_gpu)", exported.mlir_module()):
        message = f"the exported function `{exported.fun_name}` holds a compiled kernel, which cannot be simulated"
        raise KernelError([Finding("unsupported", "unsupported", message, help="call the function before its export")])
    swapped = {platform: "cpu", "cpu": platform}
    return dataclasses.replace(exported, platforms=tuple(swapped.get(name, name) for name in exported.platforms))


def _without_chip_options(get_compile_options: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if options := kwargs.get("env_options_overrides"):
        kwargs["env_options_overrides"] = {name: value for name, value in options.items() if _applies_to_cpu(name)}
    return get_compile_options(*args, **kwargs)


def _applies_to_cpu(option: str) -> bool:
    """The CPU's compiler refuses options it does not know, and the chips' are many and have no public list."""
    if not option.startswith(("xla_", "megascale_")):
        return True
    shared = option == "xla_allow_excess_precision" or hasattr(_DEBUG_OPTIONS, option)
    return option.startswith("xla_cpu_") or (shared and not option.startswith("xla_gpu_"))
