"""Counting semaphores, and what a wait on one proves.

A wait proves a signal only if the count could not have been reached without it. The bytes of copies arrive in any
order, so a copy is proven only once everything sent so far has been consumed.

A signal that this run sends after a wait could have come before it, unless it is ordered after the wait. Such a
signal is a rival of the wait. Rivals are noted as they turn up and the launch is replayed with them known, so that
what is found does not depend on the schedule.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

from pallasim.findings import Finding, Location
from pallasim.machine.access import complete
from pallasim.machine.clocks import Clock, common, join
from pallasim.machine.shadow import Access
from pallasim.machine.threads import Thread, Wait

_WAITS_KEPT = 16


class Signal:
    __slots__ = ("accesses", "amount", "clock", "site", "slot", "thread", "time")

    def __init__(self, thread: Thread, site: Location, amount: int, accesses: Sequence[Access] | None) -> None:
        self.thread = thread
        self.site = site
        self.amount = amount
        self.accesses = accesses  # of the copy that sends it; None for a thread's own signal
        self.slot = thread.slot
        self.time = thread.clock[thread.slot]
        self.clock: Clock | None = None

    def __eq__(self, other: object) -> bool:
        """A replay sends the same signals at the same epochs."""
        return isinstance(other, Signal) and (self.slot, self.time) == (other.slot, other.time)

    def implies(self, other: "Signal") -> bool:
        """Whether the arrival of this signal shows that the thread which sends `other` got that far."""
        if other.accesses is not None:
            return False
        return (
            self.time >= other.time if self.slot == other.slot else (self.clock or {}).get(other.slot, 0) >= other.time
        )


class Semaphore:
    """`key` names it across replays. If only `owner` can wait on it, the owner's own signals need no clock."""

    def __init__(self, name: str, key: Any, counts_bytes: bool, owner: Thread | None = None) -> None:
        self.name = name
        self.key = key
        self.counts_bytes = counts_bytes
        self.owner = owner
        self.value = 0
        self._copies: list[Signal] = []
        self._senders: dict[int, deque[Signal]] = {}
        self._totals: dict[int, int] = {}
        self._proven: Clock = {}
        self._waiters: list[Thread] = []
        self._wait_count = 0
        self._waits: deque[tuple[int, int, int, list[Signal]]] = deque(maxlen=_WAITS_KEPT)
        self._inconclusive: Location | None = None

    def __str__(self) -> str:
        return self.name

    def _amount(self, amount: int) -> str:
        return f"{amount} bytes" if self.counts_bytes else str(amount)

    def signal(self, thread: Thread, site: Location, amount: int, accesses: Sequence[Access] | None = None) -> None:
        self.value += amount
        if amount <= 0:
            return
        signal = Signal(thread, site, amount, accesses)
        if thread is not self.owner:
            signal.clock = thread.release()
            self._find_contested_waits(signal)
        if accesses is not None:
            self._copies.append(signal)
        else:
            self._senders.setdefault(signal.slot, deque()).append(signal)
            self._totals[signal.slot] = self._totals.get(signal.slot, 0) + amount
        while self._waiters:
            thread.machine.scheduler.wake(self._waiters.pop())

    def _find_contested_waits(self, signal: Signal) -> None:
        machine = signal.thread.machine
        assert signal.clock is not None
        for number, slot, time, proven in reversed(self._waits):
            if signal.clock.get(slot, 0) >= time:
                break
            if not all(map(signal.implies, proven)) and signal not in machine.settings.rivals.get(
                (self.key, number), ()
            ):
                machine.new_rivals.setdefault((self.key, number), []).append(signal)

    def wait(self, thread: Thread, site: Location, amount: int, decrement: bool = True) -> None:
        while self.value < amount:
            self._waiters.append(thread)
            thread.machine.scheduler.block(thread, Wait(site, lambda: self._describe_wait(amount), self))
        spare = self.value - amount
        if decrement:
            self.value = spare
        self._learn(thread, site, spare)

    def _describe_wait(self, amount: int) -> str:
        return f"waits for {self._amount(amount)} on {self.name}, which has {self._amount(self.value)}"

    def read(self, thread: Thread, site: Location) -> int:
        """Seeing a count orders as much as waiting for it would."""
        thread.machine.scheduler.pause(thread)
        self._learn(thread, site, 0, polled=True)
        return self.value

    def _learn(self, thread: Thread, site: Location, spare: int, polled: bool = False) -> None:
        """`spare` is how much of what has been sent the thread's progress did not need."""
        self._wait_count += 1
        known_rivals = thread.machine.settings.rivals
        rivals = known_rivals.get((self.key, self._wait_count), ()) if known_rivals and not polled else ()
        if spare or rivals:
            proven = self._take_needed(spare + sum(rival.amount for rival in rivals), rivals)
            candidates = [*(queue[0] for queue in self._senders.values()), *self._copies[:_WAITS_KEPT], *rivals]
            if not proven and len(self._copies) <= _WAITS_KEPT and self._pending_total() > spare:
                join(thread.clock, common(each.clock for each in candidates))
            self._inconclusive = site if self._copies else None
        else:
            proven, self._copies, self._inconclusive = self._copies, [], None
            if self._senders:
                proven += [signal for queue in self._senders.values() for signal in queue]
                self._senders, self._totals = {}, {}
        now = thread.clock[thread.slot]
        for signal in proven:
            if signal.clock is not None:
                join(self._proven, signal.clock)
            if signal.accesses:
                complete(signal.accesses, thread.slot, now)
        if self._proven:
            join(thread.clock, self._proven)
        if proven and not polled:
            self._waits.append((self._wait_count, thread.slot, now, proven))

    def _pending_total(self) -> int:
        return sum(self._totals.values()) + sum(copy.amount for copy in self._copies)

    def _take_needed(self, spare: int, rivals: Sequence[Signal]) -> list[Signal]:
        """Removes the threads' signals that, with all that imply them, amount to more than can be spared."""
        needed = []
        for slot, queue in list(self._senders.items()):
            while queue:
                first = queue[0]
                behind = self._totals[slot] + sum(rival.amount for rival in rivals if rival.implies(first))
                if behind <= spare and len(self._senders) <= _WAITS_KEPT:
                    others = (other for other, signals in self._senders.items() if signals[0].implies(first))
                    behind += sum(self._totals[other] for other in others if other != slot)
                if behind <= spare:
                    break
                needed.append(queue.popleft())
                self._totals[slot] -= first.amount
            if not queue:
                del self._senders[slot], self._totals[slot]
        return needed

    def doubt(self) -> str | None:
        """Why a wait that has passed did not prove the copies in flight."""
        if self._inconclusive is None:
            return None
        return (
            f"the wait at line {self._inconclusive.line} does not say which copy finished: several can signal "
            f"{self.name}, in any order. Give each its own semaphore, or wait for all of them first"
        )

    def close(self, thread: Thread, site: Location, checked: bool = True) -> None:
        """Ends its lifetime, at which it must be zero."""
        pending = [*self._copies, *(signal for queue in self._senders.values() for signal in queue)]
        if not pending and not self.value:
            return
        if self.value and checked:
            thread.machine.report(self._left_nonzero(site, pending), thread)
        for copy in self._copies:
            complete(copy.accesses or (), thread.slot, thread.clock[thread.slot])
        self.value, self._copies, self._senders, self._totals, self._inconclusive = 0, [], {}, {}, None

    def _left_nonzero(self, site: Location, pending: list[Signal]) -> Finding:
        sites = {each.site: f"adds {self._amount(each.amount)} to {self.name}" for each in reversed(pending)}
        locations = [at.labelled(label) for at, label in sites.items()]
        copies = bool(self._copies)
        return Finding(
            kind="unbalanced-sync",
            code="copy-never-awaited" if copies else "semaphore-left-nonzero",
            message=("a copy is not awaited in full: " if copies else "")
            + f"`{self.name}` still holds {self._amount(self.value)} when its scope ends",
            locations=(*locations, site.labelled(f"{self.name} must be zero when this returns")),
            help=f"wait for every {'copy, with its full size,' if copies else 'signal'} before the scope ends",
        )
