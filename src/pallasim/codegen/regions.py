"""Finds the parts of a program that could run as native code, and decides when compiling one pays.

A region is a run of operations that never wait: arithmetic, views, loads, stores, and control flow around these.
It starts in Python and adds up the time that native code would have saved. It is compiled once that covers the cost,
counting a loop's iterations before they run, so the time lost to either tier stays in proportion to the other's.
"""

from __future__ import annotations

import itertools
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from pallasim.codegen import costs, dataflow
from pallasim.ir import MARKS, ArrayType, Block, Op, RefType, Value
from pallasim.machine.machine import Machine
from pallasim.machine.threads import Thread

if TYPE_CHECKING:
    from pallasim.codegen.program import Analysis

# A kernel that is launched again tends to be launched often, so compiling may then run ahead of the time saved.
_EXPECTED_REUSE = 6
_LARGEST_ADVANCE = 80e6  # nanoseconds
OPTIMIZE_AFTER = 200  # times the cost of compiling, in time saved
# Nothing can interrupt LLVM, so these bound the cost of compiling one region.
_LARGEST, _LARGEST_OPTIMIZED = 400e6, 50e6
_LONG_LOOP = 1e6  # a loop inside a region is also one itself if a single pass could save this much

# Besides arithmetic: what native code either does itself or can leave to Python without the thread ever waiting.
_VIEWS = ["index", "mask_ref", "reshape_ref", "pad_ref", "transpose_ref", "bitcast_ref"]
_CORE = frozenset(["for", "while", "switch", "load", "store", "mark", *_VIEWS])
_OF_TARGETS = frozenset(["multiple_of", "assert", "print", "store_add", "claim"])


class Region:
    def __init__(self, program: Analysis, ops: list[Op], outputs: list[Value]) -> None:
        self.program = program
        self.ops = ops
        self.inputs = dataflow.free_values(ops)
        self.outputs = outputs
        self.entry_cost = costs.entering([*self.inputs, *outputs])
        self._saved = self._cost = self._next_review = 0.0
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
        self._saved += saving
        if self._saved > self._next_review:
            self._review(thread.machine)
        return self._compiled and self._compiled.run(thread, inputs)

    def _review(self, machine: Machine) -> None:
        if self._first_run is None:
            self._first_run, self._cost = weakref.ref(machine), costs.STARTING_LLVM + costs.compiling(self.ops)
            self._next_review = max(self._cost / _EXPECTED_REUSE, self._cost - _LARGEST_ADVANCE)
        relaunched = machine.settings.visible and machine is not self._first_run()
        loading = costs.LOADING_LLVM * ("llvmlite.binding" not in sys.modules)
        if self._saved > (self._next_review if relaunched else self._cost + loading):
            from pallasim.codegen.native.compiled import CompiledRegion  # loads LLVM

            worth_optimizing = self._cost * OPTIMIZE_AFTER if self._cost < _LARGEST_OPTIMIZED else math.inf
            optimized = self._saved > worth_optimizing
            self._compiled = CompiledRegion(self, optimized)
            self._next_review = math.inf if optimized else worth_optimizing


def can_run_natively(program: Analysis, op: Op) -> bool:
    for inner in Block(ops=[op]).walk():
        if inner.signature.effect in ("pure", "elementwise"):
            if any(each and isinstance(each.type, RefType) for each in inner.operands):
                return False
        elif inner.name not in (_OF_TARGETS if inner.name in program.operations else _CORE):
            return False
        moved = (*inner.operands, *inner.results[:1])
        if inner.name in costs.ACCESSES and len({each.type.dtype for each in moved}) > 1:
            return False
        operands = filter(None, inner.operands[1:]) if inner.name == "claim" else inner.operands
        if not all(map(_is_data, (*operands, *inner.results))):
            return False
    return not op.regions or costs.compiling([op]) < _LARGEST


def _is_data(value: Value | None) -> bool:
    if value is None or value.type.dtype.hasobject or value.type.dtype.kind == "c" or 0 in value.type.shape:
        return False
    if value.type == MARKS:
        return True
    return isinstance(value.type, RefType) or (isinstance(value.type, ArrayType) and None not in value.type.shape)


def split(program: Analysis, block: Block) -> Iterator[Op | Region]:
    """The block's operations, with each run that native code could speed up as a region."""
    last_use = dataflow.last_uses(block)
    native = [can_run_natively(program, op) for op in block.ops]
    end, cost = len(native), 0.0
    for position, op in reversed(list(enumerate(block.ops))):
        cost += costs.compiling([op]) if native[position] else 0
        # A view that outlives its run is Python's to make.
        if cost > _LARGEST or any(
            isinstance(each.type, RefType) and last_use.get(each, 0) >= end for each in op.results
        ):
            native[position] = False
        if not native[position]:
            end, cost = position, 0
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


def of_loop(program: Analysis, op: Op, nested: bool) -> Region | None:
    """A region for a loop alone. That of a `while` loop can be entered before any iteration."""
    if not can_run_natively(program, op) or (saving := costs.saving([op])) <= 0:
        return None
    if costs.trips(op) is not None and (not nested or saving < _LONG_LOOP):
        return None
    if op.name == "while":
        op = Op(op.name, list(op.regions[0].arguments), op.results, op.site, regions=op.regions)
    return Region(program, [op], op.results)
