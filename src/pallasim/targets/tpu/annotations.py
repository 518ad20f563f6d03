"""Holds a kernel to what it promises with `pltpu.annotate`, element by element."""

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.machine.buffers import Buffer
from pallasim.machine.views import View
from pallasim.targets.memory import ChipThread


class _LastAccesses:
    """For each element of each buffer, the number of the last access of each kind."""

    def __init__(self, lines: list[Location]) -> None:
        self.lines = lines
        self._tables: dict[tuple[Buffer, object], np.ndarray] = {}

    def numbers(self, view: View, kind: object) -> list[int]:
        if (view.buffer, kind) not in self._tables:
            return []
        table, where = view.locate(self._tables[view.buffer, kind])
        entries = table[where]
        return (np.unique(entries[entries > 0]) - 1).tolist() if entries.any() else []

    def record(self, view: View, kind: object, number: int) -> None:
        if (view.buffer, kind) not in self._tables:
            self._tables[view.buffer, kind] = np.zeros(view.buffer.array.shape, np.int32)
        table, where = view.locate(self._tables[view.buffer, kind])
        table[where] = number + 1


def _report(core: ChipThread, message: str, help: str, *locations: Location) -> None:
    core.machine.report(Finding("broken-contract", "false-annotation", message, locations, help), core)


def _check_no_store(core: ChipThread, site: Location, ref: View, stores: bool) -> None:
    """For a store, or for the annotation. Which comes first does not matter, since the load can move either way."""
    last = core.units.setdefault("no_store", _LastAccesses([]))
    for number in last.numbers(ref, not stores):
        store, promise = (site, last.lines[number]) if stores else (last.lines[number], site)
        _report(
            core,
            f"`{ref.buffer.name}` is annotated `no_store`, and the kernel stores to it",
            "drop `no_store`, annotate only the part that is never stored to, or fill the buffer with a copy",
            store.labelled(f"stores to `{ref.buffer.name}`"),
            promise.labelled("lets the compiler load these elements at any time, and again"),
        )
    if site not in last.lines:
        last.lines.append(site)
    last.record(ref, stores, last.lines.index(site))


def _reorderable_accesses(core: ChipThread, site: Location, lines: tuple[Location, ...]) -> _LastAccesses:
    return _LastAccesses(list(lines))


def _check_order(
    core: ChipThread,
    site: Location,
    last: _LastAccesses,
    ref: View,
    *,
    number: int,
    stores: bool,
    annotated: bool,
    after: frozenset[int],
) -> None:
    """`after` has the loads whose values this access needs, which keeps it behind them."""
    for other_stores, other_annotated in ((True, True), (True, False), (False, True), (False, False)):
        if (stores or other_stores) and (annotated or other_annotated):
            for other in sorted(set(last.numbers(ref, (other_stores, other_annotated))) - after):
                _report(
                    core,
                    f"`no_hazard_no_deps` lets two accesses to the same elements of `{ref.buffer.name}` change places",
                    "use `no_hazard`, which keeps the order, or keep the value in a variable instead of reloading it",
                    site.labelled(f"{'stores' if stores else 'loads'} {ref}"),
                    last.lines[other].labelled(f"this {'store' if other_stores else 'load'} must come first"),
                )
    last.record(ref, (stores, annotated), number)


OPERATIONS = {
    "check_no_store": _check_no_store,
    "reorderable_accesses": _reorderable_accesses,
    "check_order": _check_order,
}
