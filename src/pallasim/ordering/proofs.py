"""What a wait on a counting semaphore proves.

A wait orders a signal before it only if the wait could not have passed without that signal. Say that three threads
each add one, and a wait takes two. No single signal was needed, so the waiter learns only what at least two of the
senders knew. In general, call `spare` the amount that could have arrived and that the wait did not need. The waiter
learns of an epoch exactly when the signals that know of it amount to more than `spare`.

A signal that comes after a wait in the log could have come before it, unless it is ordered after the wait. Such a late
signal adds to `spare`. Those that would have made a wait prove less are noted as they turn up, and the log is read
again with them known, until no more turn up. So what is found does not depend on the schedule.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pallasim.findings import Location
from pallasim.ordering.clocks import Clock, Epoch, covers, join, tabulate
from pallasim.ordering.shadow import Access
from pallasim.ordering.threads import ClockedThread

# A wait for some of the copies of more senders than this learns only what a single sender must have shown. It proves
# no copy done, so kernels do not act on it, and comparing all the senders at every wait would be cubic.
_COPY_SENDERS_COMPARED = 16


@dataclass(eq=False, slots=True)
class Signal:
    """Every pass over a log meets the same signals at the same epochs. Only one from another thread needs a `clock`."""

    sender: str
    site: Location
    amount: int
    accesses: Sequence[Access] | None  # of the copy that sends it; None for a thread's own signal
    clock: Clock = field(init=False, repr=False)
    slot: int = field(init=False, repr=False)
    time: int = field(init=False, repr=False)


@dataclass(eq=False, slots=True)
class Proof:
    """One waiter's view of one semaphore: the signals from which it has yet to learn."""

    slot: int = -1
    seen: int = 0  # how many of the semaphore's signals it has been given
    knows: int = 0  # how many of the first ones it is ordered after
    waited_at: int = 0
    proved_copy_at: int = 0
    late_total: int = 0
    _queues: dict[int, deque[Signal]] = field(default_factory=dict)  # by sender, in the order sent
    _totals: dict[int, int] = field(default_factory=dict)  # by sender, its late ones included
    _bound: int = 0  # no epoch that the waiter lacks is known to signals that amount to more
    _late: dict[Epoch, Signal] = field(default_factory=dict)
    _foreseen: list[Signal] = field(default_factory=list)  # late for waits still to come; the next is last
    _learned: Clock | None = None  # since the last wait that proved a copy

    def admit_late(self, thread: ClockedThread, unsent: Mapping[Epoch, Signal]) -> None:
        """Counts the signals still to come that are not ordered after a wait made now."""
        slot, now = thread.slot, thread.clock[thread.slot]
        if slot != self.slot:
            self._foreseen = sorted(unsent.values(), key=lambda signal: -signal.clock.get(slot, 0))
        while self._foreseen and self._foreseen[-1].clock.get(slot, 0) < now:
            late = self._foreseen.pop()
            epoch = late.slot, late.time
            if epoch in unsent and epoch not in self._late:
                self._late[epoch] = late
                self.late_total += late.amount
                self._count(late)

    def add(self, signals: Iterable[Signal]) -> None:
        for signal in signals:
            if self._late and (signal.slot, signal.time) in self._late:
                del self._late[signal.slot, signal.time]
                self.late_total -= signal.amount
            else:
                self._count(signal)
            self._queues.setdefault(signal.slot, deque()).append(signal)

    def _count(self, signal: Signal) -> None:
        self._totals[signal.slot] = self._totals.get(signal.slot, 0) + signal.amount
        self._bound += signal.amount

    def learn_all(self, thread: ClockedThread, signals: list[Signal], proves_copy: bool) -> None:
        """For a wait that had nothing to spare. `signals` came after those that were added."""
        if self._queues:
            signals = [*(queue[-1] for queue in self._queues.values()), *signals]
            self._queues, self._totals, self._bound = {}, {}, 0
        self.slot = thread.slot
        self.waited_at = thread.clock[thread.slot]
        if proves_copy:
            self.proved_copy_at, self._learned = self.waited_at, None
        for signal in reversed(signals):
            if thread.clock.get(signal.slot, 0) < signal.time:
                if proves_copy:
                    join(thread.clock, signal.clock)
                else:
                    self._learn(thread, signal.clock)

    def learn_some(self, thread: ClockedThread, spare: int, counts_bytes: bool) -> None:
        self.slot = thread.slot
        self.waited_at = thread.clock[thread.slot]
        if self._bound <= spare:
            return
        for slot, queue in list(self._queues.items()):
            last = None
            while queue and (self._totals[slot] > spare or queue[0].time <= thread.clock.get(slot, 0)):
                last = queue.popleft()
                self._totals[slot] -= last.amount
            if last and last.time > thread.clock.get(slot, 0):
                self._learn(thread, last.clock)
            if not queue:
                del self._queues[slot]
            if not self._totals[slot]:
                del self._totals[slot]
        self._bound = sum(self._totals.values())
        if counts_bytes and len(self._totals) > _COPY_SENDERS_COMPARED:
            self._bound = max(self._totals.values())
        elif self._bound > spare:
            self._learn_jointly(thread, spare)

    def _learn_jointly(self, thread: ClockedThread, spare: int) -> None:
        """Finds the epochs that no single sender had to show, but some sender did."""
        latest = {slot: queue[-1] for slot, queue in self._queues.items()}
        for late in self._late.values():
            if late.slot not in latest or latest[late.slot].time < late.time:
                latest[late.slot] = late
        _, matrix = tabulate([thread.clock, *(signal.clock for signal in latest.values())])
        totals = np.array([self._totals[slot] for slot in latest])
        self._bound = int((totals @ (matrix[1:] > matrix[0])).max())
        if self._bound <= spare:
            return
        signals = [*(signal for queue in self._queues.values() for signal in queue), *self._late.values()]
        slots, matrix = tabulate([thread.clock, *(signal.clock for signal in signals)])
        known, times = matrix[0], matrix[1:]
        amounts = np.array([signal.amount for signal in signals])
        order = np.argsort(-times, axis=0)
        columns = np.arange(slots.size)
        shown = times[order[(amounts[order].cumsum(axis=0) > spare).argmax(axis=0), columns], columns]
        if (new := shown > known).any():
            self._learn(thread, dict(zip(slots[new].tolist(), shown[new].tolist(), strict=True)))

    def _learn(self, thread: ClockedThread, clock: Clock) -> None:
        join(thread.clock, clock)
        if self._learned is None:
            self._learned = clock.copy()
        else:
            join(self._learned, clock)

    def is_contested_by(self, signal: Signal) -> bool:
        """Whether some wait would have proved less, had this signal come before it."""
        known = signal.clock.get(self.slot, 0)
        if known >= self.waited_at:
            return False
        return known < self.proved_copy_at or (self._learned is not None and not covers(signal.clock, self._learned))
