"""Finds the operations that make a NaN out of values that hold none."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from pallasim.dtypes import is_float
from pallasim.findings import Finding, Location
from pallasim.ir import ArrayType, Block, Op
from pallasim.machine.threads import Thread
from pallasim.machine.views import View

CODE = "nan-produced"
_MAKERS = ("dot", "reduce", "scan", "call")  # besides the elementwise ones
_ONLY_PASS_ON = ("select", "abs", "neg", "max", "min")
_ACCUMULATORS = ("wgmma", "tcgen05_mma", "store_add")


def with_nan_checks(block: Block) -> Block:
    ops = []
    for op in block.ops:
        checks_before: list[Op] = []
        checks_after: list[Op] = []
        name = op.attributes.get("label", op.attributes.get("operation", op.name))
        if op.name in _ACCUMULATORS and is_float(op.operands[0].type.dtype):
            was_clean: dict[Thread, bool] = {}
            checks_before.append(_probe(op, op.operands, partial(_look_before, was_clean)))
            checks_after.append(_probe(op, op.operands[:1], partial(_look_after, was_clean, name)))
        elif op.name in _MAKERS or (op.signature.effect == "elementwise" and op.name not in _ONLY_PASS_ON):
            check = partial(_check, name, op.signature.effect == "elementwise")
            floats = [each for each in op.results if isinstance(each.type, ArrayType) and is_float(each.type.dtype)]
            checks_after += [_probe(op, [result, *op.operands], check) for result in floats]
        checked = replace(op, regions=[*map(with_nan_checks, op.regions)]) if op.regions else op
        ops += [*checks_before, checked, *checks_after]
    return Block(block.arguments, ops, block.results)


def _probe(op: Op, operands: list[Any], run: Callable[..., None]) -> Op:
    return Op("probe", list(operands), [], op.site, {"run": run}, scope=op.scope)


def has_nan(value: Any) -> bool:
    array = value.read() if isinstance(value, View) else value
    return bool(np.any(array != array))


def _check(name: str, elementwise: bool, thread: Thread, site: Location, result: Any, *operands: Any) -> None:
    made = result != result
    if not made.any():
        return
    if elementwise:
        made = reduce(np.logical_and, [operand == operand for operand in operands], made)
    if not made.any() or (not elementwise and any(map(has_nan, operands))):
        return
    index = tuple(np.argwhere(made)[0].tolist())
    values = [str(np.broadcast_to(each, made.shape)[index]) for each in operands] if elementwise else ["..."]
    _report(thread, site, name, f"{name}({', '.join(values)}) is NaN" + (f" at {list(index)}" if index else ""))


def _look_before(was_clean: dict[Thread, bool], thread: Thread, site: Location, *operands: Any) -> None:
    was_clean[thread] = not any(map(has_nan, operands))


def _look_after(was_clean: dict[Thread, bool], name: str, thread: Thread, site: Location, target: View) -> None:
    if was_clean.pop(thread) and has_nan(target):
        _report(thread, site, name, f"leaves a NaN in {target}")


def _report(thread: Thread, site: Location, name: str, label: str) -> None:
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
    if all(finding.code != CODE for finding in findings) or not any(map(has_nan, outputs)):
        return findings
    note = "an output of the launch holds a NaN"
    return [replace(f, severity="error", notes=(*f.notes, note)) if f.code == CODE else f for f in findings]
