"""The parts of an output that one pipeline has written back, to find a block that lands on an earlier one.

"We do require that all invocations that write to a particular slice are consecutive" (docs/pallas/tpu/details.rst in
JAX; `RevisitMode` in pallas/core.py).
"""

import numpy as np

from pallasim.machine.steps import Key

Box = tuple[tuple[int, int], ...]  # a start and a stop along each axis


def box_of(key: Key) -> Box:
    return tuple((part.start, part.stop) if type(part) is slice else (part, part + 1) for part in key[:-1])


def key_of(box: Box) -> Key:
    return (*(slice(*ends) for ends in box), ...)


def intersection(first: Box, second: Box) -> Box:
    return tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))


def _comes_after(key: Key, last: Key) -> bool:
    """In row-major order, and with no element in common. Blocks that each come after the last cannot overlap."""
    for new, old in zip(key, last, strict=True):
        if new != old:
            return old.start <= old.stop <= new.start if type(new) is slice else old < new
    return False


class WrittenBlocks:
    """Blocks in row-major order need no search, and those on the grid that the first one sets need a look-up."""

    def __init__(self) -> None:
        self.last: Key | None = None
        self._in_order: list[Key] | None = []
        self._sizes: list[int] = []
        self._by_cell: dict[tuple[int, ...], Box] = {}
        self._boxes: np.ndarray | None = None

    def add(self, key: Key) -> list[Box]:
        """Returns the earlier blocks that overlap this one."""
        last, self.last = self.last, key
        if self._in_order is not None:
            if last is None or _comes_after(key, last):
                self._in_order.append(key)
                return []
            for earlier in self._in_order:
                self._search(box_of(earlier))
            self._in_order = None
        return self._search(box_of(key))

    def _search(self, box: Box) -> list[Box]:
        if any(stop <= start for start, stop in box):
            return []
        if self._boxes is None:
            self._sizes = self._sizes or [stop - start for start, stop in box]
            axes = list(zip(box, self._sizes, strict=True))
            if all(start % size == 0 and stop - start <= size for (start, stop), size in axes):
                cell = tuple(start for start, _ in box)
                earlier, self._by_cell[cell] = self._by_cell.get(cell), box
                return [] if earlier is None else [earlier]
            self._boxes = np.array([*self._by_cell.values()], np.int64).reshape(-1, len(box), 2)
        boxes, new = self._boxes, np.array(box)
        self._boxes = np.concatenate([boxes, new[None]])
        overlapping = boxes[((boxes[..., 0] < new[:, 1]) & (new[:, 0] < boxes[..., 1])).all(1)]
        return [tuple(map(tuple, each)) for each in overlapping.tolist()]
