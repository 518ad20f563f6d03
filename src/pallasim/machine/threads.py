"""Threads, and the one seeded scheduler that runs them as coroutines. A thread runs until it waits or polls."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from greenlet import greenlet

from pallasim.findings import Location
from pallasim.machine.clocks import Clock

if TYPE_CHECKING:
    from pallasim.machine.machine import Machine


@dataclass(slots=True)
class Wait:
    site: Location
    describe: Callable[[], str]  # "waits for 4096 bytes on sems[1], which has 0"
    on: object = None  # the semaphore or barrier


class Thread:
    may_replicate = False  # whether it may repeat another thread's write: see replicas.py
    needs: Thread | None = None  # in a deadlock: the thread whose signal it lacks
    trail: Any = None  # a recorder's notes on it
    event: Any = None  # the latest that a recorder has noted

    def __init__(self, machine: Machine, name: str) -> None:
        self.machine = machine
        self.name = name  # "device 0, core 1"
        self.step: tuple[int, ...] | None = None  # in the grid
        self.waiting: Wait | None = None
        self.coroutine: greenlet | None = None
        self.start_timeline({})

    def start_timeline(self, known: Clock) -> None:
        """From here on, the thread is ordered after `known` and after nothing else, its own past included."""
        self.slot = self.machine.new_slot()
        self.clock: Clock = {**known, self.slot: 1}

    def release(self) -> Clock:
        """What another thread learns by synchronising with this point."""
        known = self.clock.copy()
        self.clock[self.slot] += 1
        return known


class Scheduler:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.alive: dict[Thread, None] = {}  # an ordered set
        self._ready: list[Thread] = []
        self._unstarted: dict[Thread, Callable[[], None]] = {}
        self.on_wake: Callable[[Thread], None] | None = None

    def spawn(self, thread: Thread, body: Callable[[], None]) -> None:
        self._unstarted[thread] = body
        self.alive[thread] = None
        self._ready.append(thread)

    def _start(self, thread: Thread) -> None:
        """Goes on with a new thread if that is the only one ready, since a coroutine costs more than a small block."""
        ready = self._ready
        with np.errstate(all="ignore"):  # a coroutine does not inherit this setting
            while True:
                thread.coroutine = greenlet.getcurrent()
                self._unstarted.pop(thread)()
                thread.coroutine = None
                del self.alive[thread]
                if len(ready) != 1 or ready[0] not in self._unstarted:
                    return
                thread = ready.pop()

    def run(self) -> None:
        """Returns when no thread can proceed: those still `alive` are deadlocked."""
        self._main = greenlet.getcurrent()
        ready, choices = self._ready, None
        while ready:
            if len(ready) > 1:
                choices = choices or random.Random(self.seed)
                chosen = choices.randrange(len(ready))
                ready[chosen], ready[-1] = ready[-1], ready[chosen]
            thread = ready.pop()
            if thread.coroutine is None:
                greenlet(self._start).switch(thread)
            else:
                thread.coroutine.parent = self._main
                thread.coroutine.switch()

    def is_yet_to_start(self, thread: Thread) -> bool:
        return thread in self._unstarted

    @property
    def running(self) -> Thread | None:
        return next((thread for thread in self.alive if thread.coroutine is greenlet.getcurrent()), None)

    def block(self, thread: Thread, wait: Wait) -> None:
        """Suspends the running thread until someone wakes it."""
        thread.waiting = wait
        self._main.switch()

    def wake(self, thread: Thread) -> None:
        if thread.waiting is not None:
            if self.on_wake:
                self.on_wake(thread)
            thread.waiting = None
            self._ready.append(thread)

    def pause(self, thread: Thread) -> None:
        """Lets other threads run, as a thread that polls must."""
        if self._ready:
            self._ready.append(thread)
            self._main.switch()

    def abandon(self) -> None:
        """Unwinds the suspended threads, whose stacks the garbage collector cannot see into."""
        for thread in list(self.alive):
            if thread.coroutine:
                thread.coroutine.throw()
        self.alive.clear()
        self._ready.clear()
        self._unstarted.clear()
