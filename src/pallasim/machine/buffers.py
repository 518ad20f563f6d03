"""A buffer: its elements, which of them were ever written, and the accesses that a new one could race with."""

from typing import Any

import numpy as np

from pallasim.machine.shadow import Shadow
from pallasim.machine.views import StridedView, View


class Buffer:
    """`array` has the logical shape. Padding is not stored, since it only ever holds garbage.

    A buffer is `shared` when several threads may touch it and one may write it. Only then are ordinary accesses
    recorded. It is `frozen` when nothing writes it, and then nothing is.
    """

    __slots__ = (
        "array",
        "frozen",
        "idle",
        "in_flight",
        "key",
        "missing",
        "name",
        "on_chip",
        "shadow",
        "shared",
        "tile",
        "written",
    )

    def __init__(
        self,
        name: str,
        array: np.ndarray,
        *,
        initialized: bool = False,
        shared: bool = False,
        frozen: bool = False,
        on_chip: bool = True,
        tile: tuple[int, ...] = (),
        key: Any = None,
    ) -> None:
        self.name = name
        self.array = array
        self.shared = shared
        self.frozen = frozen
        self.on_chip = on_chip  # there a load out of range gives garbage; elsewhere it faults
        self.tile = tile
        self.key = key  # the target's name for it, equal on all cores and devices
        self.missing = 0 if initialized else array.size  # the number of unwritten elements
        self.written: np.ndarray | None = None  # kept only while some are written and some are not
        self.in_flight = 0
        self.shadow: Shadow | None = None
        self.idle = not (self.missing or shared)

    def view(self) -> View:
        return StridedView(self, self.array)

    def refresh(self) -> None:
        self.idle = not (self.missing or self.shared or self.in_flight)

    def forget(self) -> None:
        """Makes every element garbage."""
        self.missing, self.written = self.array.size, None
        self.refresh()

    def written_mask(self) -> np.ndarray:
        """Call only while some element is missing."""
        if self.written is None:
            self.written = np.zeros(self.array.shape, np.bool_)
        return self.written

    def mark_written(self, view: View) -> None:
        if view.array is not None and view.array.size == self.array.size:
            self.missing = 0
        else:
            mask, index = view.locate(self.written_mask())
            before = mask[index]
            self.missing -= before.size - np.count_nonzero(before)
            mask[index] = True
        if not self.missing:
            self.written = None
            self.refresh()

    def mark_unwritten(self, view: View) -> None:
        if not self.missing:
            self.written = np.ones(self.array.shape, np.bool_)
        mask, index = view.locate(self.written_mask())
        self.missing += int(np.count_nonzero(mask[index]))
        mask[index] = False
        self.refresh()

    def has_unwritten(self, view: View) -> bool:
        mask, index = view.locate(self.written_mask())
        written = mask[index]
        return bool(np.count_nonzero(written) != written.size)

    def has_written(self, view: View) -> bool:
        mask, index = view.locate(self.written_mask())
        return bool(mask[index].any())

    def fill_unwritten(self, view: View, garbage: Any) -> None:
        """`garbage` is a scalar, or has the buffer's shape."""
        if np.ndim(garbage):
            spread, index = view.locate(garbage)
            garbage = spread[index]
        mask, index = view.locate(self.written_mask())
        data, _ = view.locate(self.array)
        data[index] = np.where(mask[index], data[index], garbage)
