"""What `shard_map`'s types say of how a value differs between devices."""

from collections.abc import Callable, Sequence
from typing import Any

from jax._src import config
from jax._src.lax import parallel
from jax._src.lib import xla_client

from pallasim.findings import Finding
from pallasim.frontend.devices.patches import Patches
from pallasim.frontend.source_lines import site_of
from pallasim.ir import DeviceMesh


def replicated_axes(outputs: Sequence[Any], mesh: DeviceMesh) -> dict[int, tuple[Any, ...]]:
    """By output, the axes along which it is neither varying nor unreduced. Without `check_vma` types say nothing."""
    if not config._check_vma.value:
        return {}
    names = [name for name, size in zip(mesh.names, mesh.shape, strict=True) if size > 1]
    axes = [tuple(name for name in names if name not in aval.mat.varying | aval.mat.unreduced) for aval in outputs]
    return {position: each for position, each in enumerate(axes) if each}


def explain_refused_collectives(patches: Patches, refuse: Callable[[Finding, Exception], None]) -> None:
    """JAX refuses a collective over an axis along which its argument is reduced or unreduced, while it traces."""

    def check(original: Callable[..., None], arguments: Sequence[Any], axes: Any, *rest: Any, **options: Any) -> None:
        try:
            original(arguments, axes, *rest, **options)
        except ValueError as error:
            axes = axes if isinstance(axes, tuple | list) else (axes,)
            if finding := next(filter(None, (_refused_collective(aval, axes) for aval in arguments)), None):
                refuse(finding, error)
            raise

    patches.wrap(parallel, "check_unreduced_args", check)


def _refused_collective(aval: Any, axes: Sequence[Any]) -> Finding | None:
    state = "unreduced" if aval.mat.unreduced.intersection(axes) else "reduced"
    along = tuple(axis for axis in axes if axis in getattr(aval.mat, state))
    site = site_of(xla_client.Traceback.get_traceback())
    if not along or site is None:
        return None
    name = repr(along if len(along) > 1 else along[0])
    fixes = {
        "reduced": f'cast it first: `jax.lax.pcast(value, {name}, to="varying")`',
        "unreduced": f"complete its sum first: `jax.lax.psum(value, {name})`; no `pcast` leads out of this type",
    }
    return Finding(
        kind="illegal",
        code=f"{state}-collective-argument",
        message=f"this operation over {name} cannot take a value that is {state} along it",
        locations=(site.labelled(f"gets {aval.str_short(True)}"),),
        help=fixes[state],
    )
