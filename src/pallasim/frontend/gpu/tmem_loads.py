"""Follows the values that are loaded from TMEM to the operations that need them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from pallasim.frontend.gpu.notes import note
from pallasim.ir import Block, Op, Value
from pallasim.ir.dialects.gpu import LoadedPart
from pallasim.ir.nodes import carried, insert_before

Parts = dict[Value, set[LoadedPart]]


def mark_uses(body: Block) -> None:
    loads = [op for op in body.walk() if op.name == "tmem_load"]
    parts = _parts_needed(body, loads)
    loops = [op for op in body.walk() if op.name in ("for", "while")]
    in_loops = {part.number for op in loops for value in op.regions[-1].results for part in parts[value]}
    for number, load in enumerate(loads):
        load.attributes |= {"number": number, "carried": number in in_loops}

    def notes(op: Op) -> Iterator[Op]:
        if op.name == "tmem_store":
            op.attributes["computed_from"] = frozenset(parts[op.operands[1]])
        if numbers := {part.number for value in _consumed(op) for part in parts[value]}:
            yield note(op, "use_loaded", numbers=tuple(sorted(numbers)))

    insert_before(body, notes)


def _consumed(op: Op) -> Sequence[Value]:
    """The operands that must have arrived before the operation has its effect."""
    if op.name in ("for", "while"):
        return op.named("lower", "upper") if op.name == "for" else op.regions[0].results
    return () if op.signature.removable else op.operands


def _parts_needed(body: Block, loads: list[Op]) -> Parts:
    parts: Parts = defaultdict(set, {load.result: {LoadedPart(number)} for number, load in enumerate(loads)})
    changed = bool(loads)
    while changed:
        changed = False
        for op in body.walk():
            for source, target in _flows(op):
                found = parts[source]
                if op.name == "slice":
                    found = {_sliced(part, op, loads[part.number]) for part in found}
                if not found <= parts[target]:
                    parts[target] |= found
                    changed = True
    return parts


def _sliced(part: LoadedPart, op: Op, load: Op) -> LoadedPart:
    if part.key != () or op.operands[0].type.shape != load.result.type.shape:
        return LoadedPart(part.number, None)
    return LoadedPart(part.number, tuple((each.start, each.stop, each.step) for each in op.attributes["key"]))


def _flows(op: Op) -> Iterator[tuple[Value, Value]]:
    """Each pair of a value and one that is computed from it."""
    if op.signature.removable:
        yield from ((operand, result) for operand in op.operands for result in op.results)
    elif op.name in ("switch", "for", "while"):
        for arriving, places in carried(op):
            yield from itertools.product(arriving, places)
