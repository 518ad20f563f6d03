"""Brings together the devices of one launch, which XLA runs on a thread each.

Devices cannot wait for each other in a host call, because XLA may start independent launches in a different order
on each. So a device deposits its inputs and gets a ticket, and one of XLA's own collectives shows every device all
the tickets. Whichever then comes back first simulates them all.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

import numpy as np

Arrays = Sequence[np.ndarray]
# Runs a launch on the inputs and outputs of each device, by its number in the kernel's mesh.
Run = Callable[[Mapping[int, tuple[Arrays, Arrays]]], None]

_TICKETS = 1 << 31
# Seconds. Devices that skipped a launch may be waiting in a collective, where XLA ends the process after 40.
_QUIET, _PATIENCE = 1.0, 20.0


class Gathering:
    """The launches of one kernel, from the first deposit until every device has collected its outputs."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._next_ticket = itertools.count().__next__
        self._deposits: dict[int, tuple[Arrays, Arrays]] = {}
        self._results: dict[int, Arrays | BaseException] = {}
        self._lock = threading.Lock()

    def deposit(self, inputs: Arrays, outputs: Arrays) -> int:
        ticket = self._next_ticket() % _TICKETS
        self._deposits[ticket] = inputs, outputs
        return ticket

    def collect(self, own: int, tickets: np.ndarray) -> Arrays:
        with self._lock:
            if own in self._deposits:
                self._simulate(tickets.tolist())
        result = self._results.pop(own)
        if isinstance(result, BaseException):
            raise result
        return result

    def _simulate(self, tickets: list[int]) -> None:
        devices = dict(enumerate(map(self._deposits.pop, tickets)))
        try:
            self._run(devices)
        except BaseException as error:  # every device must fail, or the others would wait in the next collective
            self._results.update(dict.fromkeys(tickets, error))
        else:
            self._results.update(zip(tickets, (outputs for _, outputs in devices.values()), strict=True))


class RollCall:
    """Gathers the devices of a launch that some of them may skip, which would leave a collective waiting for ever.

    Those that arrive wait until all have, or until the process falls idle, which shows that no more are on their way.
    """

    def __init__(self, run: Run, size: int) -> None:
        self._run = run
        self._size = size
        self._present: dict[int, tuple[Arrays, Arrays]] = {}
        self._done: Future[None] = Future()
        self._changed = threading.Condition()

    def answer(self, devices: Mapping[int, tuple[Arrays, Arrays]]) -> None:
        with self._changed:
            done, leads = self._done, not self._present
            self._present.update(devices)
            self._changed.notify()
            if leads:
                self._wait_for_the_rest()
                devices, self._present, self._done = dict(sorted(self._present.items())), {}, Future()
        if leads:
            try:
                self._run(devices)
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)
        done.result()

    def _wait_for_the_rest(self) -> None:
        waited = 0.0
        while len(self._present) < self._size and waited < _PATIENCE:
            count, used = len(self._present), time.process_time()
            self._changed.wait(_QUIET)
            waited = 0.0 if len(self._present) > count else waited + _QUIET
            if waited and time.process_time() - used < _QUIET / 50:
                return


class Party:
    """Devices that are simulated one after another, and leave together.

    XLA ends the process when a collective has waited some 40 s for a device, so none may go on to one early. Each
    waits only for devices that have already arrived, which cannot deadlock.
    """

    def __init__(self) -> None:
        self._present = 0
        self._departures = 0
        self._changed = threading.Condition()

    @contextmanager
    def join(self) -> Iterator[None]:
        with self._changed:
            self._present += 1
        try:
            yield
        finally:
            with self._changed:
                self._present -= 1
                if self._present:
                    departure = self._departures
                    self._changed.wait_for(lambda: self._departures != departure)
                else:
                    self._departures += 1
                    self._changed.notify_all()
