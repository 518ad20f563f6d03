"""`emit_pipeline`.

JAX can be set to keep it as a primitive until lowering. Its lowering rules then expand it into the copies and loops
that it otherwise traces at once, and differ from version to version. So those rules run here too, on IR values, with
the translator standing in for the rest of the lowering.
"""

from types import SimpleNamespace
from typing import Any

from jax._src.pallas.mosaic import core as tpu_core
from jax._src.pallas.mosaic import lowering, pipeline

from pallasim.frontend.devices.patches import Patches
from pallasim.frontend.primitives.refs import resolve
from pallasim.frontend.source_lines import called_from
from pallasim.frontend.translator import Translator, as_value, translates
from pallasim.ir import Value, constant


def origin_of(eqn: Any) -> dict[str, bool]:
    """A copy's attributes: whether `emit_pipeline` starts it, and whether it writes a step's block back."""

    def within(function: str | None) -> bool:
        return called_from(eqn.source_info.traceback, pipeline, function)

    if not within(None):
        return {}
    # `map_outputs` makes the copies of `no_pipelining`, and after the loop those of blocks that never move.
    writes_back = within("_copy_out") or (within("map_outputs") and not within("_sync_copy_out"))
    return {"pipelined": True, "writes_back": True} if writes_back else {"pipelined": True}


class _Context(SimpleNamespace):
    def replace(self, **changes: Any) -> "_Context":
        return _Context(**vars(self) | changes)


@translates("emit_pipeline", "pipeline_body")
def _expand(tr: Translator, eqn: Any, *operands: Value) -> Any:
    def translate(context: _Context, jaxpr: Any, *arguments: Value) -> list[Value]:
        sizes = [size for axis, size in enumerate(context.grid_sizes) if axis not in context.vmapped_dims]
        outer, tr.grid = tr.grid, [*zip(context.user_grid_indices, map(as_value, sizes), strict=False)]
        results = tr.call(jaxpr, *arguments)
        tr.grid = outer
        return results

    names = {index: name for name, index in tr.axes.items()}
    context = _Context(
        grid_names=tuple(names.get(index) for index, _ in tr.grid),
        grid_sizes=tuple(size if size.constant is None else size.constant for _, size in tr.grid),
        user_grid_indices=tuple(index for index, _ in tr.grid),
        vmapped_dims=(),
        kernel_type=None,
    )
    avals = [atom.aval for atom in eqn.invars]
    ctx = SimpleNamespace(lowering_context=context, avals_in=avals, block_shapes=[()] * len(avals))
    with Patches() as patches:
        patches.set(pipeline, "jaxpr_subcomp", translate)
        patches.set(pipeline, "ir_constant", constant)
        patches.set(pipeline, "_transform_ref", lambda ref, *_, **__: (resolve(tr, ref), ()))
        return lowering.lowering_rules[tpu_core.CoreType.TC][eqn.primitive](ctx, *operands, **eqn.params)
