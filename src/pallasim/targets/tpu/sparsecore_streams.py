"""The copies that only a SparseCore has: gathers and scatters of rows, and pushes without a semaphore."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from pallasim.dtypes import raw_bits
from pallasim.findings import Finding, Location
from pallasim.machine import access
from pallasim.machine.garbage_access import decide, marks_in
from pallasim.machine.semaphores import Semaphore
from pallasim.machine.shadow import IN_FLIGHT, READ, WRITE
from pallasim.machine.views import MappedView, StridedView, View
from pallasim.targets.tpu.cores import Core


class _Rows(MappedView):
    """Whole rows of a strided view, all in range. It costs by the row, where any other gather costs by the element."""

    outside = None
    splits_elements = False

    def __init__(self, parent: StridedView, rows: np.ndarray) -> None:
        super().__init__(parent, (rows, ...))
        self._rows = rows

    @cached_property
    def _distinct(self) -> np.ndarray:
        return np.unique(self._rows)

    def read(self) -> np.ndarray:
        return self.parent.array[self._rows]

    def write(self, value: Any) -> None:
        self.parent.array[self._rows] = value

    def add(self, value: Any) -> None:
        if self._distinct.size == self._rows.size:
            self.parent.array[self._rows] += value
        else:
            np.add.at(self.parent.array, self._rows, value)

    def locate(self, shadow: np.ndarray) -> tuple[np.ndarray, Any]:
        return self.parent.over(shadow), self._distinct


def _rows(view: View, rows: np.ndarray) -> View:
    return _Rows(view, rows) if type(view) is StridedView else view.checked((rows, ...))


def _indirect_start(
    core: Core,
    site: Location,
    source: View,
    target: View,
    indices: View | np.ndarray,
    semaphore: View,
    *,
    gathers: bool,
    add: bool,
    ignored: int | None,
) -> None:
    """The semaphore counts the bytes of the side in the subcore's own VMEM, ignored rows included."""
    table, local = (source, target) if gathers else (target, source)
    arrived, size = access.element(core, site, semaphore), local.byte_count
    if indices.shape[0] != local.shape[0]:
        core.machine.halt(_count_mismatch(site, indices.shape[0], local), core)
    accesses = []
    if size:
        rows = indices
        if isinstance(rows, View):
            accesses.append(access.begin(core, site, rows, READ, "copy", arrived))
            marks = marks_in(core, site, rows, "copy")
            rows = access.fetch(core, site, rows, "copy")
            rows = decide("an address", core, site, marks, rows) if marks else rows
        wanted = np.ones(rows.shape, np.bool_) if ignored is None else rows != ignored
        stray = wanted & ((rows < 0) | (rows >= table.shape[0]))
        if stray.any():
            core.machine.report(_stray_index(site, table, indices, rows, stray, gathers), core)
            core.machine.garbage.missed.update(() if gathers else [table.buffer.name])
            # A gather still fills its rows, so that one fault is not followed by reads of garbage.
            rows, wanted = rows.clip(0, table.shape[0] - 1), wanted if gathers else wanted & ~stray
        if not wanted.all():
            local = _rows(local, wanted.nonzero()[0])
        picked = _rows(table, rows[wanted])
        source, target = (picked, local) if gathers else (local, picked)
        accesses += access.copy(core, site, source, target, arrived, arrived, add=add)
        if not gathers and not add and (row := _contested_row(rows[wanted], picked, local)) is not None:
            core.machine.report(_repeated_row(site, table, row), core)
    arrived.signal(core, site, size if arrived.counts_bytes else 1, accesses)


def _contested_row(rows: np.ndarray, written: View, source: View) -> int | None:
    """A row to which a scatter has sent two different values, of which one is now missing."""
    if len(set(rows.tolist())) == rows.size:
        return None
    lost = (raw_bits(written.read()) != raw_bits(source.read())).reshape(rows.size, -1).any(1)
    return int(rows[lost.argmax()]) if lost.any() else None


def _repeated_row(site: Location, table: View, row: int) -> Finding:
    return Finding(
        kind="data-race",
        code="scatter-repeats-row",
        message=f"this copy sends different values to one row of `{table}`, and either can come last",
        locations=(site.labelled(f"names row {row} more than once"),),
        severity="warning",
        help="make the indices distinct, use `add=True`, or drop rows with the `ignored_value` of `plsc.Indices`",
    )


def _stray_index(
    site: Location, table: View, indices: View | np.ndarray, rows: np.ndarray, stray: np.ndarray, gathers: bool
) -> Finding:
    position, count = int(stray.argmax()), np.count_nonzero(stray)
    holder = f"`{indices}`" if isinstance(indices, View) else "the indices"
    return Finding(
        kind="out-of-bounds",
        code="copy-out-of-bounds",
        message=f"this {'gather reads' if gathers else 'scatter writes'} row {rows[position]} of `{table}`, "
        f"which has {table.shape[0]} rows",
        locations=(site.labelled(f"element {position} of {holder} is {rows[position]}"),),
        notes=(f"{count} of its {rows.size} indices are out of range",) if count > 1 else (),
        help="keep the indices in range, or mark padding with `plsc.Indices(indices, ignored_value=...)`",
    )


def _count_mismatch(site: Location, count: int, local: View) -> Finding:
    return Finding(
        kind="illegal",
        code="sc-gather-index-count",
        message=f"this copy has {count} indices for the {local.shape[0]} rows of `{local}`",
        locations=(site.labelled("needs one index for each row"),),
        help="slice the indices and the rows to the same length",
    )


class _Unfenced:
    """Takes the place of the semaphore of a scatter's write that no wait can prove done any more."""

    def __init__(self, semaphore: Semaphore, site: Location) -> None:
        self._semaphore = semaphore
        self._site = site

    def __str__(self) -> str:
        return str(self._semaphore)

    def doubt(self) -> str:
        return f"the `wait_read()` at line {self._site.line} frees only the scatter's source, and no fence follows it"


def _scatter_read(core: Core, site: Location, semaphore: View) -> None:
    """Scatters lack a write fence (`_dma_wait_lowering_rule` in JAX's sc_lowering.py), so their writes stay open."""
    awaited = access.element(core, site, semaphore)
    for copy in awaited.copies:
        sides = copy.accesses or ()
        if sides and sides[-1].kind is not READ and sides[-1].view.buffer.key.type.space != "vmem":
            sides[-1].note, copy.accesses = _Unfenced(awaited, site), sides[:-1]


def _streams_read(core: Core, site: Location, source: View) -> None:
    if shadow := source.buffer.shadow:
        reads = [
            each
            for each in shadow.conflicts(source, WRITE, core.clock)
            if each.thread is core and each.kind is READ and each.time == IN_FLIGHT
        ]
        access.complete(reads, core.slot, core.clock[core.slot])


def _streams_written(core: Core, site: Location, semaphore: View) -> None:
    counter = access.element(core, site, semaphore)
    counter.wait(core, site, counter.value)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "gather_start": partial(_indirect_start, gathers=True),
    "scatter_start": partial(_indirect_start, gathers=False),
    "scatter_read": _scatter_read,
    "streams_read": _streams_read,
    "streams_written": _streams_written,
}
