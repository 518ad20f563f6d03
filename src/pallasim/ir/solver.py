"""Follows facts forwards from values to those that are computed from them, through branches and round loops."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from typing import TypeVar

from pallasim.ir.nodes import Op, Value, carried, own_operands

Fact = TypeVar("Fact", bound=Hashable)


def propagate(
    ops: Sequence[Op],
    sources: Mapping[Value, Iterable[Fact]],
    transfer: Callable[[Op, Value, Set[Fact]], Iterable[Fact]],
) -> dict[Value, set[Fact]]:
    """The facts of each value that has any. `ops` may have regions, and define all of `sources`.

    What a loop carries or a branch yields keeps its facts. For any other operand, `transfer(op, value, facts)` tells
    what its facts give to a value that `op` defines: a result, or an argument of a region. It must treat each fact
    by itself, because it only sees the new ones. So a fact passes each use of a value once at most.
    """
    if not sources:
        return {}
    graph = _Graph(ops)
    known = {value: set(facts) for value, facts in sources.items()}
    fresh = {graph.rank[value]: set(facts) for value, facts in known.items()}
    # Taking values in the program's order lets facts travel together.
    worklist = sorted(fresh)
    while worklist:
        rank = heapq.heappop(worklist)
        facts = fresh.pop(rank)
        for op, targets in graph.uses.get(graph.values[rank], ()):
            for target in targets:
                if new := set(transfer(op, target, facts) if op else facts).difference(known.get(target, ())):
                    known.setdefault(target, set()).update(new)
                    if (rank := graph.rank[target]) in fresh:
                        fresh[rank] |= new
                    else:
                        fresh[rank] = new
                        heapq.heappush(worklist, rank)
    return known


class _Graph:
    def __init__(self, ops: Sequence[Op]) -> None:
        self.values: list[Value] = []  # in the order of their definitions
        # The values that each one leads to, and the operation in between. That is None if it is only carried there.
        self.uses: dict[Value, list[tuple[Op | None, list[Value]]]] = defaultdict(list)
        self._add(ops)
        self.rank = {value: rank for rank, value in enumerate(self.values)}

    def _add(self, ops: Sequence[Op]) -> None:
        for op in ops:
            operands, defined = op.operands, op.results
            if op.regions:
                operands = own_operands(op)
                defined = [*op.results, *(argument for region in op.regions for argument in region.arguments)]
                for arriving, places in carried(op):
                    for value in arriving:
                        self.uses[value].append((None, places))
                for region in op.regions:
                    self.values += region.arguments
                    self._add(region.ops)
            for operand in operands if defined else ():
                self.uses[operand].append((op, defined))
            self.values += op.results
