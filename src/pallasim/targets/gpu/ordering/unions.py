"""Checks that what is written through one member of a `RefUnion` is read through that one, as its docstring demands."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.ir.dialects.gpu import UnionMember
from pallasim.machine.machine import unsupported
from pallasim.machine.views import View
from pallasim.targets.gpu.ordering.blocks import ClockedGpuThread

# Each member with a line that writes through it. An element holds its latest writer's place here, counted from 1.
Writers = Sequence[tuple[UnionMember, Location]]


def _note_member(
    thread: ClockedGpuThread,
    site: Location,
    view: View,
    member: UnionMember,
    writer: int,
    writers: Writers,
    paired: bool,
) -> None:
    for each in [block.counterpart(view) for block in thread.block.acted_for(paired)] if paired else [view]:
        buffer: Any = each.buffer
        if buffer.writers is None:
            buffer.writers = np.zeros(buffer.array.shape, np.min_scalar_type(len(writers)))
        table, index = each.locate(buffer.writers)
        if writer:
            table[index] = writer
        elif (found := table[index]).size:
            lowest, highest = found.min(), found.max()
            for place in filter(None, [lowest] if lowest == highest else np.unique(found)):
                written, store = writers[place - 1]
                _check_read(thread, site, member, written, store, buffer.name)


def _check_read(
    thread: ClockedGpuThread, site: Location, member: UnionMember, written: UnionMember, store: Location, name: str
) -> None:
    if written.place == member.place:
        return
    finding = Finding(
        kind="broken-contract",
        code="union-member-mismatch",
        message=f"`{name}` is read through one member, and was last written through another",
        locations=(site.labelled("reads through one member"), store.labelled("writes through another")),
        notes=("JAX does not promise where a member lies in its union",),
        severity="warning",
        help="finish with one group of members before the next is written, or give each a buffer of its own",
    )
    thread.analysis.report(finding, thread)
    if written.order != member.order:
        what = "the values that a member of a `RefUnion` gets from one with another tiling, swizzle or layout"
        thread.analysis.halt(unsupported(site, what, "read the data through the member that wrote it"), thread)


CHECKS = {"note_member": _note_member}
