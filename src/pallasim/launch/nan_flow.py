"""Tells when one run is enough to show that garbage did no harm.

The first run's garbage is NaN. If all that can become of it goes through operations that hand a NaN on or drop it
unseen, as a `select` does, then whatever depends on it is NaN too. Outputs without a NaN then depend on none of it.
"""

from collections.abc import Collection

import numpy as np

from pallasim.dtypes import is_float
from pallasim.findings import Location
from pallasim.ir import Allocation, Kernel, Op, Value

_LOOK_AT_BITS = frozenset(["reinterpret", "bitcast", "bitcast_ref", "call", "pow"])
_MOVE_NOTHING = frozenset(["alloc", "free", "discard", "dma_wait", "window_move", "print", "probe"])
_READ_NOTHING = _MOVE_NOTHING | {"store", "grid", "input_window", "output_window"}


def _holds_nan(dtype: np.dtype) -> bool:
    return is_float(dtype) and bool(np.isnan(np.array(np.nan).astype(dtype)))


def _may_read(op: Op) -> bool:
    return (
        not op.signature.removable and op.name not in _READ_NOTHING and any(each and each.roots for each in op.operands)
    )


def stays_nan(kernel: Kernel, reads: Collection[Location]) -> bool:
    """Whether garbage that is read at these sites shows as NaN in everything that it affects."""
    ops = list(kernel.walk())
    readers = [op for op in ops if op.site in reads and _may_read(op)]
    if {op.site for op in readers} != set(reads) or any(op.name not in ("load", "dma_start") for op in readers):
        return False
    reached: set[Value | Allocation] = {root for op in readers for root in op.operands[0].roots}
    size = 0
    while size != len(reached):
        size = len(reached)
        for position, output in kernel.aliases.items():
            if not reached.isdisjoint(pair := [kernel.inputs[position], kernel.outputs[output]]):
                reached.update(pair)
        if not all(_spread(op, reached) for op in ops):
            return False
    return all(_holds_nan(each.type.dtype) for each in reached)


def _spread(op: Op, reached: set[Value | Allocation]) -> bool:
    """Adds what the operation hands garbage on to. False if it could turn a NaN into something else."""

    def is_reached(value: Value | None) -> bool:
        return value is not None and (value in reached or not reached.isdisjoint(value.roots))

    if op.name in ("for", "while", "switch", "grid"):
        count = len(op.results)
        incoming = [op.operands] if op.name != "switch" else []
        incoming += [region.results for region in op.regions[op.name == "while" :]]
        outgoing = [op.results, *(region.arguments for region in op.regions if op.name != "switch")]
        for back in range(1, count + 1):
            if any(is_reached(values[-back]) for values in incoming):
                reached.update(values[-back] for values in outgoing)
    elif op.name in ("input_window", "output_window"):
        if is_reached(op.operands[0]) or is_reached(op.result):
            reached.update(op.operands[0].roots | op.result.roots)
    elif op.name in _MOVE_NOTHING or not any(map(is_reached, op.operands)):
        pass
    elif op.name == "store":
        reached.update(op.operands[0].roots)
    elif op.name == "dma_start":
        reached.update(op.operands[1].roots)
    elif op.name in _LOOK_AT_BITS or op.signature.effect == "effect":
        return False
    elif op.signature.effect != "view":
        reached.update(op.results)
    return True
