"""A buffer: its elements, and which of them are garbage."""

from collections.abc import Callable
from ctypes import addressof, c_int64
from typing import Any

import numpy as np

from pallasim.garbage import causes
from pallasim.garbage.marks import poison
from pallasim.garbage.trails import Cause
from pallasim.llvm.numpy_loops import data_address
from pallasim.machine.views import Memory, StridedView, View

# The words of a buffer's state, which both tiers read and write.
MISSING = 0  # how many elements are garbage
DATA = 1  # the address of the first element
# Where an element's entry in the mask is, as a difference from the element's address over its size. `MASK` is zero
# while all elements are alike and the mask is not kept up; `MASK_ROOM` is what it becomes.
MASK, MASK_ROOM = 2, 3
CAUSE = 4  # the `id` of `cause`, or zero
HAS_CODES = 5
WRITES = 6  # zero unless writes are counted, and then one more than the elements that native code has written
_State = c_int64 * 7

_NEVER_ZERO = 1 << 60
Why = Callable[["Buffer"], Cause]


class Buffer(Memory):
    """`array` has the logical shape. Padding is not stored, since it only ever holds garbage."""

    __slots__ = ("_address", "_cause", "_codes", "_mask", "python_writes", "state")

    is_blank = varies = False

    def __init__(
        self,
        name: str,
        array: np.ndarray,
        *,
        initialized: bool = False,
        on_chip: bool = True,
        tile: tuple[int, ...] = (),
        key: Any = None,
    ) -> None:
        super().__init__(name, array, on_chip, tile, key)
        self.state = _State(0 if initialized else array.size)
        self.python_writes = self._address = 0
        self._mask: np.ndarray | None = None
        self._codes: np.ndarray | None = None
        self._cause: Why | None = None

    def view(self) -> "View[Buffer]":
        return StridedView(self, self.array)

    def address(self) -> int:
        """Of its state, for native code."""
        if not self._address:
            assert self.array.flags.c_contiguous, "native code works out the strides from the shape"
            self._mask_offset()
            self._address = addressof(self.state)
        return self._address

    def _mask_offset(self) -> int:
        if self._mask is None:
            self._mask = np.empty(self.array.shape, np.bool_)
            data = self.state[DATA] = data_address(self.array)
            self.state[MASK_ROOM] = data_address(self._mask) - data // self.array.itemsize
        return self.state[MASK_ROOM]

    @property
    def missing(self) -> int:
        return self.state[MISSING]

    @missing.setter
    def missing(self, count: int) -> None:
        self.state[MISSING] = count

    @property
    def written(self) -> np.ndarray | None:
        """Which elements are not garbage, or None if all are alike."""
        return self._mask if self.state[MASK] else None

    @property
    def codes(self) -> np.ndarray | None:
        """See stored_marks.py."""
        return self._codes

    @codes.setter
    def codes(self, codes: np.ndarray | None) -> None:
        self._codes, self.state[HAS_CODES] = codes, codes is not None

    @property
    def cause(self) -> Why | None:
        """Why elements are unwritten, if there is more to say."""
        return self._cause

    @cause.setter
    def cause(self, cause: Why | None) -> None:
        self._cause, self.state[CAUSE] = cause, id(cause) if cause else 0

    def forget(self, cause: Why | None = None) -> None:
        """Makes every element unwritten."""
        self.state[MISSING], self.state[MASK], self.codes, self.cause = self.array.size, 0, None, cause

    @property
    def was_written(self) -> bool:
        return self.missing < self.array.size or self.codes is not None

    def why_unwritten(self) -> Cause:
        return self.cause(self) if self.cause else causes.unwritten(self.name)

    def written_mask(self) -> np.ndarray:
        offset = self._mask_offset()
        assert self._mask is not None
        if not self.state[MASK]:
            self._mask.fill(not self.missing)
            self.state[MASK] = offset
        return self._mask

    def mark_written(self, view: View) -> None:
        """For a view of whole elements, which now hold no garbage."""
        if view.array is not None and view.array.size == self.array.size and not self.state[WRITES]:
            self.state[MISSING] = self.state[MASK] = 0
        else:
            mask, index = view.locate(self.written_mask())
            before = mask[index]
            self.missing -= before.size - np.count_nonzero(before)
            mask[index] = True
        self.drop_stale_codes()

    def drop_stale_codes(self) -> None:
        if self._codes is not None and not self.missing:
            self.codes = None

    def mark_unwritten(self, view: View) -> None:
        self.drop_stale_codes()
        mask, index = view.locate(self.written_mask())
        self.missing += int(np.count_nonzero(mask[index]))
        mask[index] = False
        if self.codes is not None:
            view.locate(self.codes)[0][index] = 0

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
        if kept.all():
            return
        rows: Any = ...
        if index is ... and kept.ndim > 1:  # garbage mostly lies in the last rows, and the others need no look
            rows = slice(int(kept.all(tuple(range(1, kept.ndim))).argmin()), None)
        unwritten = ~kept[rows]
        if self.codes is not None:
            unwritten &= view.locate(self.codes)[0][index][rows] == 0
        if not unwritten.any():  # as in an input, which may be read-only
            return
        if index is ...:
            np.copyto(data[rows], value, where=unwritten)
        else:
            data[index] = np.where(unwritten, value, data[index])

    def count_writes(self) -> None:
        """For an output that several of the host's threads fill, and so could not keep `missing` right."""
        self.written_mask()
        self.state[MISSING], self.state[WRITES] = _NEVER_ZERO, 1

    def was_written_once(self) -> bool:
        """Ends the count. If as many elements were written as there were writes, no two writes met."""
        mask, writes = self.written_mask(), self.state[WRITES] - 1 + self.python_writes
        clean = int(np.count_nonzero(mask))
        self.state[MISSING], self.state[WRITES] = mask.size - clean, 0
        return writes == clean + (0 if self.codes is None else np.count_nonzero(self.codes[~mask]))
