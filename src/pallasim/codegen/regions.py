"""Finds the parts of a program that could run as native code, and decides when compiling one pays.

A region is a run of operations that never wait: arithmetic, views, loads, stores, and control flow around these.
It starts in Python and adds up the time that native code would have saved. It is compiled once that covers the cost,
counting a loop's iterations before they run, so the time lost to either tier stays in proportion to the other's.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from pallasim.codegen import costs, dataflow
from pallasim.ir import ArrayType, Block, Op, RefType, Value
from pallasim.machine.machine import Machine
from pallasim.machine.threads import Thread

if TYPE_CHECKING:
    from pallasim.codegen.program import Analysis

# A kernel that is launched again tends to be launched often, so compiling may then run ahead of the time saved.
_EXPECTED_REUSE = 6
_LARGEST_ADVANCE = 80e6  # nanoseconds
ENTRY_MARGIN = 1.0  # what a pass must save, in units of the cost of entering, given that estimates are rough
_LONG_LOOP = 1e6  # a loop inside a region is also one itself if a single pass could save this much

# Besides arithmetic: what native code either does itself or can leave to Python without the thread ever waiting.
_CORE = frozenset("for while switch load store index mask_ref reshape_ref pad_ref transpose_ref bitcast_ref".split())  # noqa: SIM905
_OF_TARGETS = frozenset(["multiple_of", "assert", "print", "store_add", "undefined", "claim"])


class Region:
    def __init__(self, program: Analysis, ops: list[Op], outputs: list[Value]) -> None:
        self.program = program
        self.ops = ops
        self.inputs = dataflow.free_values(ops)
        self.outputs = outputs
        self.entry_cost = costs.entering([*self.inputs, *outputs])
        self.least_saving = self.entry_cost * ENTRY_MARGIN  # after the cost of entering
        self._saved = 0.0
        self._due: tuple[float, float] | None = None
        self._first_run: Callable[[], Machine | None] | None = None
        self._compiled: Any = None

    @property
    def tolerates_escapes(self) -> bool:
        """Whether native code still wins if Python makes every load and store."""
        ops = list(Block(ops=self.ops).walk())
        accesses = sum(op.name in costs.ACCESSES for op in ops)
        return costs.saving(op for op in ops if not op.regions) > 2 * costs.ESCAPE * accesses

    def enter(self, thread: Thread, saving: float, *inputs: Any) -> list[Any] | None:
        """Runs the region and gives its outputs, or gives None and leaves it to Python."""
        if self._compiled is None:
            self._saved += saving
            if not self.is_due(thread.machine):
                return None
            from pallasim.codegen.native.compiled import CompiledRegion  # loads LLVM

            self._compiled = CompiledRegion(self)
        return self._compiled.run(thread, inputs)

    def is_due(self, machine: Machine) -> bool:
        if self._due is None or self._first_run is None:
            cost = costs.compiling(self.ops)
            self._due = max(cost / _EXPECTED_REUSE, cost - _LARGEST_ADVANCE), cost
            self._first_run = weakref.ref(machine)
        if self._saved < self._due[0]:
            return False
        if machine.settings.visible and machine is not self._first_run():
            return True
        return self._saved > self._due[1] + costs.LOADING_LLVM * ("llvmlite.binding" not in sys.modules)


def can_run_natively(program: Analysis, op: Op) -> bool:
    for inner in Block(ops=[op]).walk():
        if inner.signature.effect in ("pure", "elementwise"):
            if any(each and isinstance(each.type, RefType) for each in inner.operands):
                return False
        elif inner.name not in (_OF_TARGETS if inner.name in program.operations else _CORE):
            return False
        operands = filter(None, inner.operands[1:]) if inner.name == "claim" else inner.operands
        if not all(map(_is_data, (*operands, *inner.results))):
            return False
    return True


def _is_data(value: Value | None) -> bool:
    if value is None or value.type.dtype.hasobject or value.type.dtype.kind == "c" or 0 in value.type.shape:
        return False
    return isinstance(value.type, RefType) or (isinstance(value.type, ArrayType) and None not in value.type.shape)


def split(program: Analysis, block: Block) -> Iterator[Op | Region]:
    """The block's operations, with each run that native code could speed up as a region."""
    last_use = dataflow.last_uses(block)
    native = [can_run_natively(program, op) for op in block.ops]
    end = len(native)
    for position, op in reversed(list(enumerate(block.ops))):
        # A view that outlives its run is Python's to make.
        if any(isinstance(each.type, RefType) and last_use.get(each, 0) >= end for each in op.results):
            native[position] = False
        if not native[position]:
            end = position
    for is_native, group in itertools.groupby(range(len(native)), native.__getitem__):
        positions = list(group)
        ops = [block.ops[position] for position in positions]
        if is_native and (saving := costs.saving(ops)) > 0:
            made = [value for op in ops for value in op.results if value.constant is None]
            region = Region(program, ops, [value for value in made if last_use.get(value, 0) > positions[-1]])
            if saving - region.entry_cost > region.least_saving:
                yield region
                continue
        yield from ops


def of_loop(program: Analysis, op: Op, nested: bool) -> Region | None:
    """A region for a loop alone. That of a `while` loop can be entered before any iteration."""
    if not can_run_natively(program, op) or (saving := costs.saving([op])) <= 0:
        return None
    if costs.trips(op) is not None and (not nested or saving < _LONG_LOOP):
        return None
    if op.name == "while":
        op = Op(op.name, list(op.regions[0].arguments), op.results, op.site, regions=op.regions)
    return Region(program, [op], op.results)
