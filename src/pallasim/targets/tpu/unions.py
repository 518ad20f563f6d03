"""The members of a `pl.RefUnion`: the group that was written last holds the memory, and the others hold garbage."""

from functools import partial

from pallasim.findings import Finding, Location
from pallasim.ir import Allocation, Op
from pallasim.machine.views import View
from pallasim.targets.expander import Expander
from pallasim.targets.memory import ChipThread


def _expand(ex: Expander, op: Op) -> None:
    ex.call(partial(_use_member, **op.attributes), *op.operands)
    if op.attributes["writes"] and any(map(ex.is_tracked, op.operands[2:])):
        ex.log("overwrite_members", *op.operands, detailed=True, member=op.attributes["member"])


def _use_member(
    core: ChipThread, site: Location, ref: View, peer: int | None, *others: View, member: Allocation, writes: bool
) -> None:
    """`others` are the members of the other groups."""
    if ref.buffer.key is not member or not ref.size:
        return
    place = core.place if peer is None else core.job.layout.places[peer]
    for other in others if writes else ():
        core.buffers.view_of(other.buffer.key, place).buffer.forget()
    # For each member that holds data, or did until it was overwritten: the line and the member that overwrote it.
    spoiled: dict[Allocation, tuple[Location, str] | None] = core.buffers.notes.setdefault(("unions", place), {})
    if writes:
        spoiled |= {member: None, **dict.fromkeys((other.buffer.key for other in others), (site, member.name))}
    elif (cause := spoiled.get(member)) and not ref.buffer.has_written(ref):
        core.machine.report(_overwritten(site, ref, *cause), core)


def _overwritten(site: Location, ref: View, write: Location, name: str) -> Finding:
    return Finding(
        kind="broken-contract",
        code="union-member-overwritten",
        message=f"`{ref.buffer.name}` is read, but `{name}` of the same `RefUnion` was written last",
        locations=(site.labelled(f"reads {ref}"), write.labelled(f"writes `{name}`")),
        notes=("how the members of a union overlap is the compiler's choice, so this reads garbage",),
        help="read data through the ref that wrote it, before another group is written, or put both refs in one group",
    )


EXPANSIONS = {"use_member": _expand}
