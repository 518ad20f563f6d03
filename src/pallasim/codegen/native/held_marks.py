"""Keeps the marks of a compiled region's values, for which its frame has only numbers."""

import itertools

from pallasim.codegen.native.frame import Slot
from pallasim.garbage.marks import Marks, MaybeMarks


class HeldMarks:
    def __init__(self, slots: set[Slot], words: memoryview) -> None:
        self.slots = slots
        self.held: dict[int, Marks] = {}
        self._words = words
        self._numbers = itertools.count(1)

    def get(self, slot: Slot) -> MaybeMarks:
        number = self._words[slot.offset // 8]
        return number and self.held[number]

    def put(self, slot: Slot, marks: MaybeMarks) -> None:
        number = self._words[slot.offset // 8] = next(self._numbers) if marks else 0
        if marks:
            self.held[number] = marks
            if len(self.held) > 2 * len(self.slots):  # a long loop must not keep those of every iteration
                alive = {self._words[each.offset // 8] for each in self.slots}
                self.held = {number: each for number, each in self.held.items() if number in alive}
