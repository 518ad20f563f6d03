"""Works out the marks of a value from those of the values that it was computed from.

A tree is a run of pure operations of which only the last has a result that others use. One test of its leaves' marks
skips it, and only while they hold garbage are its rules applied, here in Python, whichever tier computes the values.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from pallasim.codegen.facts import Compile
from pallasim.findings import Location
from pallasim.garbage import rules
from pallasim.garbage.marks import CLEAN, MaybeMarks, marks_of, without_repeats
from pallasim.garbage.step import Step
from pallasim.ir import Op, Value
from pallasim.machine.threads import Thread


class Tree:
    """Called with the marks of `marked` and then the values of `leaves`."""

    def __init__(self, ops: list[Op], holds_garbage: Callable[[Value], bool], compile: Compile) -> None:
        self.ops = ops
        self._compile = compile
        self._reachable = {op: [*map(holds_garbage, op.operands)] for op in ops}
        inner = {value for op in ops for value in op.results}
        self.marked = [*{each: None for op in ops for each in op.operands if each not in inner and holds_garbage(each)}]
        # Native code keeps no value in the middle of a chain, so those that a rule asks for are computed again.
        needed = {each: None for op in ops for each in op.operands if rules.needs_value(op.name, holds_garbage(each))}
        self._recomputed: list[Op] = []
        for op in reversed(ops):
            if not needed.keys().isdisjoint(op.results):
                self._recomputed.append(op)
                needed.update(dict.fromkeys(op.operands))
        self._recomputed.reverse()
        self.leaves = [each for each in needed if each not in inner and each.constant is None]

    @cached_property
    def _recompute(self) -> Callable[..., Any]:
        return self._compile(self._recomputed, self.leaves, [op.result for op in self._recomputed])

    @cached_property
    def _rules(self) -> list[tuple[Op, Any, list[Any], list[Any]]]:
        return [
            (
                op,
                rules.rule_for(op.name, op.signature.effect == "elementwise", op.attributes),
                [each.type for each in op.operands],
                [each.type for each in op.results],
            )
            for op in self.ops
        ]

    def __call__(self, thread: Thread, site: Location, *given: Any) -> Sequence[MaybeMarks]:
        codes = {value: marks.codes for value, marks in zip(self.marked, given, strict=False) if marks}
        leaves = dict(zip(self.leaves, given[len(self.marked) :], strict=True))

        @cache
        def recomputed() -> dict[Value, Any]:
            results = self._recompute(thread, *leaves.values())
            return dict(zip((op.result for op in self._recomputed), results, strict=True))

        def value_of(value: Value) -> np.ndarray:
            known = value.constant if value.constant is not None else leaves.get(value)
            return np.asarray(recomputed()[value] if known is None else known, value.type.dtype)

        for op, rule, operands, results in self._rules:
            if not codes.keys().isdisjoint(op.operands):
                step = Step(
                    thread.machine.garbage.trails,
                    op.site,
                    [codes.get(each, CLEAN) for each in op.operands],
                    lambda position, op=op: value_of(op.operands[position]),  # type: ignore[misc]
                    operands,
                    results,
                    self._reachable[op],
                    op.attributes,
                )
                found = rule(step)
                for result, each in zip(op.results, found if isinstance(found, list) else [found], strict=True):
                    if (each := without_repeats(np.asarray(each))).any():
                        codes[result] = each
        return [marks_of(codes.get(result, CLEAN)) for result in self.ops[-1].results]
