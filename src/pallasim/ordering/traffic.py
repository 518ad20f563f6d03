"""Counts the bytes that copies move between HBM and the chip."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from pallasim.ordering.accesses import TrackedBuffer

READ, WRITTEN, REFETCHES, REFETCHED = range(4)
_BLOCKS_REMEMBERED = 1 << 18


class Tally:
    def __init__(self) -> None:
        self.operands: dict[str, list[int]] = defaultdict(lambda: [0] * 4)
        self.copies: dict[Any, int] = defaultdict(int)  # by activity
        self.idle_copies: dict[tuple[Any, Any], int] = defaultdict(int)  # by those of the start and the wait
        self._fetched: dict[TrackedBuffer, set[Hashable]] = defaultdict(set)

    def read(self, buffer: TrackedBuffer, size: int, block: Hashable | None) -> None:
        """Reading a block again is a refetch only if it cannot have changed."""
        if buffer.on_chip or not size:
            return
        counts = self.operands[buffer.name]
        counts[READ] += size
        if block is None or not buffer.exempt:
            return
        if block in (fetched := self._fetched[buffer]):
            counts[REFETCHES] += 1
            counts[REFETCHED] += size
        elif len(fetched) < _BLOCKS_REMEMBERED:
            fetched.add(block)

    def write(self, buffer: TrackedBuffer, size: int) -> None:
        if not buffer.on_chip:
            self.operands[buffer.name][WRITTEN] += size
