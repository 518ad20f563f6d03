"""Barriers, fences, semaphores and cluster launch control."""

import math
from typing import Any

from pallasim.frontend.gpu.translator import GpuTranslator, predicate_of, translates
from pallasim.frontend.primitives.refs import resolve
from pallasim.garbage import causes
from pallasim.ir import INDEX, PREDICATE, Value, constant


def _barrier(tr: GpuTranslator, eqn: Any, ref: Value, *leaves: Value) -> Value:
    tr.name_from_call(ref)
    return tr.barrier(*tr.refs([ref], [eqn.params["transforms_treedef"]], leaves))


@translates("barrier_arrive", "barrier_wait")
def _arrive_or_wait(tr: GpuTranslator, eqn: Any, *operands: Value) -> None:
    with tr.when(predicate_of(eqn, operands)):
        tr.emit(eqn.primitive.name, [_barrier(tr, eqn, *operands)])


@translates("barrier_arrive_and_wait")
def _arrive_and_wait(tr: GpuTranslator, eqn: Any, *operands: Value) -> None:
    barrier = _barrier(tr, eqn, *operands)
    tr.emit("barrier_arrive", [barrier])
    tr.emit("barrier_wait", [barrier])


@translates("barrier_test")
def _test(tr: GpuTranslator, eqn: Any, *operands: Value) -> Value:
    return tr.value("barrier_test", [_barrier(tr, eqn, *operands)], PREDICATE)


@translates("commit_smem", "commit_tmem", "wait_load_tmem")
def _fence(tr: GpuTranslator, eqn: Any) -> None:
    tr.emit(eqn.primitive.name)


@translates("griddepcontrol_wait", "griddepcontrol_launch_dependents")
def _dependent_launch(tr: GpuTranslator, eqn: Any) -> None:
    tr.emit("wait_for_last_launch" if "wait" in eqn.primitive.name else "launch_dependents")


def _semaphore(tr: GpuTranslator, ref: Value, transforms: Any) -> Value:
    tr.name_from_call(ref)
    return resolve(tr, ref, transforms)


@translates("semaphore_signal")
def _signal(tr: GpuTranslator, eqn: Any, *leaves: Value) -> None:
    ref, transforms, amount, device, _ = eqn.params["args_tree"].unflatten(leaves)
    semaphore = tr.on_device(_semaphore(tr, ref, transforms), tr.device_number(device, eqn.params["device_id_type"]))
    tr.emit("semaphore_signal", [semaphore, amount, None])


@translates("semaphore_wait")
def _wait(tr: GpuTranslator, eqn: Any, *leaves: Value) -> None:
    """Before JAX 0.12, `pl.semaphore_wait` passes `decrement` as an operand."""
    ref, transforms, amount, *rest = eqn.params["args_tree"].unflatten(leaves)
    decrement = bool(rest[0].constant if rest else eqn.params["decrement"])
    local = eqn.params.get("memory_scope") == "gpu"
    tr.emit("semaphore_wait", [_semaphore(tr, ref, transforms), amount], decrement=decrement, local=local)


@translates("semaphore_signal_parallel")
def _signal_several(tr: GpuTranslator, eqn: Any, *leaves: Value) -> None:
    for ref, transforms, amount, device in zip(*eqn.params["args_tree"].unflatten(leaves), strict=True):
        semaphore = tr.on_device(resolve(tr, ref, transforms), tr.device_number(device))
        tr.emit("semaphore_signal", [semaphore, amount, None])


@translates("semaphore_signal_multicast")
def _signal_everywhere(tr: GpuTranslator, eqn: Any, *leaves: Value) -> None:
    ref, transforms, amount = eqn.params["args_tree"].unflatten(leaves)
    for semaphore in tr.on_every_device(_semaphore(tr, ref, transforms)):
        tr.emit("semaphore_signal", [semaphore, amount, None])


@translates("try_cluster_cancel")
def _try_cancel(tr: GpuTranslator, eqn: Any, *operands: Value) -> None:
    trees = [eqn.params["result_transforms_tree"], eqn.params["barrier_transforms_tree"]]
    answer, barrier = tr.refs(operands[:2], trees, operands[2:])
    names = eqn.params.get("collective_axes", [*tr.cluster_names, tr.thread_name])
    axes = tr.cluster_axes([name for name in names if name != tr.thread_name])
    tr.emit("try_cancel", [answer, tr.barrier(barrier)], all_threads=tr.thread_name in names, axes=axes)


@translates("query_cluster_cancel")
def _query_cancel(tr: GpuTranslator, eqn: Any, answer: Value, *leaves: Value) -> list[Value]:
    number = tr.value("cancelled", tr.refs([answer], [eqn.params["transforms_tree"]], leaves), INDEX)
    names, sizes = list(tr.grid_sizes), list(tr.grid_sizes.values())
    strides = {name: math.prod(sizes[axis + 1 :]) for axis, name in enumerate(names)}
    position = [
        tr.arithmetic("rem", tr.arithmetic("div", number, strides[name]), tr.grid_sizes[name])
        for name in eqn.params["grid_names"]
    ]
    succeeded = tr.value("ge", [number, constant(0)], PREDICATE)
    return [*(tr.undefined_unless(each, succeeded, causes.FAILED_CANCEL) for each in position), succeeded]
