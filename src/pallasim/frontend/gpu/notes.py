"""Puts operations that only serve a check beside the accesses that could fail it, and beside no others."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pallasim.findings import Location
from pallasim.ir import Allocation, Block, Op, Value
from pallasim.ir.dialects.gpu import ASYNCHRONOUS, UnionMember
from pallasim.ir.nodes import insert_before

# The lowering ends these with a barrier among the lanes, or they do not pass until all lanes have come.
_JOIN_LANES = ("commit_smem", "barrier_arrive", "named_barrier", "enter_scope", "wait_copies", "semaphore_wait")


def note(beside: Op, name: str, *operands: Value, **attributes: Any) -> Op:
    return Op(name, list(operands), [], beside.site, attributes, scope=beside.scope)


def _refs(op: Op) -> list[Value]:
    """Those whose memory the operation touches."""
    touches = op.signature.effect in ("read", "effect") and op.name != "free" and not op.name.startswith("note_")
    return [operand for operand in op.operands if operand and operand.roots] if touches else []


def _roots(body: Block, names: Iterable[str], aliases: Sequence[set[Allocation]]) -> set[Allocation]:
    """The buffers that these operations touch, under all their names."""
    roots = {root for op in body.walk() if op.name in names for ref in _refs(op) for root in ref.roots}
    return roots.union(*(pair for pair in aliases if pair & roots))


def note_unfenced(body: Block, aliases: Sequence[set[Allocation]]) -> None:
    """Only where an engine uses the same buffer can a load or a store lack a fence."""
    used = _roots(body, ASYNCHRONOUS, aliases)
    refills = [op for op in body.walk() if op.attributes.get("by_hand")]
    refilled = {root for op in refills for ref in op.named("target") for root in ref.roots}

    def notes(op: Op) -> Iterator[Op]:
        if op.name in ("load", "store", "atomic"):
            ref, writes = op.operands[0], op.name != "load"
            spaces = {root.type.space for root in ref.roots & (used if writes else refilled)}
            if "smem" in spaces:
                yield note(op, "note_access", ref, writes=writes)
            elif "gmem" in spaces:
                yield note(op, "note_gmem_store", ref, atomic=op.name == "atomic")

    insert_before(body, notes)


def note_lanes(body: Block, aliases: Sequence[set[Allocation]]) -> None:
    stored = {root for root in _roots(body, ["store"], aliases) if root.type.space != "regs"}
    noted = stored & _roots(body, ["load"], aliases)
    if any(op.name == "semaphore_signal" for op in body.walk()):
        noted |= {root for root in stored if root.type.space == "gmem"}

    def notes(op: Op) -> Iterator[Op]:
        if op.name in ("load", "store") and op.operands[0].roots & noted:
            yield note(op, "note_lanes_access", op.operands[0], writes=op.name == "store")
        elif op.name == "semaphore_signal":
            yield note(op, "check_lanes_done")
        elif op.name in _JOIN_LANES:
            yield note(op, "lanes_meet")

    if noted:
        insert_before(body, notes)


def note_inputs(body: Block, inputs: set[Allocation]) -> None:
    if any(op.name == "wait_for_last_launch" for op in body.walk()):
        insert_before(body, lambda op: [note(op, "note_input", ref) for ref in _refs(op) if ref.roots & inputs])


def note_members(body: Block, members: Mapping[Value, UnionMember]) -> None:
    writers: list[tuple[UnionMember, Location]] = []

    def member_of(ref: Value) -> UnionMember | None:
        while ref not in members and ref.definition and ref.definition.signature.effect == "view":
            ref = next(operand for operand in ref.definition.operands if operand.roots)
        return members.get(ref)

    def notes(op: Op) -> Iterator[Op]:
        written = op.named(*op.signature.writes)
        for ref in sorted(_refs(op), key=written.__contains__):
            if member := member_of(ref):
                if ref in written:
                    writers.append((member, op.site))
                writer, paired = len(writers) * (ref in written), op.attributes.get("paired", False)
                yield note(op, "note_member", ref, member=member, writer=writer, writers=writers, paired=paired)

    if members:
        insert_before(body, notes)
