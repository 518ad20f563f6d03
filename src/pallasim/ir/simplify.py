"""Removes work that cannot change a value or a finding."""

from dataclasses import replace

import numpy as np

from pallasim.ir.nodes import Block, Op, Value
from pallasim.ir.types import ArrayType

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}  # `pl.loop` scales and shifts its counter even by these


def simplify(body: Block) -> None:
    _postpone_broadcasts(body)
    remove_unused(body, set())


def unbroadcast(value: Value) -> Value:
    while value.definition and value.definition.name == "broadcast":
        value = value.definition.operands[0]
    return value


def _postpone_broadcasts(block: Block) -> None:
    """Computes on the small operands: a mask built from two iotas costs a row and a column until they meet."""
    ops = []
    for op in block.ops:
        for region in op.regions:
            _postpone_broadcasts(region)
        if op.name == "store":
            op.operands[1] = unbroadcast(op.operands[1])
        elif op.signature.effect == "elementwise":
            op.operands = [unbroadcast(operand) for operand in op.operands]
            shapes = {operand.type.shape for operand in op.operands}
            full = op.result.type
            if full.shape not in shapes and (shape := np.broadcast_shapes(*shapes)) != full.shape:
                small = Op(
                    op.name, op.operands, [], op.site, {**op.attributes, "written_for": full.shape}, scope=op.scope
                )
                small.results = [Value(ArrayType(shape, full.dtype), definition=small)]
                ops.append(small)
                op.name, op.operands, op.attributes = "broadcast", [small.result], {}
        ops.append(op)
    block.ops = ops


def merge_repeats(
    block: Block, known: dict[object, Value] | None = None, same: dict[Value, Value] | None = None
) -> None:
    """Computes each scalar once. Index maps and pipelines are full of the same sums and comparisons."""
    known, same = dict(known or {}), {} if same is None else same
    for op in block.ops:
        op.operands = [same.get(each, each) for each in op.operands]
        for region in op.regions:
            merge_repeats(region, known, same)
        if op.signature.effect == "elementwise" and (result := op.result).constant is None and not result.type.shape:
            operands = [each if each.constant is None else (each.constant, each.type) for each in op.operands]
            if result.type.dtype.kind in "biu" and all(each.type.dtype.kind in "biu" for each in op.operands):
                neutral, sides = (_NEUTRAL.get(op.name), result.type), (1, 0) if op.name in ("add", "mul") else (1,)
                kept = [op.operands[1 - side] for side in sides if op.name in _NEUTRAL and operands[side] == neutral]
                same[result] = kept[0] if kept else known.setdefault((op.name, result.type, *operands), result)
    block.results = [same.get(each, each) for each in block.results]


def sink_views(body: Block) -> None:
    """Makes each view where it is used, so that only whole buffers pass from one tier to the other."""

    def remade(value: Value | None, ops: list[Op]) -> Value | None:
        if value is None or not (step := value.definition) or step.signature.effect != "view":
            return value
        copy = replace(step, operands=[remade(operand, ops) for operand in step.operands])
        copy.results = [replace(value, definition=copy)]
        ops.append(copy)
        return copy.result

    for block in body.blocks():
        ops: list[Op] = []
        for op in block.ops:
            if op.signature.effect != "view":
                op.operands = [remade(operand, ops) for operand in op.operands]
                ops.append(op)
        block.ops = ops


def remove_unused(block: Block, used: set[Value]) -> None:
    used.update(block.results)
    kept = []
    for op in reversed(block.ops):
        if (op.signature.removable or "removable" in op.attributes) and used.isdisjoint(op.results):
            continue
        for region in op.regions:
            remove_unused(region, used)
        used.update(op.operands)
        kept.append(op)
    block.ops = kept[::-1]
