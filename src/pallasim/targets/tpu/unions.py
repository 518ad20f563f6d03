"""The members of a `pl.RefUnion`: the group that was written last holds the memory, and the others hold garbage."""

from collections.abc import Callable
from typing import Any

from pallasim.findings import Finding, Location
from pallasim.ir import Allocation
from pallasim.machine import access
from pallasim.machine.views import View
from pallasim.targets.tpu.cores import Core


def _use_member(
    core: Core, site: Location, ref: View, peer: Core | None, *others: View, member: Allocation, writes: bool
) -> None:
    """`others` are the members of the other groups."""
    if ref.buffer.key is not member or not ref.size:
        return
    holder = peer or core
    # For each member that holds data, or did until it was overwritten: the line and the member that overwrote it.
    spoiled: dict[Allocation, tuple[Location, str] | None] = holder.units.setdefault("union members", {})
    if not writes:
        if (cause := spoiled.get(member)) and not ref.buffer.has_written(ref):
            core.machine.report(_overwritten(site, ref, *cause), core)
        return
    spoiled[member] = None
    for other in others:
        view = holder.view_of(other.buffer.key)
        buffer = view.buffer
        if buffer.in_flight or (buffer.shared and spoiled.get(buffer.key) is None):
            access.occupy(core, site, view, f"writes `{member.name}`, which shares memory with `{buffer.name}`")
        buffer.forget()
        spoiled[buffer.key] = site, member.name


def _overwritten(site: Location, ref: View, write: Location, name: str) -> Finding:
    return Finding(
        kind="broken-contract",
        code="union-member-overwritten",
        message=f"`{ref.buffer.name}` is read, but `{name}` of the same `RefUnion` was written last",
        locations=(site.labelled(f"reads {ref}"), write.labelled(f"writes `{name}`")),
        notes=("how the members of a union overlap is the compiler's choice, so this reads garbage",),
        help="read data through the ref that wrote it, before another group is written, or put both refs in one group",
    )


OPERATIONS: dict[str, Callable[..., Any]] = {"use_member": _use_member}
