"""Finds the operations that make a NaN out of values that hold none."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from pallasim.dtypes import is_float
from pallasim.findings import Finding, Location
from pallasim.ir import ArrayType, Block, Op, Value
from pallasim.machine.threads import Thread
from pallasim.machine.views import View
from pallasim.products.contractions import Contraction

CODE = "nan-produced"
_MAKERS = ("dot", "reduce", "scan", "call")  # besides the elementwise ones
_ONLY_PASS_ON = ("select", "abs", "neg", "max", "min")
_ACCUMULATORS = ("wgmma", "tcgen05_mma")


def with_nan_checks(block: Block) -> Block:
    ops = []
    for op in block.ops:
        checks_before: list[Op] = []
        checks_after: list[Op] = []
        name = op.attributes.get("label", op.attributes.get("operation", op.name))
        had_nan: dict[Thread, Any] = {}
        if op.name in _ACCUMULATORS and is_float(op.operands[0].type.dtype):
            checks_before.append(_probe(op, op.operands, partial(_note_any_nan, had_nan)))
            checks_after.append(_probe(op, op.operands[:1], partial(_check_target, had_nan, name)))
        elif sides := _sides_of_addition(op):
            checks_before.append(_probe(op, sides, partial(_note_nans, had_nan)))
            checks_after.append(_probe(op, sides[:1], partial(_check_target, had_nan, "add")))
        elif op.name in _MAKERS or (op.signature.effect == "elementwise" and op.name not in _ONLY_PASS_ON):
            check = partial(_check, name, op)
            floats = [each for each in op.results if isinstance(each.type, ArrayType) and is_float(each.type.dtype)]
            checks_after += [_probe(op, [result, *op.operands], check) for result in floats]
        checked = replace(op, regions=[*map(with_nan_checks, op.regions)]) if op.regions else op
        ops += [*checks_before, checked, *checks_after]
    return Block(block.arguments, ops, block.results)


def _sides_of_addition(op: Op) -> list[Value]:
    """The target and the term of an operation that adds floats to memory of its own core."""
    if op.name == "store_add" or (op.name == "atomic" and op.attributes["reduction"] == "add"):
        sides = op.named("ref", "value")
    elif (op.name == "copy_out" and op.attributes.get("reduction") == "add") or (
        op.name == "dma_start" and op.attributes.get("add") and not op.named("peer")
    ):
        sides = op.named("target", "source")
    else:
        return []
    return sides if is_float(sides[0].type.dtype) else []


def _probe(op: Op, operands: list[Any], run: Callable[..., None]) -> Op:
    return Op("probe", list(operands), [], op.site, {"run": run}, scope=op.scope)


def _nans(value: Any) -> Any:
    array = value.read() if isinstance(value, View) else value
    return np.asarray(array != array)


def _has_nan(value: Any) -> bool:
    return bool(_nans(value).any())


def _check(name: str, op: Op, thread: Thread, site: Location, result: Any, *operands: Any) -> None:
    made = _nans(result)
    if not made.any() or not (made := made & ~_passed_on(op, [*map(_nans, operands)])).any():
        return
    index = tuple(np.argwhere(made)[0].tolist())
    elementwise = op.signature.effect == "elementwise"
    values = [str(np.broadcast_to(each, made.shape)[index]) for each in operands] if elementwise else ["..."]
    _report_nan(thread, site, name, f"{name}({', '.join(values)}) is NaN" + (f" at {list(index)}" if index else ""))


def _passed_on(op: Op, nans: list[Any]) -> Any:
    """The elements of the result that are computed from a NaN, given where the operands have theirs."""
    if op.signature.effect == "elementwise":
        return reduce(np.logical_or, nans)
    if op.name == "reduce":
        return nans[0].any(tuple(op.attributes["axes"])).reshape(op.result.type.shape)
    if op.name == "scan":
        return np.logical_or.accumulate(nans[0], -1)
    if op.name == "dot":
        left, right = Contraction(nans[0].shape, nans[1].shape, op.attributes["dimensions"]).matrices(*nans[:2])
        lines = left.any(-1, keepdims=True) | right.any(-2, keepdims=True)
        return reduce(np.logical_or, nans[2:], lines.reshape(op.result.type.shape))
    return np.bool_(any(each.any() for each in nans))


def _note_nans(had_nan: dict[Thread, Any], thread: Thread, site: Location, target: View, term: Any) -> None:
    """An index can name an element twice, so that a NaN term lands in the place of another too."""
    had_nan[thread] = _nans(target) | _has_nan(term)


def _note_any_nan(had_nan: dict[Thread, Any], thread: Thread, site: Location, *operands: Any) -> None:
    had_nan[thread] = np.bool_(any(map(_has_nan, operands)))


def _check_target(had_nan: dict[Thread, Any], name: str, thread: Thread, site: Location, target: View) -> None:
    if (_nans(target) & ~had_nan.pop(thread)).any():
        _report_nan(thread, site, name, f"leaves a NaN in {target}")


def _report_nan(thread: Thread, site: Location, name: str, label: str) -> None:
    finding = Finding(
        kind="broken-contract",
        code=CODE,
        message=f"`{name}` makes a NaN from values that are not NaN",
        locations=(site.labelled(label),),
        severity="warning",
        help="make the operands safe before this line, with `jnp.where` or `jnp.maximum`; mask with a large finite "
        "value rather than an infinity",
    )
    thread.machine.report(finding, thread)


def judged(findings: list[Finding], outputs: list[np.ndarray]) -> list[Finding]:
    """A NaN that the kernel masks is only a warning."""
    if all(finding.code != CODE for finding in findings) or not any(map(_has_nan, outputs)):
        return findings
    note = "an output of the launch holds a NaN"
    return [replace(f, severity="error", notes=(*f.notes, note)) if f.code == CODE else f for f in findings]
