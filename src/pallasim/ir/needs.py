"""Works backwards from operations that must run to the values, and the contents of buffers, that they need.

An operation needs its addresses, counts and conditions in order to run. It needs its data only if something needs what
it makes of them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pallasim.findings import Location
from pallasim.ir.builder import constant
from pallasim.ir.nodes import Block, Op, Value, carried, own_operands
from pallasim.ir.types import Allocation, ArrayType

# These compute with what others have left in a unit of the core.
_FED_BY = {"prng_bits": "prng_seed", "mxu_multiply": "mxu_push", "mxu_pop": "mxu_multiply"}


class Sources:
    """Where each value of some programs comes from. `aliases` are pairs of allocations that share their memory."""

    def __init__(self, bodies: Sequence[Block], aliases: Iterable[tuple[Allocation, Allocation]] = ()) -> None:
        self.ops = [op for body in bodies for op in body.walk()]
        self.parents = {inner: op for op in self.ops for region in op.regions for inner in region.ops}
        self.aliases = {one: other for pair in aliases for one, other in (pair, pair[::-1])}
        self.makers = {value: op for op in self.ops for value in op.results}
        self.makers |= {value: op for op in self.ops for region in op.regions for value in region.arguments}
        self.carried_with: dict[Value, list[Value]] = {}
        self.writers: dict[Allocation, list[Op]] = defaultdict(list)
        for op in self.ops:
            for arriving, places in carried(op) if op.regions else ():
                self.carried_with |= dict.fromkeys(places, arriving + places)
            made = op.results if "allocation" in op.attributes else ()
            for root in _roots([*op.named(*op.signature.writes), *made]):
                self.writers[root].append(op)


class Needs:
    """Each thing that is needed has the line of the first operation that could not run without it."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.values: dict[Value, Location] = {}
        self.contents: dict[Allocation, Location] = {}
        self.running: set[Op] = set()
        self._computing: set[Op] = set()

    def run(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self._follow(partial(self._run, op), op.site)

    def add_values(self, values: Iterable[Value], why: Location) -> None:
        self._follow(lambda _: [partial(self._value, each) for each in values], why)

    def add_contents(self, allocations: Iterable[Allocation], why: Location) -> None:
        self._follow(lambda _: [partial(self._contents, each) for each in allocations], why)

    def _follow(self, first: Callable[[Location], Any], why: Location) -> None:
        """Each step gives the next ones, since chains of values are longer than Python's stack."""
        steps = [first]
        while steps:
            steps += steps.pop()(why)

    def _value(self, value: Value, why: Location) -> list[Any]:
        if value in self.values or value.constant is not None:
            return []
        self.values[value] = why
        if (op := self.sources.makers.get(value)) is None:
            return []
        if op.regions:
            return [partial(self._run, op), *self._values(self.sources.carried_with.get(value, ()))]
        if op.signature.removable:
            return self._values(op.operands)
        computes = isinstance(value.type, ArrayType) and op.name != "launch"  # what a launch needs, its kernel says
        return [partial(self._compute if computes else self._run, op)]

    def _values(self, values: Iterable[Value | None]) -> list[Any]:
        return [partial(self._value, each) for each in values if each]

    def _run(self, op: Op, why: Location) -> list[Any]:
        if op in self.running:
            return []
        self.running.add(op)
        parent = [partial(self._run, self.sources.parents[op])] if op in self.sources.parents else []
        if op.regions:
            return [*parent, *self._values([*own_operands(op), *(op.regions[0].results if op.name == "while" else ())])]
        data = _data_of(op)
        operands = [each for position, each in enumerate(op.operands) if position not in data]
        tables = _roots(op.named("indices")) if op.name in ("gather_start", "scatter_start") else ()
        return [*parent, *self._values(operands), *(partial(self._contents, each) for each in tables)]

    def _compute(self, op: Op, why: Location) -> list[Any]:
        if op in self._computing:
            return []
        self._computing.add(op)
        feeders = [each for each in self.sources.ops if each.name == _FED_BY[op.name]] if op.name in _FED_BY else ()
        return [
            partial(self._run, op),
            *self._values(op.operands),
            *(partial(self._contents, root) for root in _roots([*op.operands, *op.results])),
            *(partial(self._compute, each) for each in feeders),
        ]

    def _contents(self, allocation: Allocation, why: Location) -> list[Any]:
        if allocation in self.contents:
            return []
        self.contents[allocation] = why
        alias = partial(self._contents, self.sources.aliases.get(allocation, allocation))
        return [alias, *(partial(self._compute, op) for op in self.sources.writers.get(allocation, ()))]

    def drop_the_rest(self, body: Block) -> None:
        """Leaves only what is needed. Data that is not becomes zeros, and loops and branches stop carrying it."""
        body.ops = [op for op in body.ops if op in self.running or any(map(self.values.__contains__, op.results))]
        for op in body.ops:
            if op.regions:
                self._stop_carrying(op)
            op.operands = [self._kept(each) for each in op.operands]
            for region in op.regions:
                self.drop_the_rest(region)

    def _kept(self, value: Value | None) -> Value | None:
        if value is None or value in self.values or value.constant is not None:
            return value
        zero = constant(0, value.type.dtype)
        return Value(value.type, np.broadcast_to(zero.constant, value.type.shape).view()) if value.type.shape else zero

    def _stop_carrying(self, op: Op) -> None:
        wanted = [result in self.values for result in op.results]

        def thinned(values: list[Any]) -> list[Any]:
            own = len(values) - len(wanted)
            return [each for each, kept in zip(values, [True] * own + wanted, strict=True) if kept]

        for region in op.regions[op.name == "while" :]:
            region.results = thinned(region.results)
        if op.name != "switch":
            op.operands = thinned(op.operands)
            for region in op.regions:
                region.arguments = thinned(region.arguments)
        op.results = thinned(op.results)


def _data_of(op: Op) -> set[int]:
    """The positions of the operands that it only stores or computes with."""
    names = {"prng_seed": ("seeds",), "claim": ("value",)}.get(op.name, op.signature.data)
    positions = (at for name in names for at in range(len(op.operands))[op.signature.span(name)])
    return {at for at in positions if op.operands[at] and isinstance(op.operands[at].type, ArrayType)}


def _roots(values: Iterable[Value | None]) -> list[Allocation]:
    return [root for value in values if value for root in value.roots]
