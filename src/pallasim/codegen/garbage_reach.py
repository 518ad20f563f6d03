"""Which values of a program could hold garbage. The others get no marks, and so cost nothing."""

from collections.abc import Iterable, Set

import numpy as np

from pallasim.ir import Allocation, ArrayType, Block, Kernel, Op, Value
from pallasim.ir.builder import positions_of
from pallasim.ir.solver import propagate


def clean_allocations(kernel: Kernel, inputs_hold_garbage: bool) -> frozenset[Allocation]:
    """The inputs that nothing writes, and their blocks where those never reach past the array."""
    if inputs_hold_garbage:
        return frozenset()
    clean = {each for position, each in enumerate(kernel.inputs) if position not in kernel.aliases} - kernel.written
    clean -= set(kernel.empty_inputs)
    for op in kernel.walk():
        if op.name == "input_window" and op.operands[0].roots <= clean:
            block = (allocation := op.attributes["allocation"]).details
            axes = zip(op.operands[0].type.shape, block.sizes, block.steps, block.padding, strict=True)
            if all(size and step == size and extent % size == 0 and not any(pad) for extent, size, step, pad in axes):
                clean |= {allocation} - kernel.written
    return frozenset(clean)


def reachable(body: Block, clean: frozenset[Allocation]) -> set[Value]:
    sources = (each for op in body.walk() if _makes_garbage(op, clean) for each in op.results if _can_hold(each))
    return set(propagate(body.ops, dict.fromkeys(sources, ("garbage",)), _passed_on))


def _can_hold(value: Value) -> bool:
    return isinstance(value.type, ArrayType) and value.constant is None


def _passed_on(op: Op, result: Value, garbage: Set[str]) -> Iterable[str]:
    passes = op.signature.effect in ("pure", "elementwise") or op.signature.gives_garbage
    return garbage if passes and _can_hold(result) else ()


def _makes_garbage(op: Op, clean: frozenset[Allocation]) -> bool:
    if op.name == "load":
        ref = op.operands[0]
        return not (ref.roots and ref.roots <= clean) or _may_leave_buffer(ref)
    if op.name == "undefined_unless":
        return not np.all(op.operands[1].constant)
    return op.signature.gives_garbage and not op.attributes.get("only_passes_garbage")


def _may_leave_buffer(ref: Value) -> bool:
    """Off the chip that is a fault at once, and gives no garbage."""
    while (op := ref.definition) and op.signature.effect == "view" and ref.type.space not in ("hbm", "gmem"):  # type: ignore[union-attr]
        if op.name in ("pad_ref", "choose_ref") or (op.name == "index" and not _is_in_range(op)):
            return True
        ref = op.operands[0]
    return False


def _is_in_range(op: Op) -> bool:
    for position, size in zip(positions_of(op), op.operands[0].type.shape, strict=False):
        start, count, stride = (position, None, 0) if isinstance(position, Value) else position
        extent = 1 if count is None else count.constant
        if start.constant is None or start.type.shape or extent is None or size is None:
            return False
        if not 0 <= start.constant <= start.constant + (extent - 1) * stride < size:
            return False
    return True
