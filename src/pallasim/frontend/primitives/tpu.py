"""The primitives of `jax.experimental.pallas.tpu`, and semaphores."""

from typing import Any

from jax._src.pallas.mosaic import pipeline
from jax._src.pallas.mosaic import primitives as tpu_primitives

from pallasim.dtypes import BOOL, FLOAT32, INT32, is_float
from pallasim.frontend import avals
from pallasim.frontend.primitives.pipelines import origin_of
from pallasim.frontend.primitives.refs import resolve
from pallasim.frontend.primitives.shapes import transpose
from pallasim.frontend.source_lines import called_from
from pallasim.frontend.tpu_translator import TpuTranslator
from pallasim.frontend.translator import translates
from pallasim.ir import INDEX, RefType, Value, constant
from pallasim.ir.builder import positions_of
from pallasim.products import product_on


@translates("dma_start")
def _dma_start(tr: TpuTranslator, eqn: Any, *leaves: Value) -> None:
    *refs, device = eqn.params["tree"].unflatten(leaves)
    source, target, semaphore, source_semaphore = (resolve(tr, ref) for ref in refs)
    peer = tr.peer(semaphore, device, eqn.params["device_id_type"])
    if _is_slot(tr, eqn, target, "copy_in") and _may_be_partial(target):
        # The block may be partial, and what an earlier one left in the rest of the slot is padding.
        tr.emit("discard", [_whole_slot(tr, target, semaphore), source])
    attributes = {"add": True} if eqn.params["add"] else {}
    tr.emit("dma_start", [source, target, semaphore, source_semaphore, peer], **attributes, **origin_of(eqn))


def _is_slot(tr: TpuTranslator, eqn: Any, ref: Value, function: str) -> bool:
    """Whether `emit_pipeline` is using a buffer of its own. A kernel that brings one may rely on what it holds."""
    own = all(root.site == tr.site for root in ref.roots) and ref.definition and ref.definition.name == "index"
    return bool(own) and called_from(eqn.source_info.traceback, pipeline, function)


def _may_be_partial(part: Value) -> bool:
    assert part.definition is not None
    slots = part.definition.operands[0].type.shape
    return None in part.type.shape or (len(slots) > 1 and part.type.shape != slots[1:])


def _whole_slot(tr: TpuTranslator, part: Value, semaphore: Value) -> Value:
    """Slots of one dimension lie end to end, and each has a semaphore."""
    assert part.definition is not None
    slots, [first, *_], [semaphores] = part.definition.operands[0], positions_of(part.definition), semaphore.roots
    if isinstance(first, tuple):
        first = first[0], constant(slots.type.shape[0] // semaphores.type.shape[0]), 1
    return tr.index(slots, [first])


@translates("dma_wait")
def _dma_wait(tr: TpuTranslator, eqn: Any, *leaves: Value) -> None:
    """To wait for the sending side, JAX swaps the two sides."""
    other, ref, semaphore, _, _ = eqn.params["tree"].unflatten(leaves)
    awaited = resolve(tr, ref)
    tr.emit("dma_wait", [awaited, resolve(tr, semaphore)])
    if called_from(eqn.source_info.traceback, pipeline):
        block = awaited if eqn.params.get("is_wait_send") else resolve(tr, other)
        if _is_slot(tr, eqn, block, "wait_out"):
            # It still holds the block that was written back, but the next block to use it may not rely on that.
            tr.emit("discard", [block])


@translates("semaphore_signal")
def _signal(tr: TpuTranslator, eqn: Any, *leaves: Value) -> None:
    ref, transforms, amount, device, core = eqn.params["args_tree"].unflatten(leaves)
    semaphore = resolve(tr, ref, transforms)
    tr.emit("semaphore_signal", [semaphore, amount, tr.peer(semaphore, device, eqn.params["device_id_type"], core)])


@translates("semaphore_wait")
def _wait(tr: TpuTranslator, eqn: Any, *leaves: Value) -> None:
    ref, transforms, amount, *rest = eqn.params["args_tree"].unflatten(leaves)
    decrement = bool(rest[0].constant) if rest else eqn.params["decrement"]
    tr.emit("semaphore_wait", [resolve(tr, ref, transforms), amount], decrement=decrement)


@translates("semaphore_read")
def _read(tr: TpuTranslator, eqn: Any, *leaves: Value) -> Value:
    return tr.value("semaphore_read", [resolve(tr, *eqn.params["args_tree"].unflatten(leaves))], INDEX)


@translates(tpu_primitives.get_barrier_semaphore_p)
def _barrier_semaphore(tr: TpuTranslator, eqn: Any) -> Value:
    allocation = tr.fixed_allocation("the barrier semaphore", eqn.outvars[0].aval)
    allocation.details = eqn.params.get("tag")
    return tr.value("barrier_semaphore", [], allocation.type, allocation=allocation)


@translates("has_memory_space")
def _has_memory_space(tr: TpuTranslator, eqn: Any, ref: Value) -> Value:
    """XLA may place an operand in `pl.ANY` anywhere. Here it is in HBM, unless its type says otherwise."""
    assert isinstance(ref.type, RefType)
    return constant(avals.space_of(eqn.params["memory_space"], "hbm")[0] == ref.type.space, BOOL)


@translates("matmul_push_rhs")
def _push(tr: TpuTranslator, eqn: Any, right: Value) -> None:
    right = transpose(tr, right, (1, 0)) if eqn.params.get("transpose") else right
    tr.emit("mxu_push", [right], mxu=eqn.params["mxu_index"], register=eqn.params["staging_register"])


def _accumulator(tr: TpuTranslator, eqn: Any, like: Any, operands: tuple[Value, ...]) -> tuple[Any, int]:
    """The accumulator that an equation names, if any, and its MXU. JAX 0.10 names one by its address."""
    if "acc_transforms_tree" in eqn.params:
        return operands[0], eqn.invars[0].aval.memory_space.mxu_id
    mxu = eqn.params["mxu_index"]
    if "acc_addr" not in eqn.params:
        return None, mxu
    return tr.accumulator_at(mxu, eqn.params["acc_addr"], like.shape[0], is_float(like.dtype)), mxu


@translates("matmul_acc_lhs", "matmul_lhs_fifo")
def _multiply(tr: TpuTranslator, eqn: Any, *operands: Value) -> None:
    left = operands["acc_transforms_tree" in eqn.params]
    accumulator, mxu = _accumulator(tr, eqn, left.type, operands)
    dtype = left.type.dtype
    product = product_on(tr.chip, "mxu", dtype, dtype, FLOAT32 if is_float(dtype) else INT32)
    tr.emit("mxu_multiply", [left, accumulator], mxu=mxu, register=eqn.params["load_staged_rhs"], product=product)


@translates("matmul_pop", "matmul_pop_fifo")
def _pop(tr: TpuTranslator, eqn: Any, *operands: Value) -> Value:
    result = tr.result_type(eqn)
    accumulator, mxu = _accumulator(tr, eqn, result, operands)
    return tr.value("mxu_pop", [accumulator], result, mxu=mxu, rows=result.shape[0])
