"""Remembers the accesses to one buffer that a later access could race with.

It guarantees that an access which conflicts with an earlier, unordered one is reported, unless a write between
the two has been reported in its place. As in FastTrack (Flanagan and Freund, PLDI 2009), an access is an epoch and
not a whole clock, and a write replaces all that came before it: whatever is ordered after the write is ordered
after those too.

The latest few accesses stay in a list, where NumPy tests their views for overlap. Older ones move to a table that
gives each element the number of its history. A history is dropped when no element has it, so memory follows the
live hazards and not the length of the run.

Threads mostly share a buffer by rows, as in `out.at[i]`. The very latest accesses, while each keeps to one row, are
filed by that row, and need neither test nor table against those of other rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from pallasim.dtypes import bit_width, raw_bits, unsigned
from pallasim.findings import Finding, Location
from pallasim.machine.clocks import Clock
from pallasim.machine.views import StridedView, View

if TYPE_CHECKING:
    from pallasim.machine.threads import Thread

READ, WRITE, ATOMIC = "reads", "writes", "updates"
IN_FLIGHT = 1 << 62  # an epoch that no clock reaches
_RECENT = 8
_RECENT_IN_ROW = 4


class Access:
    """It is over at epoch `time` of `slot`. For asynchronous work, that is when a wait proves it done."""

    __slots__ = ("engine", "event", "implied_by", "kind", "note", "site", "slot", "step", "thread", "time", "view")

    awaited_by = ""  # for subclasses whose epoch is known from the start: the call that proves them done

    def __init__(self, thread: Thread, site: Location, view: View, kind: str, engine: str | None = None) -> None:
        self.thread = thread
        self.step = thread.step
        self.event = thread.event
        self.site = site
        self.view = view
        self.kind = kind
        self.engine = engine  # what does the work when the thread does not: "copy", "wgmma"
        self.slot = thread.slot
        self.time = IN_FLIGHT if engine else thread.clock[thread.slot]
        self.implied_by: Access | None = None  # a copy that has finished writing has finished reading
        self.note: Any = None  # the semaphore or barrier that it signals, or a phrase that describes the access

    @property
    def pending(self) -> bool:
        """For an access that races: whether what it lacks is a wait."""
        return self.time == IN_FLIGHT or bool(self.awaited_by)

    def precedes(self, clock: Clock) -> bool:
        return clock.get(self.slot, 0) >= self.time or (self.implied_by is not None and self.implied_by.precedes(clock))

    def qualify(self, fault: Finding, clock: Clock) -> Finding:
        """A subclass may know more about why it is not over for a thread with this clock."""
        return fault


class _History:
    """The last write to some elements, and the reads and atomic updates since, as a list that shares its tail."""

    __slots__ = ("kinds", "length", "limit", "others", "write")

    def __init__(self, write: Access | None = None) -> None:
        self.write = write
        self.others: Any = None
        self.kinds: frozenset[str] = frozenset()
        self.length = 0
        self.limit = 8

    def since(self) -> Iterator[Access]:
        link = self.others
        while link:
            access, link = link
            yield access

    def then(self, access: Access) -> _History:
        if _replaces_history(access):
            return _History(access)
        after = _History(self.write)
        after.others, after.length, after.limit = (access, self.others), self.length + 1, self.limit
        after.kinds = self.kinds if access.kind in self.kinds else self.kinds | {access.kind}
        if after.length > after.limit:
            after._keep_latest_of_each_slot()
        return after

    def _keep_latest_of_each_slot(self) -> None:
        latest: dict[object, Access] = {}
        for access in self.since():
            key = access if access.time == IN_FLIGHT else (access.slot, access.kind)
            if key not in latest or latest[key].time < access.time:
                latest[key] = access
        self.others = None
        for access in reversed(latest.values()):
            self.others = (access, self.others)
        self.length = len(latest)
        self.limit = 2 * self.length + 8


class Shadow:
    __slots__ = ("_counts", "_histories", "_rows", "_spare_numbers", "_table", "recent")

    def __init__(self) -> None:
        self.recent: list[Access] = []
        self._rows: dict[int, list[Access]] = {}  # later than all the others
        self._table: np.ndarray | None = None

    def conflicts(self, view: View, kind: str, clock: Clock) -> list[Access]:
        """The recorded accesses that an access of `kind`, made with the knowledge `clock`, races with."""
        found, latest = [], self.recent
        if self._rows:
            if (row := _row_of(view)) is None:
                self._unfile_rows()
            elif row in self._rows:
                latest = latest + self._rows[row]
        for other in latest:
            if (kind is WRITE or other.kind is not kind) and not other.precedes(clock):
                if view.array is None:
                    self._spill()
                    break
                if np.shares_memory(view.array, other.view.array):
                    found.append(other)
        if self._table is not None:
            table, index = view.locate(self._table)
            for number in set(_runs(table[index])[0]):
                history = self._histories[number]
                if history.write is not None and not history.write.precedes(clock):
                    found.append(history.write)
                if history.kinds and (kind is WRITE or history.kinds != {kind}):
                    found += [
                        other
                        for other in history.since()
                        if (kind is WRITE or other.kind is not kind) and not other.precedes(clock)
                    ]
        if found and view.splits_elements:
            return [other for other in found if not other.view.splits_elements or _share_bits(view, other.view)]
        return found

    def record(self, access: Access) -> None:
        recent, view = self.recent, access.view
        if view.buffer.shared and self._table is None and (row := _row_of(view)) is not None:
            filed = self._rows.setdefault(row, [])
            if filed and _repeats(access, filed[-1]):
                filed.pop()
            if len(filed) < _RECENT_IN_ROW:
                return filed.append(access)
        if self._rows:
            self._unfile_rows()
        if view.parent is None and access.kind is WRITE and not view.buffer.in_flight:
            recent.clear()
            self._table = None
        elif recent and _repeats(access, recent[-1]):
            recent.pop()
        recent.append(access)
        if len(recent) > _RECENT or self._table is not None or view.array is None:
            self._spill()

    def accesses(self) -> Iterator[Access]:
        yield from self.recent
        for filed in self._rows.values():
            yield from filed
        if self._table is not None:
            for history in self._histories.values():
                yield from filter(None, [history.write, *history.since()])

    def _unfile_rows(self) -> None:
        for filed in self._rows.values():
            self.recent += filed
        self._rows.clear()
        if len(self.recent) > _RECENT:
            self._spill()

    def _spill(self) -> None:
        for access in self.recent:
            self._enter(access)
        self.recent.clear()

    def _enter(self, access: Access) -> None:
        if self._table is None:
            self._table = np.zeros(access.view.buffer.array.shape, np.int32)
            self._histories = {0: _History()}
            self._counts = {0: self._table.size}
            self._spare_numbers: list[int] = []
        table, index = access.view.locate(self._table)
        region = table[index]
        numbers, lengths = _runs(region)
        successors: dict[int, int] = {}
        replaces = _replaces_history(access)
        for number, length in zip(numbers, lengths, strict=True):
            key = 0 if replaces else number
            if key not in successors:
                successors[key] = self._add(self._histories[number].then(access))
            self._counts[successors[key]] += length
            self._counts[number] -= length
        if len(successors) == 1:
            [table[index]] = successors.values()
        elif successors:
            table[index] = np.repeat([successors[number] for number in numbers], lengths).reshape(region.shape)
        for number in set(numbers):
            if not self._counts[number]:
                del self._counts[number], self._histories[number]
                self._spare_numbers.append(number)

    def _add(self, history: _History) -> int:
        number = self._spare_numbers.pop() if self._spare_numbers else len(self._histories)
        self._histories[number], self._counts[number] = history, 0
        return number


def _replaces_history(access: Access) -> bool:
    return access.kind is WRITE and not access.view.splits_elements


def _share_bits(view: View, other: View) -> bool:
    marks = StridedView(view.buffer, np.zeros_like(view.buffer.array))
    ones = np.array((1 << bit_width(view.dtype)) - 1, unsigned(view.dtype)).view(view.dtype)
    view.rebased(marks).write(np.broadcast_to(ones, view.shape))
    return bool(raw_bits(other.rebased(marks).read()).any())


def _row_of(view: View) -> int | None:
    """The index along the buffer's first axis, if one step of indexing has fixed it."""
    step = view.step
    if type(step) is tuple and type(step[0]) is int and view.parent.parent is None and view.array is not None:
        return step[0]
    return None


def _runs(region: np.ndarray) -> tuple[list[int], list[int]]:
    """The values and lengths of the runs of equal elements."""
    if region.size <= 1:
        return region.ravel().tolist(), [1] * region.size
    if not np.count_nonzero(region):  # as where a block first writes its part of an output
        return [0], [region.size]
    flat = region.ravel()
    changes = (flat[1:] != flat[:-1]).nonzero()[0]
    if not changes.size:
        return [flat.item(0)], [flat.size]
    starts = np.concatenate(([0], changes + 1))
    return flat[starts].tolist(), np.diff(starts, append=flat.size).tolist()


def _repeats(access: Access, last: Access) -> bool:
    """Whether `last` can be forgotten: the same thread did the same to the same elements, and is done with it."""
    if last.slot != access.slot or last.time > access.time or last.time == IN_FLIGHT or access.view.array is None:
        return False
    if access.kind is not WRITE and access.kind is not last.kind:
        return False
    view, other = access.view, last.view
    return view is other or (view.parent is other.parent and view.step == other.step)
