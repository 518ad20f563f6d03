"""Finds whom deadlocked threads wait for.

A semaphore does not know who will signal it. So the run, which has failed anyway, goes on as if the waits had been
satisfied, and the first thread to signal each semaphore is the one that its waiters needed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from pallasim.findings import FindingSet, Location
from pallasim.machine.garbage import Garbage
from pallasim.machine.semaphores import Semaphore
from pallasim.machine.threads import Thread

_WAITS_SKIPPED = 8  # by each thread, on its way to the signal


class _Enough(Exception):
    pass


def semaphore_awaited_by(thread: Thread) -> Semaphore | None:
    return thread.waiting.on if thread.waiting and isinstance(thread.waiting.on, Semaphore) else None


def awaited_signals(threads: Sequence[Thread]) -> dict[Thread, tuple[Thread, Location]]:
    """For each thread, the sender and the line of the signal that would come next, if any. It spoils their state."""
    awaited = {thread: semaphore for thread in threads if (semaphore := semaphore_awaited_by(thread))}
    unanswered = set(awaited.values())
    answers: dict[Semaphore, tuple[Thread, Location]] = {}

    def note(semaphore: Semaphore, sender: Thread, site: Location) -> None:
        if awaited.get(sender) is semaphore and semaphore.counts_bytes:
            return  # its next copy, which it would also wait for
        answers[semaphore], semaphore.watcher = (sender, site), None
        unanswered.discard(semaphore)
        if not unanswered:
            raise _Enough

    def stop(_: Thread) -> None:
        raise _Enough

    for semaphore in unanswered:
        semaphore.watcher = partial(note, semaphore)
    scheduler = threads[0].machine.scheduler
    scheduler.pause = stop  # type: ignore[assignment]  # a thread that polls might never end
    with _leaving_no_trace(threads[0]), suppress(Exception):
        for _ in range(_WAITS_SKIPPED):
            for each in dict.fromkeys(filter(None, map(semaphore_awaited_by, scheduler.alive))):
                each.pretend_signalled()
            scheduler.run()
    return {thread: answers[semaphore] for thread, semaphore in awaited.items() if semaphore in answers}


@contextmanager
def _leaving_no_trace(thread: Thread) -> Iterator[None]:
    machine = thread.machine
    saved = machine.findings, machine.garbage, machine.new_rivals, machine.settings.visible
    machine.findings, machine.new_rivals, machine.settings.visible = FindingSet(), {}, False
    machine.garbage = Garbage(machine.garbage.trails)
    try:
        yield
    finally:
        machine.findings, machine.garbage, machine.new_rivals, machine.settings.visible = saved


def cycle_in(needs: dict[Thread, Thread]) -> list[Thread]:
    """Threads of which each needs the next, and the last the first; empty if there are none."""
    seen: dict[Thread, Thread] = {}
    for start in needs:
        path, thread = [], start
        while thread in needs and thread not in seen:
            seen[thread] = start
            path.append(thread)
            thread = needs[thread]
        if seen.get(thread) is start and thread in path:
            return path[path.index(thread) :]
    return []
