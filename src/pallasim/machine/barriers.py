"""Phased barriers, and meetings of a fixed number of threads.

A phase completes when its arrivals and all the bytes that they announced are in. A barrier owns a clock slot whose
epoch is the number of completed phases, so work that signals it knows from its start the epoch at which it is over.

The hardware keeps one bit of the phase, and each waiter one bit of its own. So a waiter must see every phase, and
each completion must be ordered after the waits for the one before.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from pallasim.findings import Finding, Location, Severity
from pallasim.machine.clocks import Clock, join
from pallasim.machine.threads import Thread, Wait

Epoch = tuple[int, int]  # a slot and a time


@dataclass(slots=True)
class Observer:
    """Someone who waits on a barrier: how many phases they have seen, and their latest wait."""

    thread: Thread
    site: Location
    epoch: Epoch
    phases: int


class Barrier:
    """A `private` one is used by a single thread, which has nothing to learn from its own arrivals."""

    trail: Any = None  # a recorder's notes on it

    def __init__(self, name: str, arrivals: int, slot: int, private: bool = False) -> None:
        self.name = name
        self.arrivals = arrivals
        self.slot = slot
        self.private = private
        self.completed = 0
        self.observers: dict[Hashable, Observer] = {}
        self._arrived = 0
        self._bytes = 0
        self._settled = 0  # the phases that an earlier scope has answered for
        self._gathered: Clock = {}
        self._proven: Clock = {}
        self._blocked: list[tuple[Observer, Thread, Location, Epoch]] = []
        self._last_arrival: Location | None = None

    def __str__(self) -> str:
        return self.name

    def arrive(self, thread: Thread, site: Location, announced: int = 0, also: Epoch | None = None) -> None:
        """The phase then needs `announced` more bytes. Its waiters learn of the epoch `also` too."""
        if self._arrived == self.arrivals:
            thread.machine.halt(self._too_many_arrivals(site), thread)
        self._arrived += 1
        self._last_arrival = site
        if also:
            self._gathered[also[0]] = max(also[1], self._gathered.get(also[0], 0))
        if announced or not self.private or thread.machine.recorder:
            self.deliver(thread, site, -announced)
        elif self._arrived == self.arrivals and not self._bytes:
            self._complete(thread, site)

    def deliver(self, thread: Thread, site: Location, count: int) -> None:
        self._bytes += count
        if thread.machine.recorder:
            thread.machine.recorder.arrive(thread, self)
        if not self.private:
            join(self._gathered, thread.release())
        if self._arrived == self.arrivals and not self._bytes:
            self._complete(thread, site)

    def _complete(self, thread: Thread, site: Location) -> None:
        self._arrived = 0
        previous, known = self.completed, self._gathered
        self.completed = known[self.slot] = previous + 1
        self._proven = known.copy()
        if self.private:
            return
        for observer in self.observers.values():
            if previous and observer.phases == previous and known.get(observer.epoch[0], 0) < observer.epoch[1]:
                thread.machine.report(self._overrun(observer.site, site), observer.thread)
        blocked, self._blocked = self._blocked, []
        for observer, waiter, wait, epoch in blocked:
            self._observe(observer, waiter, wait, epoch)
            thread.machine.scheduler.wake(waiter)

    def is_ready(self, who: Hashable) -> bool:
        return self.completed > (self.observers[who].phases if who in self.observers else self._settled)

    def wait(self, thread: Thread, site: Location, who: Hashable, since: Epoch | None = None) -> None:
        """Waits for the next phase that `who` has not seen. The wait counts as made at `since`, or now."""
        epoch = since or (thread.slot, thread.clock[thread.slot])
        observer = self.observers.get(who)
        if observer is None:
            observer = self.observers[who] = Observer(thread, site, epoch, self._settled)
        behind = self.completed - observer.phases
        if behind <= 0:
            self._blocked.append((observer, thread, site, epoch))
            thread.machine.scheduler.block(thread, Wait(site, self._describe_wait, self))
            return
        if behind > 2 or (behind == 2 and (self.private or self._proven.get(epoch[0], 0) < epoch[1])):
            thread.machine.report(self._late(observer, site), thread)
        self._observe(observer, thread, site, epoch)

    def _observe(self, observer: Observer, thread: Thread, site: Location, epoch: Epoch) -> None:
        observer.thread, observer.site, observer.epoch = thread, site, epoch
        observer.phases += 1
        if thread.machine.recorder:
            thread.machine.recorder.observe(thread, self)
        join(thread.clock, self._proven)

    def _describe_wait(self) -> str:
        missing = f", and lacks {-self._bytes} bytes" if self._bytes < 0 else ""
        return f"waits on {self.name}, which has {self._arrived} of {self.arrivals} arrivals{missing}"

    def close(self, thread: Thread, site: Location, severity: Severity, others_may_arrive: bool = False) -> None:
        """Ends a scope, in which every completion must have been seen by all who wait."""
        laggard = None
        seen = self._settled
        for observer in self.observers.values():
            seen = max(seen, observer.phases)
            if observer.phases < self.completed:
                laggard, observer.phases, observer.epoch = observer, self.completed, (self.slot, 0)
        if seen < self.completed or (self._arrived and not others_may_arrive):
            thread.machine.report(self._unawaited(site, severity, seen), thread)
        elif laggard:
            thread.machine.report(self._skipped(laggard.site, "is its last wait", severity), laggard.thread)
        self._settled = self.completed

    def _arrival(self, label: str) -> Location:
        assert self._last_arrival is not None
        return self._last_arrival.labelled(label)

    def _late(self, observer: Observer, site: Location) -> Finding:
        if any(other.phases > observer.phases for other in self.observers.values()):
            return self._skipped(site, f"comes after {self.completed} completions and {observer.phases} waits", "error")
        return self._overrun(site, self._arrival(""))

    def _overrun(self, wait: Location, arrival: Location) -> Finding:
        return Finding(
            kind="unbalanced-sync",
            code="barrier-overrun",
            message=f"`{self.name}` can complete twice with no wait in between",
            locations=(arrival.labelled("completes the next phase"), wait.labelled("may not have seen the last one")),
            help="have the waiter arrive on a second barrier, and wait for that one before arriving again; "
            "if several arrivals belong to one phase, raise `num_arrivals`",
        )

    def _too_many_arrivals(self, site: Location) -> Finding:
        return Finding(
            kind="unbalanced-sync",
            code="barrier-overrun",
            message=f"`{self.name}` gets another arrival while its phase still waits for a collective copy",
            locations=(site.labelled(f"is arrival {self.arrivals + 1} of {self.arrivals}"), self._arrival("arrives")),
            help="wait for the phase first, or raise `num_arrivals`",
        )

    def _skipped(self, wait: Location, label: str, severity: Severity) -> Finding:
        return Finding(
            kind="unbalanced-sync",
            code="barrier-phase-skipped",
            message=f"a thread waits for some phases of `{self.name}` and skips others",
            locations=(wait.labelled(label), self._arrival(f"completes phase {self.completed}")),
            severity=severity,
            help="a thread that waits on a barrier must wait for every phase; otherwise give it a barrier of its own",
        )

    def _unawaited(self, site: Location, severity: Severity, seen: int) -> Finding:
        if seen < self.completed:
            state = f"has completed {self.completed} and been awaited {seen} times"
        else:
            state = f"has {self._arrived} of {self.arrivals} arrivals"
        return Finding(
            kind="unbalanced-sync",
            code="barrier-never-awaited",
            message=f"`{self.name}` {state} when its scope ends",
            locations=(self._arrival("nothing waits for this arrival"), site.labelled(f"{self.name} lives until here")),
            severity=severity,
            help="wait once for each completion, or leave out the last arrival",
        )


class Meeting:
    """Threads arrive with a weight each. Once the weights reach a total, those who wait go on, ordered after all."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._weight = 0
        self._known: Clock = {}
        self._waiting: list[Thread] = []

    def attend(self, thread: Thread, site: Location, weight: int, total: int, waits: bool = True) -> bool:
        """Tells whether this thread came last. That one goes on before any of the others."""
        self._weight += weight
        join(self._known, thread.release())
        if waits:
            self._waiting.append(thread)
        if self._weight < total:
            if waits:
                wait = Wait(site, lambda: f"waits at {self.name}, which has {self._weight} of {total} arrivals", self)
                thread.machine.scheduler.block(thread, wait)
            return False
        for waiter in self._waiting:
            join(waiter.clock, self._known)
            thread.machine.scheduler.wake(waiter)
        self._weight, self._known, self._waiting = 0, {}, []
        return True
