"""Finds the parts of a program that could run as native code, and decides when compiling one pays.

A region is a run of operations, with the control flow around them, that starts no thread and looks up no buffer.
It starts in Python and adds up the time that native code would have saved. It is compiled once that covers the cost,
counting a loop's iterations before they run, so the time lost to either tier stays in proportion to the other's.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from pallasim.codegen import costs, dataflow
from pallasim.codegen.facts import ProgramFacts
from pallasim.codegen.native.compiled import CompiledRegion
from pallasim.ir import MARKS, ArrayType, Block, Op, Value
from pallasim.machine.machine import Machine
from pallasim.machine.threads import Thread

# A kernel that is launched again tends to be launched often, so compiling may then run ahead of the time saved.
_EXPECTED_REUSE = 6
_LARGEST_ADVANCE = 80e6  # nanoseconds
OPTIMIZE_AFTER = 200  # times the cost of compiling, in time saved
# Nothing can interrupt LLVM, so these bound the cost of compiling one region.
_LARGEST, _LARGEST_OPTIMIZED = 400e6, 50e6
_LONG_LOOP = 1e6  # a loop inside a region is also one itself if a single pass could save this much


class Region:
    def __init__(self, program: ProgramFacts, ops: list[Op], outputs: list[Value]) -> None:
        self.program = program
        self.ops = ops
        self.inputs = dataflow.free_values(ops)
        self.outputs = outputs
        self.entry_cost = costs.entering([*self.inputs, *outputs])
        self._saved = self._cost = self._next_review = 0.0
        self._first_run: Callable[[], Machine | None] | None = None
        self._compiled: CompiledRegion | None = None

    def enter(self, thread: Thread, saving: float, *inputs: Any) -> list[Any] | None:
        """Runs the region and gives its outputs, or gives None and leaves it to Python."""
        self._saved += saving
        # The groups of a split run mostly do alike.
        if (saved := max(self._saved, saving * thread.machine.groups)) > self._next_review:
            self._review(thread.machine, saved)
        return self._compiled.run(thread, inputs) if self._compiled else None

    def _review(self, machine: Machine, saved: float) -> None:
        if self._first_run is None:
            self._first_run, self._cost = weakref.ref(machine), costs.STARTING_LLVM + costs.compiling(self.ops)
            self._next_review = max(self._cost / _EXPECTED_REUSE, self._cost - _LARGEST_ADVANCE)
        relaunched = machine.conditions.visible and machine is not self._first_run()
        if saved > (self._next_review if relaunched else self._cost):
            worth_optimizing = self._cost * OPTIMIZE_AFTER if self._cost < _LARGEST_OPTIMIZED else math.inf
            optimized = saved > worth_optimizing
            self._compiled = CompiledRegion(self.program, Block(self.inputs, self.ops, self.outputs), optimized)
            self._next_review = math.inf if optimized else worth_optimizing


def can_run_natively(op: Op) -> bool:
    """What has no native form is left to Python, which can take any value but give back only data."""
    for inner in Block(ops=[op]).walk():
        if inner.signature.region or not all(_is_data(each) for each in inner.operands if _is_array(each)):
            return False
        if inner.signature.effect != "view" and not all(map(_is_data, inner.results)):
            return False
        moved = (*inner.operands, *inner.results[:1])
        if inner.name in costs.ACCESSES and len({each.type.dtype for each in moved}) > 1:
            return False
    return not op.regions or costs.compiling([op]) < _LARGEST


def _is_array(value: Value | None) -> bool:
    return value is not None and isinstance(value.type, ArrayType)


def _is_data(value: Value) -> bool:
    type = value.type
    plain = isinstance(type, ArrayType) and not type.dtype.hasobject and type.dtype.kind != "c" and all(type.shape)
    return plain or type == MARKS


def split(program: ProgramFacts, block: Block) -> Iterator[Op | Region]:
    """The block's operations, with each run that native code could speed up as a region."""
    last_use = dataflow.last_uses(block)
    native = [can_run_natively(op) for op in block.ops]
    cost = 0.0
    for position, op in reversed(list(enumerate(block.ops))):
        cost += costs.compiling([op]) if native[position] else 0
        if op.signature.effect == "view":  # it goes with its user, which comes next
            native[position] = native[position + 1]
        elif cost > _LARGEST:
            native[position] = False
        if not native[position]:
            cost = 0
    for is_native, group in itertools.groupby(range(len(native)), native.__getitem__):
        positions = list(group)
        ops = [block.ops[position] for position in positions]
        if is_native and (saving := costs.saving(ops)) > 0:
            made = [value for op in ops for value in op.results if value.constant is None]
            region = Region(program, ops, [value for value in made if last_use.get(value, 0) > positions[-1]])
            if saving > 2 * region.entry_cost:
                yield region
                continue
        yield from ops


def of_loop(program: ProgramFacts, op: Op, nested: bool) -> Region | None:
    """A region for a loop alone. That of a `while` loop can be entered before any iteration."""
    if not can_run_natively(op) or (saving := costs.saving([op])) <= 0:
        return None
    if costs.trips(op) is not None and (not nested or saving < _LONG_LOOP):
        return None
    if op.name == "while":
        op = Op(op.name, list(op.regions[0].arguments), op.results, op.site, regions=op.regions)
    return Region(program, [op], op.results)
