"""Which open simulation a launch belongs to, when several threads or asyncio tasks have opened one.

A launch belongs to the latest simulation that its own task or thread has open. Failing that, it belongs to that of the
task or thread which started it or gave it the work, and so on outwards. With none of those, it takes the latest of all.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from pallasim.chips import Chip
from pallasim.findings import KernelError, UsageError
from pallasim.frontend.devices.patches import Patches

Opener = threading.Thread | asyncio.Task
_IDLE_SECONDS = 2.0
_BUSY_SHARE = 0.02  # of one core


class Owner(Protocol):
    chip: Chip


@dataclass(frozen=True, eq=False)
class _Entry:
    owner: Owner
    devices: int | None
    thread: threading.Thread
    opener: Opener

    def excludes(self, other: "_Entry") -> bool:
        """JAX's devices belong to the process, and can answer in only one way at a time."""
        alike = type(self.owner) is type(other.owner) and self.owner.chip == other.owner.chip
        return not alike or other.devices not in (None, self.devices)


_entries: list[_Entry] = []
_changed = threading.Condition()
_starters: ContextVar[tuple[Opener, ...]] = ContextVar("pallasim starters", default=())


@contextmanager
def owning(owner: Owner, devices: int | None) -> Iterator[None]:
    """Waits first for other threads to leave simulations that cannot be open beside this one."""
    entry = _Entry(owner, devices, threading.current_thread(), _lineage()[-1])
    with _changed:
        while others := [each for each in _entries if each not in _own_entries() and each.excludes(entry)]:
            used = time.process_time()
            woken = all(each.thread is not entry.thread for each in others) and _changed.wait(_IDLE_SECONDS)
            # In an idle process, the others are probably waiting for this thread.
            if not woken and time.process_time() - used < _IDLE_SECONDS * _BUSY_SHARE:
                raise overlap_error(owner.chip, others[0].owner.chip)
        _entries.append(entry)
    try:
        _starters.set(_lineage())
        yield
    finally:
        with _changed:
            _entries.remove(entry)
            _changed.notify_all()


def overlap_error(wanted: Chip, shown: Chip) -> UsageError:
    return UsageError(
        f"cannot simulate {wanted.name} while another thread or task has a block open for {shown.name}: blocks that "
        "overlap must agree on the chip, `devices` and `precision`, and none may be a `check`. Run them one after "
        "another, or in separate processes"
    )


def enclosing() -> list[Owner]:
    """Those of the calling code, and of what started it. The innermost is last."""
    return [each.owner for each in _own_entries()]


def owners() -> list[Owner]:
    """Those that may take a launch of the calling code. The last has the first claim."""
    entries = list(_entries)
    is_contested = len(entries) > 1 and any(each.opener is not entries[0].opener for each in entries)
    return (is_contested and enclosing()) or [each.owner for each in entries]


def _own_entries() -> list[_Entry]:
    """A simulation that outlives its opener, as one left open by a notebook's cell does, is everybody's."""
    lineage = _lineage()
    own = [each for each in list(_entries) if each.opener in lineage or _has_ended(each.opener)]
    return sorted(own, key=lambda each: lineage.index(each.opener if each.opener in lineage else lineage[-1]))


def _lineage() -> tuple[Opener, ...]:
    """The calling task or thread, after those that started it."""
    task = asyncio._get_running_loop() and asyncio.current_task()
    starters = [each for each in _starters.get() if not _has_ended(each)]
    return tuple(dict.fromkeys([*starters, threading.current_thread(), *([task] if task else [])]))


def _has_ended(opener: Opener) -> bool:
    return not opener.is_alive() if isinstance(opener, threading.Thread) else opener.done()


def follow_workers(patches: Patches, on_uncaught: Callable[[KernelError], None]) -> None:
    """Tells threads, tasks and work for a pool who started them. `on_uncaught` gets an error that ends a thread."""

    def start(original: Callable[..., None], thread: threading.Thread) -> None:
        body, starters = thread.run, _lineage()

        def run() -> None:
            del vars(thread)["run"]
            _starters.set(starters)
            try:
                body()
            except KernelError as error:
                on_uncaught(error)
                raise

        vars(thread)["run"] = run
        original(thread)

    def submit(original: Callable[..., Any], pool: Any, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return original(pool, partial(_work_for, _lineage(), work), *args, **kwargs)

    def create_task(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _starters.set(_lineage())  # the task copies the context
        return original(*args, **kwargs)

    patches.wrap(threading.Thread, "start", start)
    patches.wrap(ThreadPoolExecutor, "submit", submit)
    patches.wrap(asyncio.BaseEventLoop, "create_task", create_task)


def _work_for(starters: tuple[Opener, ...], work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _starters.set(starters)
    try:
        return work(*args, **kwargs)
    finally:
        _starters.reset(token)
