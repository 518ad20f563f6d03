"""The copies that only a SparseCore has: gathers and scatters of rows, and pushes without a semaphore."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.machine import access
from pallasim.machine.shadow import IN_FLIGHT, READ, WRITE
from pallasim.machine.views import MappedView, StridedView, View
from pallasim.targets.tpu.cores import Core


class _Rows(MappedView):
    """Whole rows of a strided view, all in range. It costs by the row, where any other gather costs by the element."""

    outside = None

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
            rows = access.fetch(core, site, rows, "copy")
        if core.machine.garbage.reads:
            core.machine.garbage.decide(site, "an address", rows)
        wanted = np.ones(rows.shape, np.bool_) if ignored is None else rows != ignored
        stray = wanted & ((rows < 0) | (rows >= table.shape[0]))
        if stray.any():
            core.machine.report(_stray_index(site, table, indices, rows, stray, gathers), core)
            # A gather still fills its rows, so that one fault is not followed by reads of garbage.
            rows, wanted = rows.clip(0, table.shape[0] - 1), wanted if gathers else wanted & ~stray
        if not wanted.all():
            local = _rows(local, wanted.nonzero()[0])
        picked = _rows(table, rows[wanted])
        source, target = (picked, local) if gathers else (local, picked)
        accesses += access.copy(core, site, source, target, arrived, arrived, add=add)
    arrived.signal(core, site, size if arrived.counts_bytes else 1, accesses)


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
    "streams_read": _streams_read,
    "streams_written": _streams_written,
}
