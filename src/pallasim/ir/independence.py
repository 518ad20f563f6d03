"""Prepares the check that a parallel loop's iterations do not touch what another writes.

Most such loops step through their buffers, and the indices alone show that no two iterations meet. Those cost nothing
at run time. Each access to any other buffer gets a `claim`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pallasim.ir.builder import positions_of
from pallasim.ir.nodes import Block, Op, Value
from pallasim.ir.types import Allocation, HandleType, RefType

_TOUCH_MEMORY = frozenset(["load", "store", "store_add", "fetch_and_add", "dma_start", "gather_start", "scatter_start"])


@dataclass(frozen=True)
class _Span:
    """The integers from `low` to `high`, plus `stride` times the iteration, plus terms that all iterations share."""

    low: int = 0
    high: int = 0
    stride: int = 0
    terms: frozenset[tuple[Any, int]] = frozenset()  # each with its factor

    def plus(self, other: "_Span") -> "_Span":
        factors = dict(self.terms)
        for term, factor in other.terms:
            factors[term] = factors.get(term, 0) + factor
        return _Span(
            self.low + other.low, self.high + other.high, self.stride + other.stride, frozenset(factors.items())
        )

    def times(self, factor: int) -> "_Span":
        low, high = sorted((self.low * factor, self.high * factor))
        return _Span(low, high, self.stride * factor, frozenset((term, own * factor) for term, own in self.terms))


class _Loop:
    def __init__(self, body: Block) -> None:
        self._local: set[Value] = set(body.arguments)
        self._spans: dict[Value, _Span | None] = {body.arguments[0]: _Span(stride=1)}
        for op in body.walk():
            self._local.update(op.results, *(region.arguments for region in op.regions))
            if op.name == "for" and None not in (bounds := [each.constant for each in op.operands[:2]]):
                self._spans[op.regions[0].arguments[0]] = _Span(bounds[0], max(bounds[0], bounds[1] - 1))
            elif len(op.results) == 1 and not op.regions:
                self._spans[op.result] = self._derive(op)

    def span(self, value: Value) -> _Span | None:
        """Holds every element of `value`. None when nothing is known."""
        if isinstance(value.constant, int):
            return _Span(value.constant, value.constant)
        if value in self._local:
            return self._spans.get(value)
        if value.type.shape:
            op = value.definition
            return self._derive(op) if op and op.name in ("iota", "broadcast") else None
        return _Span(terms=frozenset([(value, 1)]))

    def _derive(self, op: Op) -> _Span | None:
        if op.result.type.dtype.name != "int32" or isinstance(op.result.type, RefType):
            return None
        if op.name == "iota":
            return _Span(0, op.result.type.shape[0] - 1)
        if op.signature.effect != "elementwise" and op.name not in ("broadcast", "reshape", "multiple_of"):
            return None
        spans = [span for span in map(self.span, op.operands) if span]
        if len(spans) < len(op.operands):
            return None
        factors = [each.constant for each in op.operands]
        match op.name, spans:
            case "broadcast" | "reshape" | "multiple_of", [only]:
                return only
            case "add" | "sub", [left, right]:
                return left.plus(right if op.name == "add" else right.times(-1))
            case "mul", [left, right] if any(isinstance(each, int) for each in factors):
                return left.times(right.low) if isinstance(factors[1], int) else right.times(left.low)
        if all(each.low == each.high and not each.stride for each in spans):
            return _Span(terms=frozenset([((op.name, *spans), 1)]))
        return None

    def footprint(self, ref: Value) -> tuple[Value, dict[int, _Span | None]]:
        """The ref that `ref` was made from by indexing, and where it lies along that ref's axes."""
        chain = []
        while ref in self._local and ref.definition and ref.definition.name in ("index", "mask_ref"):
            chain.append(ref.definition)
            ref = ref.definition.operands[0]
        starts: dict[int, _Span | None] = dict.fromkeys(range(len(ref.type.shape)), _Span())
        sizes = dict(enumerate(ref.type.shape))  # of the axes that are left
        for op in reversed(chain):
            positions = positions_of(op) if op.name == "index" else []
            for axis, position in zip(list(sizes), positions, strict=False):
                if isinstance(position, Value):
                    offset = self.span(position)
                    del sizes[axis]
                else:
                    offset = self.span(position[0]) if position[2] == 1 else None
                    sizes[axis] = position[1].constant
                starts[axis] = _sum(starts[axis], offset)
            if any(isinstance(each, Value) and each.type.shape for each in positions):
                break  # arrays of indices rearrange the axes, and whatever follows only takes a part
        for axis, size in sizes.items():
            starts[axis] = _sum(starts[axis], None if size is None else _Span(0, size - 1))
        return ref, starts

    def keeps_apart(self, refs: list[Value]) -> bool:
        """Whether, along some axis, each iteration moves all of these further than they reach."""
        bases, footprints = zip(*map(self.footprint, refs), strict=True)
        if len(set(bases)) > 1 or bases[0] in self._local:
            return False
        for axis in footprints[0]:
            spans = [footprint[axis] for footprint in footprints]
            if all(spans) and len({replace(span, low=0, high=0) for span in spans}) == 1:
                reach = max(span.high for span in spans) - min(span.low for span in spans)
                if reach < abs(spans[0].stride):
                    return True
        return False


def _sum(left: _Span | None, right: _Span | None) -> _Span | None:
    return left and right and left.plus(right)


def _accesses(body: Block) -> Iterator[tuple[Op, Value, str]]:
    for op in body.walk():
        # The old value of a swap lies where the swap writes.
        if op.name in _TOUCH_MEMORY and "removable" not in op.attributes:
            adds = op.name in ("store_add", "fetch_and_add") or op.attributes.get("add")
            written = op.named(*op.signature.writes)
            remote = "peer" in op.signature.operands and op.named("peer")
            for ref in filter(None, op.operands):
                if isinstance(ref.type, RefType) and ref.type.holds == "data" and not (remote and ref in written):
                    yield op, ref, "reads" if ref not in written else "updates" if adds else "writes"


def _doubtful_accesses(body: Block) -> list[tuple[Op, Value, str]]:
    loop, accesses = _Loop(body), list(_accesses(body))
    own = {op.attributes["allocation"] for op in body.walk() if op.name == "alloc"}
    doubtful: set[Allocation] = set()
    for root in {root for _, ref, _ in accesses for root in ref.roots} - own:
        refs, kinds = zip(*((ref, kind) for _, ref, kind in accesses if root in ref.roots), strict=True)
        if set(kinds) not in ({"reads"}, {"updates"}) and not loop.keeps_apart(list(refs)):
            doubtful.add(root)
    return [access for access in accesses if not doubtful.isdisjoint(access[1].roots)]


def guard_iterations(loop: Op, index: Value) -> list[Op]:
    """Adds claims to a `for` that counts from zero, and returns what must come before it. Findings show `index`."""
    [body] = loop.regions
    accesses = _doubtful_accesses(body)
    if not accesses:
        return []
    start = Op("claims", [], [], loop.site, {"lines": tuple(op.site for op, _, _ in accesses)})
    start.results = [Value(HandleType("claims"), definition=start)]
    claims: dict[Op, list[Op]] = {}
    for number, (op, ref, kind) in enumerate(accesses):
        operands = [start.result, body.arguments[0], index, ref, op.operands[1] if op.name == "store" else None]
        claims.setdefault(op, []).append(Op("claim", operands, [], op.site, {"kind": kind, "number": number}))
    for block in body.blocks():
        block.ops = [each for op in block.ops for each in (*claims.get(op, ()), op)]
    return [start]
