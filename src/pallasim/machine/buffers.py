"""A buffer: its elements, which of them are garbage, and the accesses that a new one could race with."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pallasim.garbage import causes
from pallasim.garbage.marks import poison
from pallasim.garbage.trails import Cause
from pallasim.machine.shadow import Shadow
from pallasim.machine.views import StridedView, View


class Buffer:
    """`array` has the logical shape. Padding is not stored, since it only ever holds garbage.

    A buffer is `shared` when several threads may touch it and one may write it. Only then are ordinary accesses
    recorded. It is `frozen` when nothing writes it, and then nothing is.
    """

    __slots__ = (
        "array",
        "cause",
        "codes",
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
        self.missing = 0 if initialized else array.size  # the number of elements that are garbage
        self.written: np.ndarray | None = None  # which are not garbage; kept only while some are and some are not
        self.codes: np.ndarray | None = None  # see stored_marks.py
        self.cause: Callable[[], Cause] | None = None  # why elements are unwritten, if there is more to say
        self.in_flight = 0
        self.shadow: Shadow | None = None
        self.idle = not (self.missing or shared)

    def view(self) -> View:
        return StridedView(self, self.array)

    def refresh(self) -> None:
        if not self.missing:
            self.written = self.codes = None
        self.idle = not (self.missing or self.shared or self.in_flight)

    def forget(self, cause: Callable[[], Cause] | None = None) -> None:
        """Makes every element unwritten."""
        self.missing, self.written, self.codes, self.cause = self.array.size, None, None, cause
        self.refresh()

    @property
    def was_written(self) -> bool:
        return self.missing < self.array.size or self.codes is not None

    def why_unwritten(self) -> Cause:
        return self.cause() if self.cause else causes.unwritten(self.name)

    def written_mask(self) -> np.ndarray:
        if self.written is None:
            self.written = np.full(self.array.shape, not self.missing)
        return self.written

    def mark_written(self, view: View) -> None:
        """For a view of whole elements, which now hold no garbage."""
        if view.array is not None and view.array.size == self.array.size:
            self.missing = 0
        else:
            mask, index = view.locate(self.written_mask())
            before = mask[index]
            self.missing -= before.size - np.count_nonzero(before)
            mask[index] = True
        if not self.missing:
            self.refresh()

    def mark_unwritten(self, view: View) -> None:
        mask, index = view.locate(self.written_mask())
        self.missing += int(np.count_nonzero(mask[index]))
        mask[index] = False
        if self.codes is not None:
            view.locate(self.codes)[0][index] = 0
        self.refresh()

    def has_written(self, view: View) -> bool:
        """Whether some element was written, if only with garbage."""
        mask, index = view.locate(self.written_mask())
        return bool(mask[index].any() or (self.codes is not None and view.locate(self.codes)[0][index].any()))

    def poison_unwritten(self, view: View) -> None:
        """Gives the elements that were never written the value that garbage reads as."""
        (data, index), value = view.locate(self.array), poison(self.array.dtype)
        if self.written is None:
            data[index] = value
            return
        kept = view.locate(self.written)[0][index]
        if not kept.all():
            unwritten = ~kept if self.codes is None else ~kept & (view.locate(self.codes)[0][index] == 0)
            if not unwritten.any():  # as in an input, which may be read-only
                return
            if index is ...:
                np.copyto(data, value, where=unwritten)
            else:
                data[index] = np.where(unwritten, value, data[index])
