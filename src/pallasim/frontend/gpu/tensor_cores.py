"""Hopper's `wgmma`, and Blackwell's `tcgen05` operations with their memory."""

from typing import Any

from pallasim.frontend.gpu.translator import GpuTranslator, count_of, predicate_of, translates
from pallasim.ir import Value
from pallasim.products import Product, Unit, product_on

_TMEM_FORMS = {"smem": "plain", "scales": "scales", "sparse_metadata": "metadata"}
_TCGEN05_OPERANDS = ("acc", "a", "b", "barrier", "a_scale", "b_scale", "a_sparse_metadata")


def _product(tr: GpuTranslator, accumulator: Value, left: Value, right: Value, unit: Unit = "tensor_core") -> Product:
    return product_on(tr.chip, unit, left.type.dtype, right.type.dtype, accumulator.type.dtype)


@translates("wgmma_ref")
def _wgmma(tr: GpuTranslator, eqn: Any, *operands: Value) -> None:
    tr.name_from_call(*operands[:3])
    trees = [eqn.params[f"{each}_transforms_tree"] for each in ("acc", "a", "b")]
    refs = tr.refs(operands[:3], trees, operands[3:])
    tr.emit("wgmma", refs, product=_product(tr, *refs))


@translates("wgmma_wait")
def _wgmma_wait(tr: GpuTranslator, eqn: Any, *operands: Value) -> None:
    tr.emit("wgmma_wait", pending=count_of(eqn, operands))


@translates("wgmma_accumulator_deref")
def _result(tr: GpuTranslator, eqn: Any, accumulator: Value) -> Value:
    if (pending := eqn.params["wait_n"]) is not None:
        tr.emit("wgmma_wait", pending=pending)
    return tr.value("wgmma_result", [accumulator], tr.result_type(eqn))


@translates("wgmma_accumulator_store")
def _restart(tr: GpuTranslator, eqn: Any, accumulator: Value, value: Value) -> Value:
    tr.emit("store", [accumulator, value])
    return value


@translates("mma")
def _mma(tr: GpuTranslator, eqn: Any, start: Value, left: Value, right: Value) -> Value:
    product = _product(tr, start, left, right, "mma")
    return tr.value("dot", [left, right, start], start.type, dimensions=(((1,), (0,)), ((), ())), product=product)


@translates("tcgen05_mma")
def _tcgen05_mma(tr: GpuTranslator, eqn: Any, *operands: Value) -> None:
    params, accumulate, rest = eqn.params, operands[3], iter(operands[4:])
    optional = [next(rest) if params[flag] else None for flag in ("arrive", "scaled", "scaled", "sparse")]
    tr.name_from_call(*operands[:3], optional[0])
    trees = [params[f"{each}_transforms_tree"] for each in _TCGEN05_OPERANDS]
    accumulator, left, right, barrier, *extras = tr.refs([*operands[:3], *optional], trees, list(rest))
    paired = params["collective_axis"] is not None
    product = _product(tr, accumulator, left, right)
    tr.emit("tcgen05_mma", [accumulator, left, right, accumulate, *extras], paired=paired, product=product)
    if barrier is not None:
        tr.emit("tcgen05_commit", [tr.barrier(barrier)], paired=paired)


@translates("tcgen05_commit_arrive")
def _commit(tr: GpuTranslator, eqn: Any, barrier: Value, *leaves: Value) -> None:
    tr.name_from_call(barrier)
    with tr.when(predicate_of(eqn, leaves)):
        [barrier] = tr.refs([barrier], [eqn.params["barrier_transforms_tree"]], leaves)
        tr.emit("tcgen05_commit", [tr.barrier(barrier)], paired=eqn.params["collective_axis"] is not None)


@translates(*(f"async_copy_{what}_to_tmem" for what in _TMEM_FORMS))
def _copy(tr: GpuTranslator, eqn: Any, *operands: Value) -> None:
    tr.name_from_call(*operands[:2])
    refs = tr.refs(operands[:2], [eqn.params["smem_tree"], eqn.params["tmem_tree"]], operands[2:])
    form = _TMEM_FORMS[eqn.primitive.name.removeprefix("async_copy_").removesuffix("_to_tmem")]
    tr.emit("tmem_copy", refs, paired=eqn.params["collective_axis"] is not None, form=form)


@translates("async_load")
def _load(tr: GpuTranslator, eqn: Any, ref: Value, *leaves: Value) -> list[Value]:
    tr.name_from_call(ref)
    value = tr.value("tmem_load", tr.refs([ref], [eqn.params["tree"]], leaves), tr.result_type(eqn))
    if not (reduction := eqn.params.get("reduce")):
        return [value]
    terms = tr.arithmetic("abs", value) if reduction.startswith("abs") else value
    type, last = tr.type_of(eqn.outvars[1].aval), len(value.type.shape) - 1
    return [value, tr.value("reduce", [terms], type, operation=reduction.removeprefix("abs"), axes=(last,))]


@translates("async_store_tmem")
def _store(tr: GpuTranslator, eqn: Any, ref: Value, value: Value, *leaves: Value) -> None:
    tr.name_from_call(ref)
    tr.emit("tmem_store", [*tr.refs([ref], [eqn.params["tree"]], leaves), value])
