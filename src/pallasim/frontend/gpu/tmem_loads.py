"""Follows the values that are loaded from TMEM to the operations that need them."""

from collections.abc import Iterable, Iterator, Sequence, Set

from pallasim.frontend.gpu.notes import note
from pallasim.ir import Block, Op, Value
from pallasim.ir.dialects.gpu import LoadedPart
from pallasim.ir.nodes import insert_before
from pallasim.ir.solver import propagate


def mark_uses(body: Block) -> None:
    loads = [op for op in body.walk() if op.name == "tmem_load"]
    parts = _parts_needed(body, loads)
    loops = [op for op in body.walk() if op.name in ("for", "while")]
    in_loops = {part.number for op in loops for value in op.regions[-1].results for part in parts.get(value, ())}
    for number, load in enumerate(loads):
        load.attributes |= {"number": number, "carried": number in in_loops}

    def notes(op: Op) -> Iterator[Op]:
        if op.name == "tmem_store":
            op.attributes["computed_from"] = frozenset(parts.get(op.operands[1], ()))
        if numbers := {part.number for value in _consumed(op) for part in parts.get(value, ())}:
            yield note(op, "use_loaded", numbers=tuple(sorted(numbers)))

    insert_before(body, notes)


def _consumed(op: Op) -> Sequence[Value]:
    """The operands that must have arrived before the operation has its effect."""
    if op.name in ("for", "while"):
        return op.named("lower", "upper") if op.name == "for" else op.regions[0].results
    return () if op.signature.removable else op.operands


def _parts_needed(body: Block, loads: list[Op]) -> dict[Value, set[LoadedPart]]:
    def transfer(op: Op, result: Value, parts: Set[LoadedPart]) -> Iterable[LoadedPart]:
        if op.name == "slice":
            return (_sliced(part, op, loads[part.number]) for part in parts)
        return parts if op.signature.removable else ()

    return propagate(body.ops, {load.result: [LoadedPart(number)] for number, load in enumerate(loads)}, transfer)


def _sliced(part: LoadedPart, op: Op, load: Op) -> LoadedPart:
    if part.key != () or op.operands[0].type.shape != load.result.type.shape:
        return LoadedPart(part.number, None)
    return LoadedPart(part.number, tuple((each.start, each.stop, each.step) for each in op.attributes["key"]))
