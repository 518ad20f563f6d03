"""Counting semaphores.

The bytes of copies arrive in any order, so a wait proves a copy done only if it leaves nothing that could have been
sent by then unconsumed. What else a wait proves is in `proofs`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from pallasim.findings import Finding, Location
from pallasim.machine.access import complete
from pallasim.machine.clocks import covers
from pallasim.machine.proofs import Epoch, Proof, Signal
from pallasim.machine.shadow import Access
from pallasim.machine.threads import Thread, Wait

_SIGNALS_NAMED = 32


class Semaphore:
    """`key` names it across replays. If only `owner` can wait on it, the owner's own signals need no clock."""

    trail: Any = None  # a recorder's notes on it

    def __init__(self, name: str, key: Any, counts_bytes: bool, owner: Thread | None = None) -> None:
        self.name = name
        self.key = key
        self.counts_bytes = counts_bytes
        self.owner = owner
        self.value = 0
        self.copies: list[Signal] = []  # that no wait has proved done
        self.watcher: Callable[[Thread, Location], None] | None = None  # told of every signal
        self._plain: list[Signal] = []  # the latest other signals since it was last zero
        self._log: list[Signal] = []  # from other threads; an owner empties it as it reads it
        self._proofs: dict[int, Proof] = {}  # by the waiter's slot, or just the owner's
        self._unsent: dict[Epoch, Signal] | None = None  # rivals that an earlier run met
        self._waiters: list[tuple[Thread, int]] = []
        self._last_wait: tuple[Location, int] | None = None
        self._inconclusive = False

    def __str__(self) -> str:
        return self.name

    def quantity(self, amount: int) -> str:
        return f"{amount} bytes" if self.counts_bytes else str(amount)

    def signal(self, thread: Thread, site: Location, amount: int, accesses: Sequence[Access] | None = None) -> None:
        if amount <= 0:
            self.value += amount
            return
        signal = Signal(thread.name, site, amount, accesses)
        if thread is not self.owner:
            signal.slot = thread.slot
            signal.clock = thread.release()
            signal.time = signal.clock[signal.slot]
            self._log.append(signal)
            if self._proofs:
                self._note_if_rival(thread, signal)
            elif thread.machine.settings.rivals:
                self._foresight(thread).pop((signal.slot, signal.time), None)
        self.deposit(signal)
        if thread.machine.recorder:
            thread.machine.recorder.signal(thread, self, amount)
        if self._waiters:
            self._wake()
        if self.watcher:
            self.watcher(thread, site)

    def deposit(self, signal: Signal) -> None:
        """Adds to the count, and tells a waiter nothing more."""
        self.value += signal.amount
        if signal.accesses is not None:
            self.copies.append(signal)
        else:
            self._plain.append(signal)
            if len(self._plain) > 2 * _SIGNALS_NAMED:
                del self._plain[:_SIGNALS_NAMED]

    def _wake(self) -> None:
        for thread, amount in self._waiters:
            if amount <= self.value:
                thread.machine.scheduler.wake(thread)
        self._waiters = [waiter for waiter in self._waiters if waiter[1] > self.value]

    def _foresight(self, thread: Thread) -> dict[Epoch, Signal]:
        if self._unsent is None:
            self._unsent = {(each.slot, each.time): each for each in thread.machine.settings.rivals.get(self.key, ())}
        return self._unsent

    def _note_if_rival(self, thread: Thread, signal: Signal) -> None:
        foreseen = self._unsent.pop((signal.slot, signal.time), None) if self._unsent else None
        if foreseen and covers(signal.clock, foreseen.clock):
            return
        if self.is_contested_by(signal):
            thread.machine.new_rivals.setdefault(self.key, []).append(signal)

    def is_contested_by(self, signal: Signal) -> bool:
        """Whether some wait that has passed would have proved less, had this signal come before it."""
        return any(proof.is_contested_by(signal) for proof in self._proofs.values())

    @property
    def was_awaited(self) -> bool:
        return bool(self._proofs)

    def wait(self, thread: Thread, site: Location, amount: int, decrement: bool = True) -> None:
        while self.value < amount:
            self._waiters.append((thread, amount))
            thread.machine.scheduler.block(thread, Wait(site, lambda: self._describe_wait(amount), self))
        spare = self.value - amount
        if decrement:
            self.value = spare
            self._last_wait = site, amount
        self._learn(thread, spare)
        if thread.machine.recorder:
            thread.machine.recorder.consume(thread, self, amount, decrement)

    def _describe_wait(self, amount: int) -> str:
        return f"waits for {self.quantity(amount)} on {self.name}, which has {self.quantity(self.value)}"

    def read(self, thread: Thread, site: Location) -> int:
        """Seeing a count orders as much as waiting for it would."""
        thread.machine.scheduler.pause(thread)
        self._learn(thread, 0)
        return self.value

    def _learn(self, thread: Thread, spare: int) -> None:
        """`spare` is how much of what has been sent the thread's progress did not need."""
        waiter = -1 if self.owner else thread.slot
        proof = self._proofs.get(waiter) or self._proofs.setdefault(waiter, Proof())
        if self.owner:
            fresh, self._log = self._log, []
        else:
            fresh, proof.seen = self._log[proof.seen :], len(self._log)
        if thread.machine.settings.rivals:
            proof.add(fresh)
            proof.admit_rivals(thread, self._foresight(thread))
            fresh, spare = [], spare + proof.rival_total
        self._inconclusive = bool(spare)
        if not self.value and self._plain:
            self._plain = []
        if spare:
            proof.add(fresh)
            proof.learn_some(thread, spare, self.counts_bytes)
        else:
            proof.learn_all(thread, fresh, proves_copy=bool(self.copies))
            self._complete_copies(thread)

    def _complete_copies(self, thread: Thread) -> None:
        for copy in self.copies:
            complete(copy.accesses or (), thread.slot, thread.clock[thread.slot])
        self.copies = []

    def doubt(self) -> str | None:
        """Why a wait that has passed did not prove the copies in flight."""
        if not (self._inconclusive and self.copies and self._last_wait):
            return None
        site, amount = self._last_wait
        if len(self.copies) == 1 and amount < self.copies[0].amount:
            return f"the wait at line {site.line} covers only {amount} of the copy's {self.copies[0].amount} bytes"
        return (
            f"the wait at line {site.line} does not say which copy finished: several can signal "
            f"{self.name}, in any order. Give each its own semaphore, or wait for all of them first"
        )

    def unconsumed(self) -> list[Signal]:
        """The signals that the count can still be made of."""
        return [*self.copies, *self._plain] if self.value else []

    def pretend_signalled(self) -> None:
        """Lets those who wait go on."""
        self.value = max([self.value, *(amount for _, amount in self._waiters)])
        self._wake()

    def close(self, thread: Thread, site: Location, checked: bool = True) -> None:
        """Ends its lifetime, at which it must be zero."""
        if self.value and checked:
            thread.machine.report(
                self.left_nonzero(site, "when its scope ends", "must be zero when this returns"), thread
            )
        if self.copies:
            self._complete_copies(thread)
        if self.value:
            self.value, self._plain, self._log, self._proofs = 0, [], [], {}

    def left_nonzero(self, site: Location, when: str, label: str) -> Finding:
        own = self.owner.name if self.owner else None
        locations = [
            each.site.labelled(
                f"adds {self.quantity(each.amount)} to {self.name}"
                + (f" ({each.sender})" if each.sender != own else "")
            )
            for each in {each.site: each for each in self.unconsumed()}.values()
        ]
        if self._last_wait:
            locations.append(self._last_wait[0].labelled(f"the last wait takes {self.quantity(self._last_wait[1])}"))
        copies = bool(self.copies)
        return Finding(
            kind="unbalanced-sync",
            code="copy-never-awaited" if copies else "semaphore-left-nonzero",
            message=("a copy is not awaited in full: " if copies else "")
            + f"`{self.name}` still holds {self.quantity(self.value)} {when}",
            locations=(*locations, site.labelled(f"{self.name} {label}")),
            help=f"wait for every {'copy, with its full size' if copies else 'signal'}",
        )
