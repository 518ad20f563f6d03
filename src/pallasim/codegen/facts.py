"""What both tiers need to know of a program."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from pallasim.codegen import dataflow
from pallasim.codegen.costs import Costs
from pallasim.ir import Allocation, Block, Kernel, Op, Value

# What each operation does in Python: a function of the thread, the site, the operands and the attributes.
Operations = Mapping[str, Callable[..., Any]]
# From operations, their inputs and their outputs, to a function of the thread and those inputs.
Compile = Callable[[list[Op], list[Value], list[Value]], Callable[..., Any]]


class ProgramFacts:
    def __init__(self, kernel: Kernel, body: Block, operations: Operations, fragment: Compile, costs: Costs) -> None:
        self.body = body
        self.operations = operations
        self.fragment = fragment
        self.name = kernel.name
        self.costs = costs
        self._aliased = frozenset().union(*kernel.alias_pairs)
        self.writable = kernel.written.union(self._aliased, *map(self.written_by, body.walk()))

    @cached_property
    def fused(self) -> set[Op]:
        return dataflow.indexing_without_view(self.body)

    @cached_property
    def uncopied(self) -> set[Value]:
        return dataflow.loads_without_copy(self.body, self.writable)

    def written_by(self, op: Op) -> frozenset[Allocation]:
        roots = frozenset(root for ref in op.named(*op.signature.writes) for root in ref.roots)
        return roots | self._aliased if roots & self._aliased else roots
