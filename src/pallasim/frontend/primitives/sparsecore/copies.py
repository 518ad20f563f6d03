"""Copies that only a SparseCore has: indirect ones, and pushes out of VMEM that name no semaphore."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax._src import state
from jax._src.pallas.mosaic import core as tpu_core
from jax._src.pallas.mosaic import sc_core
from jax._src.state import indexing

from pallasim.frontend.primitives.pipelines import origin_of
from pallasim.frontend.primitives.refs import resolve
from pallasim.frontend.primitives.sparsecore.overrides import on_sparsecore
from pallasim.frontend.tpu_translator import TpuTranslator
from pallasim.frontend.translator import Rule, Unsupported
from pallasim.ir import RefType, Value


@dataclass
class _Indirect:
    table: tuple[Any, list[Any]]  # the ref, and all its transforms but the choice of rows
    indices: Any  # an array or a ref
    ignored: int | None


def _indirect(ref: Any) -> _Indirect | None:
    """Takes `ref.at[indices, ...]` apart. JAX's lowering allows indices only first in the last subscript."""
    if not isinstance(ref, state.TransformedRef) or not ref.transforms:
        return None
    *before, last = ref.transforms
    if not isinstance(last, indexing.NDIndexer) or not last.indices:
        return None
    indices, ignored = last.indices[0], None
    if isinstance(indices, sc_core.Indices):
        indices, ignored = indices.values, indices.ignored_value
    if not isinstance(indices, state.TransformedRef) and not (isinstance(indices, Value) and indices.type.shape):
        return None
    columns = replace(last, indices=(indexing.Slice(0, last.shape[0]), *last.indices[1:]), int_indexer_shape=())
    return _Indirect((ref.ref, [*before, columns]), indices, ignored)


def _pushes(tr: TpuTranslator, source: Value, target: Value) -> bool:
    """Whether a copy is what JAX 0.12 calls a push stream: one out of a vector subcore's own VMEM."""
    assert isinstance(source.type, RefType)
    assert isinstance(target.type, RefType)
    spaces = [each.space if each.owner in (None, tr.core_kind) else each.owner for each in (source.type, target.type)]
    return tr.core_kind == "vector_subcore" and spaces[0] == "vmem" and spaces[1] != "vmem"


def _stream_counter(tr: TpuTranslator, source: Value, target: Value) -> Value:
    """A hidden semaphore that counts a subcore's pushes, since a wait for one's write is a fence for all."""
    if not _pushes(tr, source, target):
        raise Unsupported("a copy without a semaphore that does not come from VMEM", "give this copy a semaphore")
    allocation = tr.fixed_allocation("the count of outgoing streams", tpu_core.SemaphoreType.DMA(()).get_ref_aval())
    return tr.alloc(allocation)


def _resolved(tr: TpuTranslator, *refs: Any) -> Sequence[Any]:
    return [resolve(tr, ref) for ref in refs]


@on_sparsecore("dma_start")
def _start(general: Rule, tr: TpuTranslator, eqn: Any, *leaves: Value) -> None:
    source, target, semaphore, source_semaphore, _ = eqn.params["tree"].unflatten(leaves)
    gather, scatter = _indirect(source), _indirect(target)
    if rows := gather or scatter:
        table, local = resolve(tr, *rows.table), resolve(tr, target if gather else source)
        operands = [*((table, local) if gather else (local, table)), *_resolved(tr, rows.indices, semaphore)]
        tr.emit("gather_start" if gather else "scatter_start", operands, add=eqn.params["add"], ignored=rows.ignored)
    elif semaphore is None:
        source, target, source_semaphore = _resolved(tr, source, target, source_semaphore)
        tr.emit(
            "dma_start", [source, target, _stream_counter(tr, source, target), source_semaphore, None], **origin_of(eqn)
        )
    else:
        general(tr, eqn, *leaves)


@on_sparsecore("dma_wait")
def _wait(general: Rule, tr: TpuTranslator, eqn: Any, *leaves: Value) -> None:
    """To wait for the reading side, JAX swaps the two sides and their semaphores."""
    other, awaited, semaphore, other_semaphore, _ = eqn.params["tree"].unflatten(leaves)
    if _indirect(other) or _indirect(awaited):
        # Its one semaphore counts the side in VMEM, whichever side the wait names.
        local = awaited if _indirect(other) else other
        operands = _resolved(tr, local, other_semaphore if semaphore is None else semaphore)
        if eqn.params.get("is_wait_send"):
            tr.emit("scatter_read", operands[1:])
        tr.emit("dma_wait", operands)
    elif semaphore is not None:
        general(tr, eqn, *leaves)
    elif eqn.params["is_wait_send"]:
        tr.emit("streams_read", [resolve(tr, awaited)])
    else:
        tr.emit("streams_written", [_stream_counter(tr, *_resolved(tr, other, awaited))])
