"""Keeps clocks small when each of thousands of blocks waits for the one before.

Such a block has heard of all earlier ones, so the clocks together would grow with the square of the grid. Instead,
what a thread has heard is written down once, under the next epoch of a relay, and its clock keeps only that epoch.
A relay is carried on only by a thread that knows its latest epoch, so each epoch implies all before it.
"""

from collections.abc import Callable, Collection
from typing import Any

_MOST_ENTRIES = 32


class Relays:
    def __init__(self, new_slot: Callable[[], int]) -> None:
        self._new_slot = new_slot
        self._latest: dict[int, int] = {}  # by the relay's slot
        self.notes: dict[int, list[tuple[int, int, int]]] = {}  # by slot: a time, and the relay and epoch that imply it

    def condense(self, clock: "RelayedClock", kept: Collection[int]) -> None:
        """Changes how a clock says what it knows, and not what it knows."""
        heard = [slot for slot in clock if slot not in kept and slot not in self._latest]
        if len(heard) <= _MOST_ENTRIES:
            return
        relay = next((slot for slot, time in clock.items() if self._latest.get(slot) == time), None) or self._new_slot()
        clock[relay] = self._latest[relay] = self._latest.get(relay, 0) + 1
        for slot in heard:
            self.notes.setdefault(slot, []).append((clock.pop(slot), relay, clock[relay]))


class RelayedClock(dict[int, int]):
    __slots__ = ("relays",)

    def __init__(self, entries: dict[int, int], relays: Relays) -> None:
        super().__init__(entries)
        self.relays = relays

    def get(self, slot: int, default: Any = None) -> Any:
        known = dict.get(self, slot, 0)
        for time, relay, epoch in self.relays.notes.get(slot, ()):
            if time > known and dict.get(self, relay, 0) >= epoch:
                known = time
        return known or default

    def copy(self) -> "RelayedClock":
        return RelayedClock(self, self.relays)
