"""Vector clocks. A clock maps the slot of each thread that it has heard from to the last epoch heard of."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Clock = dict[int, int]
Epoch = tuple[int, int]  # a slot and a time


class WideClock(dict[int, int]):
    """A clock among hundreds of threads that all hear of each other, as the devices of a pod do.

    The first slots are in `dense`, which never changes once made, so copies share it and a join is one NumPy call.
    The dictionary itself has the slots beyond, and the holder's own.
    """

    __slots__ = ("dense",)

    def __init__(self, entries: Any, dense: np.ndarray) -> None:
        dict.__init__(self, entries)
        self.dense = dense

    def get(self, slot: int, default: Any = None) -> Any:
        return self[slot] or default

    def __missing__(self, slot: int) -> int:
        return self.dense.item(slot) if 0 <= slot < self.dense.size else 0

    def copy(self) -> "WideClock":
        return WideClock(dict.items(self), self.dense)

    def _plain(self) -> Clock:
        [slots] = self.dense.nonzero()
        return dict([*zip(slots.tolist(), self.dense[slots].tolist(), strict=True), *dict.items(self)])

    def items(self) -> Any:
        return self._plain().items()

    def keys(self) -> Any:
        return self._plain().keys()

    def __iter__(self) -> Iterator[int]:
        return iter(self._plain())

    def absorb(self, other: Clock) -> None:
        dense = np.maximum(self.dense, other.dense) if type(other) is WideClock else self.dense.copy()
        for slot, time in dict.items(other):
            if time > self[slot]:
                if slot < dense.size:
                    dense[slot] = time
                else:
                    self[slot] = time
        self.dense = dense
        for slot, time in dict.items(self):
            if slot < dense.size and dense.item(slot) > time:
                self[slot] = dense.item(slot)


def widen(clocks: Sequence[Clock]) -> list[Clock]:
    """The same clocks, for threads that have the first slots."""
    nothing = np.zeros(len(clocks), np.int32)
    return [WideClock(clock, nothing) for clock in clocks]


def join(clock: Clock, other: Clock) -> None:
    if type(clock) is WideClock:
        return clock.absorb(other)
    known = clock.get
    for slot, time in other.items():
        if known(slot, 0) < time:
            clock[slot] = time


def covers(clock: Clock, other: Clock) -> bool:
    """Whether `clock` knows all that `other` does."""
    if type(clock) is WideClock and type(other) is WideClock:
        [ahead] = (other.dense > clock.dense).nonzero()
        return all(clock[slot] >= other[slot] for slot in (*ahead.tolist(), *dict.keys(other)))
    return all(clock.get(slot, 0) >= time for slot, time in other.items())


def tabulate(clocks: Sequence[Clock]) -> tuple[np.ndarray, np.ndarray]:
    """The slots, and a matrix with a row for each clock and a column for each slot."""
    width = max((clock.dense.size for clock in clocks if type(clock) is WideClock), default=0)
    beyond = sorted({slot for clock in clocks for slot in dict.keys(clock) if slot >= width})
    columns = {slot: column for column, slot in enumerate(beyond, width)}
    matrix = np.zeros((len(clocks), width + len(beyond)), np.int32)
    for row, clock in zip(matrix, clocks, strict=True):
        if type(clock) is WideClock:
            row[:width] = clock.dense
        for slot, time in dict.items(clock):
            row[columns.get(slot, slot)] = time
    return np.array([*range(width), *beyond]), matrix
