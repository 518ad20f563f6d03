"""Rough costs in nanoseconds, for choosing a tier. A wrong estimate costs time and changes no result."""

import math
from collections.abc import Iterable

from pallasim.codegen import dataflow, numerics
from pallasim.codegen.native import forms
from pallasim.codegen.source import is_python_scalar
from pallasim.ir import Block, Op, RefType, Value

ACCESSES = ("load", "store", "store_add")
STARTING_LLVM = 4e6  # for each function
ESCAPE = 4000.0  # from native code to Python and back
# What Python takes for each, apart from its elements.
_SAVINGS = {
    **{"record": 300, "count": 1200, "wait": 1200, "forget": 800, "discard": 4000, "claim": 10_000},
    **{"copy": 3000, "copy_rows": 30_000, "multiply": 10_000},
}
_MOVE_DATA = (*ACCESSES, "copy", "copy_rows", "multiply", "discard")


def size(value: Value) -> int:
    return math.prod(each or 1 for each in value.type.shape)


def trips(op: Op) -> int | None:
    """How often a loop runs, if that is known."""
    if op.name != "for" or any(bound.constant is None for bound in op.operands[:2]):
        return None
    return max(0, op.operands[1].constant - op.operands[0].constant)


def saving(ops: Iterable[Op]) -> float:
    """How much less these take in native code. A loop of unknown length counts as one iteration."""
    return sum(_saving(op) for op in ops if not dataflow.is_folded(op))


def _saving(op: Op) -> float:
    if op.regions:
        inside = 50 + sum(saving(region.ops) for region in op.regions)
        count = trips(op)
        return inside / len(op.regions) if op.name == "switch" else inside if count is None else inside * count
    if op.signature.effect == "view":
        return 400
    if "guards" in op.attributes:
        return 20
    if op.name == "python":
        return 0 if op.attributes["rare"] else -ESCAPE
    if op.name in _SAVINGS:
        unusual = op.attributes.get("in_python") or any(None in each.type.shape for each in op.operands if each)
        return -ESCAPE if unusual else _SAVINGS[op.name] + 0.1 * max(size(each) for each in op.operands if each)
    values = [*filter(None, op.operands), *op.results]
    elements = max(map(size, values), default=1)
    if op.name in ACCESSES:
        view = op.operands[0].definition
        scattered = view and view.name in ("index", "mask_ref") and any(each.type.shape for each in view.operands[1:])
        return 30_000 if scattered else 2000 * (op.name == "store_add") + 400 + 0.03 * elements
    if op.name in ("multiple_of", "assert"):
        return 200
    if op.signature.effect not in ("pure", "elementwise") or not forms.has_form(op):
        return -ESCAPE - 0.2 * elements
    if all(is_python_scalar(value.type) for value in values):
        return 50
    if op.name == "transpose":
        return 300
    if op.name in ("reshape", "slice"):
        return 200
    narrow = [value for value in values if numerics.working_type(value.type.dtype) != value.type.dtype]
    if op.name == "dot":
        return 3000 + 0.3 * sum(map(size, values))
    per_element = 0.5 if op.name == "select" else 0.1 if op.signature.effect == "elementwise" else 0
    fixed = 500 if op.signature.effect == "elementwise" else 2000
    return fixed + per_element * elements + sum(1000 + 0.3 * size(value) for value in narrow)


def entering(values: Iterable[Value]) -> float:
    """Handing these to native code, or taking them back."""
    return 1000 + sum(700 if isinstance(value.type, RefType) else 150 + 0.15 * size(value) for value in values)


def compiling(ops: list[Op]) -> float:
    def of(op: Op) -> float:
        scale = 1 if all(size(value) <= 16 for value in (*op.operands, *op.results) if value) else 3
        return scale * (250e3 if op.name in _MOVE_DATA else 50e3)

    return sum(of(op) for op in Block(ops=ops).walk() if not dataflow.is_folded(op))


def work(block: Block) -> int:
    """A bound on the elements that native code handles in one pass, leaving out loops that count their own."""
    total = 16
    for op in block.ops:
        if op.name == "switch" or is_brief(op):
            total += max(map(work, op.regions)) * (trips(op) or 1)
        else:
            total += 16 + elements_of(op)
    return total


def elements_of(op: Op) -> int:
    """What one operation handles by itself. A product counts sixteen terms as one element."""
    if op.regions or op.signature.effect == "view" or "guards" in op.attributes:
        return 0
    left = op.named("left") if op.name in ("dot", "multiply") else []
    depth = max(left[0].type.shape, default=1) // 16 + 1 if left else 1
    if op.name in ("python", "forget", "copy_rows"):  # they touch far less than their largest operand
        return 0
    return depth * max((size(value) for value in (*op.operands, *op.results) if value), default=1)


def is_lengthy(op: Op) -> bool:
    """Whether to look, before this operation, if the launch was stopped. Loops look anyway."""
    return elements_of(op) > 1 << 17


def is_brief(op: Op) -> bool:
    """Whether this is an innermost loop that ends before anyone could want to stop it."""
    count = trips(op)
    innermost = count is not None and not any(inner.name in ("for", "while") for inner in op.regions[0].walk())
    return innermost and (count or 0) * work(op.regions[0]) < 1 << 20
