"""Copies a program, with marks beside each value that could hold garbage.

Marks are ordinary values of the IR, so loops carry them and both tiers pass them about. They are zero while their
value is clean, and the operations that this pass adds do nothing then.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pallasim.codegen import dataflow
from pallasim.codegen.facts import Compile
from pallasim.codegen.garbage_trees import Tree
from pallasim.garbage.roles import LOOP_CONDITION
from pallasim.ir import MARKS, PREDICATE, Block, Builder, Op, Value
from pallasim.ir.nodes import carried, own_operands
from pallasim.machine import garbage_access

_NONE = Value(MARKS, 0)
_COSTLY = frozenset(["call", "dot", "reduce", "scan"])  # never computed again for a rule's sake


def with_marks(body: Block, reachable: set[Value], compile: Compile) -> Block:
    return _Pass(body, reachable, compile).copied(body)


class _Pass(Builder):
    def __init__(self, body: Block, reachable: set[Value], compile: Compile) -> None:
        self.block = Block()
        self._reachable = reachable
        self._compile = compile
        self._users = Counter(each for op in body.walk() for each in set(op.operands))
        self._users.update(each for block in body.blocks() for each in block.results)
        self._copies: dict[Value, Value] = {}
        self._marks: dict[Value, Value] = {}  # this and the rest are keyed by the original values
        self._trees: dict[Value, list[Op]] = {}  # of the values whose only user has yet to come
        self._decided: dict[tuple[Value, str], Value] = {}

    def copied(
        self, block: Block, arguments: Sequence[Value] = (), results: Sequence[Value] = (), role: str = ""
    ) -> Block:
        """The copy also takes the marks of `arguments` and gives those of `results`. Its result may have a `role`."""
        outer = self.block, self._decided
        self.block, self._decided = Block([*map(self._new, block.arguments)]), dict(self._decided)
        self.block.arguments += self._new_marks(arguments)
        for op in block.ops:
            if not dataflow.is_folded(op):
                self.site, self.scope = op.site, op.scope
                self._op(op)
        self._close_trees()
        self.block.results = [self._decide(each, role) if role else self._copy(each) for each in block.results]
        self.block.results += map(self._marks_of, results)
        copy, (self.block, self._decided) = self.block, outer
        return copy

    def _op(self, op: Op) -> None:
        if op.name == "undefined_unless":
            self._undefined_unless(op)
        elif op.signature.effect in ("pure", "elementwise"):
            self._pure(op)
        elif op.regions:
            self._close_trees()
            self._control(op)
        else:
            if op.signature.effect == "effect":  # after it, a loaded value would have to be a copy
                self._close_trees()
            self._other(op)

    def _pure(self, op: Op) -> None:
        self._append(op, [*map(self._copy, op.operands)])
        if self._reachable.isdisjoint(op.results):
            return
        parts = sorted((self._trees.pop(each) for each in op.operands if each in self._trees), key=len, reverse=True)
        ops = parts[0] if parts else []
        ops += [*(each for part in parts[1:] for each in part), op]
        if op.name in _COSTLY or self._users[op.results[0]] != 1:
            self._close(ops)
        else:
            self._trees[op.result] = ops

    def _close_trees(self) -> None:
        while self._trees:
            self._close(self._trees.popitem()[1])

    def _close(self, ops: list[Op]) -> None:
        tree = Tree(ops, self._reachable.__contains__, self._compile)
        guards, leaves = [*map(self._marks_of, tree.marked)], [*map(self._copy, tree.leaves)]
        marks = self._guarded("garbage_of", tree, guards, leaves, [MARKS] * len(ops[-1].results))
        self._marks.update(zip(ops[-1].results, marks, strict=True))

    def _guarded(
        self, name: str, run: Callable[..., Any], guards: list[Value], others: list[Value], types: Sequence[Any] = ()
    ) -> list[Value]:
        return self.emit(name, [*guards, *others], types, run=run, guards=len(guards))

    def _undefined_unless(self, op: Op) -> None:
        value, valid = op.operands
        self._copies[op.result] = self._copy(value)
        if op.result not in self._reachable:
            return
        marks, copy, axes = [*map(self._marks_of, op.operands)], self._copy(valid), range(len(valid.type.shape))
        invalid = self.arithmetic("not", copy)
        invalid = self.value("reduce", [invalid], PREDICATE, operation="or", axes=tuple(axes)) if axes else invalid
        spoil = partial(garbage_access.undefined_unless, op.attributes["cause"], value.type.dtype)

        def run(thread: Any, site: Any, own: Any, doubt: Any, _: bool, valid: Any) -> Any:
            return [spoil(thread, site, own, doubt, valid)]

        [self._marks[op.result]] = self._guarded("garbage_of", run, [*marks, invalid], [copy], [MARKS])

    def _control(self, op: Op) -> None:
        flows = [flow for flow in carried(op) if flow[1][0] in self._reachable]
        own = len(own_operands(op))
        operands = [self._decide_operand(op, position) for position in range(own)]
        operands += map(self._copy, op.operands[own:])
        regions = []
        for number, region in enumerate(op.regions):
            arguments = [] if op.name == "switch" else [places[1 + number] for _, places in flows]
            if op.name == "while" and not number:
                regions.append(self.copied(region, arguments, role=LOOP_CONDITION))
            else:
                position = number if op.name == "switch" else 0
                regions.append(self.copied(region, arguments, [arriving[position] for arriving, _ in flows]))
        if op.name != "switch":
            operands += [self._marks_of(arriving[-1]) for arriving, _ in flows]
        self._append(op, operands, [places[0] for _, places in flows]).regions = regions

    def _other(self, op: Op) -> None:
        signature, data = op.signature, op.named(*op.signature.data)
        spared = signature.ignores_garbage or op.name == "mask_ref"
        operands = [
            self._copy(each) if spared or each in data else self._decide_operand(op, position)
            for position, each in enumerate(op.operands)
        ]
        marks = [*map(self._marks_of, data)] if not self._reachable.isdisjoint(data) else []
        if op.name in ("store", "store_add"):  # native code makes these, and has them count as clean
            self._append(op, operands)
            self._mark_stored(op, marks)
        elif op.name == "load":
            self._append(op, operands, [each for each in op.results if each in self._reachable])
        else:
            copy = self._append(op, [*operands, *marks], op.results if signature.gives_garbage else ())
            copy.attributes = op.attributes | ({"garbage": len(marks)} if marks else {})

    def _mark_stored(self, op: Op, marks: list[Value]) -> None:
        ref, view = op.operands[0], op.operands[0].definition
        if marks:
            run = garbage_access.mark_stored if op.name == "store" else garbage_access.mark_added
            self._guarded("mark", run, marks, [self._copy(ref)])
        if view and view.name == "mask_ref" and view.operands[1] in self._reachable:
            unmasked, mask = view.operands
            self._guarded("mark", garbage_access.mark_added, [self._marks_of(mask)], [self._copy(unmasked)])

    def _decide_operand(self, op: Op, position: int) -> Value:
        if (value := op.operands[position]) not in self._reachable:
            return self._copy(value)
        return self._decide(value, op.signature.role(position) or f"an operand of `{op.name}`")

    def _decide(self, value: Value, role: str) -> Value:
        if value not in self._reachable:
            return self._copy(value)
        if (value, role) not in self._decided:
            run, guards = partial(_decide, role), [self._marks_of(value)]
            [self._decided[value, role]] = self._guarded("decide", run, guards, [self._copy(value)], [value.type])
        return self._decided[value, role]

    def _append(self, op: Op, operands: list[Value], marked: Sequence[Value] = ()) -> Op:
        """The copy gives the marks of `marked` after its own results."""
        copy = replace(op, operands=operands, results=[*map(self._new, op.results), *self._new_marks(marked)])
        for result in copy.results:
            result.definition = copy
        self.block.ops.append(copy)
        return copy

    def _new(self, value: Value) -> Value:
        self._copies[value] = Value(value.type, roots=value.roots)
        return self._copies[value]

    def _new_marks(self, values: Sequence[Value]) -> list[Value]:
        self._marks.update({value: Value(MARKS) for value in values})
        return [self._marks[value] for value in values]

    def _copy(self, value: Any) -> Any:
        return self._copies.get(value, value)

    def _marks_of(self, value: Value) -> Value:
        if value in self._trees:
            self._close(self._trees.pop(value))
        return self._marks[value] if value in self._reachable else _NONE


def _decide(role: str, thread: Any, site: Any, marks: Any, value: Any) -> list[Any]:
    return [garbage_access.decide(role, thread, site, marks, value)]
