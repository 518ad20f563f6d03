"""Brings together the devices of one launch, which XLA runs on a thread each.

In general devices cannot wait for each other in a host call, because XLA may start independent launches and
collectives in a different order on each. So a device deposits its inputs and gets a ticket, and one of XLA's own
collectives shows every device all the tickets. Whichever then comes back first simulates them all: see `Gathering`.
`Rendezvous` does wait, and serves the launches that need no collective or cannot have one.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

Arrays = Sequence[np.ndarray]
# Runs a launch on the inputs and outputs of each device, by its number in the kernel's mesh.
RunLaunch = Callable[[Mapping[int, tuple[Arrays, Arrays]]], None]

_Result = TypeVar("_Result")
_TICKETS = 1 << 31
# Seconds. Devices that skipped a launch may be waiting in a collective, where XLA ends the process after 40.
_IDLE_SECONDS, _LONGEST_WAIT = 1.0, 20.0
_COPY_SPEED = 2e9  # bytes a second, into fresh memory


class Gathering:
    """The launches of one kernel, from the first deposit until every device has collected its outputs."""

    def __init__(self, run: RunLaunch) -> None:
        self._run = run
        self._next_ticket = itertools.count().__next__
        self._inputs: dict[int, Arrays] = {}
        self._outputs: dict[int, Arrays] = {}  # of the devices that are waiting in `collect`
        self._results: dict[int, Future[dict[int, Arrays]]] = {}  # of launches that have been started
        self._changed = threading.Condition()

    def deposit(self, inputs: Arrays) -> int:
        ticket = self._next_ticket() % _TICKETS
        self._inputs[ticket] = inputs
        return ticket

    def collect(self, own: int, tickets: list[int], outputs: Arrays) -> None:
        """The launch writes straight into the outputs of the devices that are here in time. The others copy theirs."""
        with self._changed:
            self._outputs[own] = outputs
            if is_first := own not in self._results:
                self._results.update(dict.fromkeys(tickets, Future()))
            elif all(ticket in self._outputs for ticket in tickets):
                self._changed.notify_all()
            result = self._results.pop(own)
        try:
            if is_first:
                _settle(result, lambda: self._simulate(tickets, outputs))
            for output, made in zip(outputs, result.result()[own], strict=True):
                if output is not made:
                    output[...] = made
        finally:
            del self._outputs[own]

    def _simulate(self, tickets: list[int], like: Arrays) -> dict[int, Arrays]:
        with self._changed:
            # Waiting any longer would cost more than the copies that it saves.
            seconds = len(tickets) * sum(each.nbytes for each in like) / _COPY_SPEED
            self._changed.wait_for(lambda: all(ticket in self._outputs for ticket in tickets), seconds)
        outputs = {ticket: self._outputs.get(ticket) or [*map(np.empty_like, like)] for ticket in tickets}
        self._run({number: (self._inputs.pop(ticket), outputs[ticket]) for number, ticket in enumerate(tickets)})
        return outputs


@dataclass
class _Arrivals:
    devices: dict[int, tuple[Arrays, Arrays]] = field(default_factory=dict)
    done: Future[None] = field(default_factory=Future)


class Rendezvous:
    """Devices wait for each other in one host call, and the last to arrive runs the launch in XLA's own buffers.

    That is safe if the launch is all that the program does. It is also the only way for a launch that some devices may
    skip, which would leave a collective waiting for ever. Then the first device waits until the process falls idle,
    which shows that no more are on their way, and runs the launch with those that have come.
    """

    def __init__(self, run: RunLaunch, size: int, may_be_skipped: bool) -> None:
        self._run = run
        self._size = size
        self._may_be_skipped = may_be_skipped
        self._waiting = _Arrivals()
        self._lock = threading.Lock()

    def arrive(self, devices: Mapping[int, tuple[Arrays, Arrays]]) -> None:
        with self._lock:
            arrivals, is_first = self._waiting, not self._waiting.devices
            arrivals.devices.update(devices)
            is_last = len(arrivals.devices) == self._size
        if is_first and self._may_be_skipped:
            self._wait_while_more_may_come(arrivals)
        if (is_last or (is_first and self._may_be_skipped)) and self._close(arrivals):
            _settle(arrivals.done, lambda: self._run(dict(sorted(arrivals.devices.items()))))
        arrivals.done.result()

    def _close(self, arrivals: _Arrivals) -> bool:
        """Later devices belong to the next launch. False if another thread has seen to that."""
        with self._lock:
            if is_open := self._waiting is arrivals:
                self._waiting = _Arrivals()
        return is_open

    def _wait_while_more_may_come(self, arrivals: _Arrivals) -> None:
        waited = 0.0
        while len(arrivals.devices) < self._size and waited < _LONGEST_WAIT:
            count, used = len(arrivals.devices), time.process_time()
            wait([arrivals.done], _IDLE_SECONDS)
            waited = 0.0 if len(arrivals.devices) > count else waited + _IDLE_SECONDS
            if waited and time.process_time() - used < _IDLE_SECONDS / 50:
                return


def _settle(future: Future[_Result], compute: Callable[[], _Result]) -> None:
    """An error goes to every device, or the others would wait in the next collective."""
    try:
        future.set_result(compute())
    except BaseException as error:
        future.set_exception(error)


class ExitBarrier:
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
