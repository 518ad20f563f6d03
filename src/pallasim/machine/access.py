"""Checked reads and writes, by a thread itself or by an engine that works for it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pallasim.dtypes import raw_bits
from pallasim.findings import Finding, Location
from pallasim.garbage.marks import MaybeMarks, poison, rearranged
from pallasim.machine import bounds
from pallasim.machine.buffers import Buffer
from pallasim.machine.garbage_access import add_marks, loaded, mark, marks_in
from pallasim.machine.races import describe, race
from pallasim.machine.replicas import without_replicas
from pallasim.machine.shadow import ATOMIC, IN_FLIGHT, READ, WRITE, Access, Shadow
from pallasim.machine.threads import Thread
from pallasim.machine.views import View


def load(thread: Thread, site: Location, view: View) -> np.ndarray:
    """The result may share memory with the buffer."""
    if view.buffer.shared or view.buffer.in_flight:
        check(Access(thread, site, view, READ))
    return fetch(thread, site, view)


def load_marked(thread: Thread, site: Location, view: View) -> tuple[np.ndarray, MaybeMarks]:
    return load(thread, site, view), loaded(thread, site, view)


def store(thread: Thread, site: Location, view: View, value: Any, marks: MaybeMarks = 0) -> None:
    if view.buffer.shared or view.buffer.in_flight:
        check(Access(thread, site, view, WRITE), value)
    put(thread, site, view, value, None, marks)


def check(access: Access, value: Any = None) -> None:
    """Reports what `access` races with, and records it if a later one could race with it."""
    thread, view = access.thread, access.view
    buffer = view.buffer
    shadow = buffer.shadow
    if shadow is not None:
        conflicts = shadow.conflicts(view, access.kind, thread.clock)
        if conflicts and thread.may_replicate and access.kind is WRITE and value is not None:
            conflicts = without_replicas(shadow, access, value, conflicts)
        for earlier in conflicts:
            if value is None or not _agrees_with_earlier_index(earlier, access, value):
                thread.machine.report(race(earlier, access))
                thread.machine.garbage.raced.add(buffer.name)
    if buffer.shared or access.engine:
        if shadow is None:
            shadow = buffer.shadow = Shadow()
        shadow.record(access)


def _agrees_with_earlier_index(earlier: Access, access: Access, value: Any) -> bool:
    """Two indices of a parallel axis may leave the same bytes in one place."""
    thread, view = access.thread, access.view
    if not (thread.machine.settings.isolate and earlier.thread is thread and earlier.kind is WRITE):
        return False
    return earlier.time != IN_FLIGHT and bool(np.all(raw_bits(view.read()) == raw_bits(np.asarray(value, view.dtype))))


def begin(thread: Thread, site: Location, view: View, kind: str, engine: str, note: Any, value: Any = None) -> Access:
    """Starts an asynchronous access, which lasts until `complete`. The caller moves the data."""
    access = Access(thread, site, view, kind, engine)
    access.note = note
    buffer = view.buffer
    if not buffer.frozen:
        check(access, value)
        buffer.in_flight += 1
        buffer.idle = False
    return access


def complete(accesses: Iterable[Access], slot: int, time: int) -> None:
    """The accesses are over for whoever knows epoch `time` of `slot`."""
    for access in accesses:
        if access.time != IN_FLIGHT:
            continue
        access.slot, access.time = slot, time
        buffer = access.view.buffer
        if buffer.frozen:
            continue
        buffer.in_flight -= 1
        if buffer.shared:
            continue
        if not buffer.in_flight:
            buffer.shadow = None
            buffer.idle = not buffer.missing
        elif buffer.shadow is not None and access in buffer.shadow.recent:
            buffer.shadow.recent.remove(access)


def fetch(thread: Thread, site: Location, view: View, engine: str | None = None) -> np.ndarray:
    """Reads without looking for races. `marks_in` tells which elements are garbage."""
    if view.buffer.missing:
        view.buffer.poison_unwritten(view)
    value = view.read()
    if view.outside is None:
        return value
    if _strays(thread, site, view, READ, engine) and (engine or not view.buffer.on_chip):
        thread.machine.report(bounds.out_of_bounds(site, view, READ, engine), thread)
        return value
    return np.where(view.outside, poison(value.dtype), value)


def put(
    thread: Thread, site: Location, view: View, value: Any, engine: str | None = None, marks: MaybeMarks = 0
) -> None:
    """Writes without looking for races."""
    buffer = view.buffer
    if view.outside is not None and _strays(thread, site, view, WRITE, engine):
        thread.machine.report(bounds.out_of_bounds(site, view, WRITE, engine), thread)
        thread.machine.garbage.missed.add(buffer.name)
    partly = buffer.missing and view.splits_elements
    if partly:
        buffer.poison_unwritten(view)
    view.write(value)
    if marks or partly:
        mark(thread, site, view, marks)
    elif buffer.missing:
        buffer.mark_written(view)


def _strays(thread: Thread, site: Location, view: View, kind: str, engine: str | None) -> bool:
    """For a view with elements out of range: whether some lie beyond the buffer's padding."""
    if not bounds.only_padding(view, is_copy=engine is not None):
        return True
    if engine and engine != bounds.PIPELINE and bounds.overhangs(view):
        thread.machine.report(bounds.into_padding(site, view, kind), thread)
    return False


def accumulate(
    thread: Thread, site: Location, view: View, value: Any, engine: str | None = None, marks: MaybeMarks = 0
) -> None:
    """Adds without looking for races."""
    if view.outside is not None and _strays(thread, site, view, WRITE, engine):
        thread.machine.report(bounds.out_of_bounds(site, view, WRITE, engine), thread)
    if view.buffer.missing:
        view.buffer.poison_unwritten(view)
    view.add(value)
    if marks or view.buffer.missing:
        add_marks(thread, site, view, marks)


def copy(
    thread: Thread,
    site: Location,
    source: View,
    target: View,
    read_note: Any,
    write_note: Any,
    *,
    add: bool = False,
    engine: str = "copy",
) -> tuple[Access, Access]:
    """Starts an asynchronous copy. The data moves at once, which only a program that races can tell."""
    read = begin(thread, site, source, READ, engine, read_note)
    marks: MaybeMarks = 0
    if source.guard is source.buffer and not source.buffer.missing:
        value = source.array
    else:
        value, marks = fetch(thread, site, source, engine), marks_in(thread, site, source, engine)
    if value.shape != target.shape:
        marks = rearranged(marks, value.shape, lambda codes: codes.reshape(target.shape))
        value = value.reshape(target.shape)
    write = read.implied_by = begin(thread, site, target, ATOMIC if add else WRITE, engine, write_note, value)
    (accumulate if add else put)(thread, site, target, value, engine, marks)
    return read, write


def element(thread: Thread, site: Location, view: View) -> Any:
    """The semaphore or barrier that a view of one element names."""
    if view.array is not None:
        return view.array.item()
    if view.outside is not None:
        thread.machine.halt(bounds.out_of_bounds(site, view, "reaches", None), thread)
    return view.read().item()


def release(thread: Thread, site: Location, buffer: Buffer) -> None:
    """Ends a buffer's lifetime. Its memory goes to other uses, which count as a write."""
    pending = [each for each in buffer.shadow.accesses() if each.time == IN_FLIGHT] if buffer.shadow else []
    for access in pending:
        if access.thread is thread and not (access.implied_by and access.precedes(thread.clock)):
            finding = Finding(
                kind="unbalanced-sync",
                code="buffer-freed-in-flight",
                message=f"the scope of `{buffer.name}` ends while a {access.engine} still refers to it",
                locations=(describe(access), site.labelled(f"`{buffer.name}` lives until this returns")),
                help=f"wait for the {access.engine} before the scope ends",
            )
            thread.machine.report(finding, thread)
            complete([access], thread.slot, thread.clock[thread.slot])
    if buffer.shared:
        occupy(thread, site, buffer.view(), f"the scope of `{buffer.name}` ends here")
    buffer.forget()


def occupy(thread: Thread, site: Location, view: View, note: str, epoch: tuple[int, int] | None = None) -> None:
    """Records that the memory is in other use at this point, or at `epoch`."""
    access = Access(thread, site, view, WRITE)
    if epoch:
        access.slot, access.time = epoch
    access.note = note
    check(access)
