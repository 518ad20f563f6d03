"""How native code reaches a buffer: the words that describe a ref, and Python's side of keeping them true.

Native code touches only elements of a NumPy view whose shape was checked here, at indices that it has checked against
that shape. It does so only where the machine would record nothing and report nothing.
"""

from ctypes import c_void_p
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pallasim.ir import Type
from pallasim.llvm.numpy_loops import ARRAY_DATA
from pallasim.machine.shadow import WRITE
from pallasim.machine.threads import Thread
from pallasim.machine.views import StridedView, View

# A binding's words: the NumPy array; its state; where the written mask is, as a difference from an element's address
# over its size; and how many elements native code has marked in it.
ARRAY, STATE, MASK, MARKED = range(4)
WORDS = 4

# The state is zero while the buffer is idle.
RESTRICTED = 1  # an access must lie in its clearance
TRACKED = 2  # some elements are garbage


@dataclass(eq=False)
class Clearance:
    """Two words: the addresses between which one load or store meets no copy in flight. It starts empty."""

    word: int
    kind: str
    hopeless: bool = False  # until the region is next entered

    def open(self, words: memoryview, thread: Thread, view: View) -> None:
        """Widens it as far as possible around a view that was just accessed."""
        shadow = view.buffer.shadow
        while type(view) is not StridedView:
            view = view.parent
        (start, stop), low, high = byte_bounds(view.array), 0, 1 << 62
        for other in shadow.accesses() if shadow else ():
            if (self.kind is WRITE or other.kind is not self.kind) and not other.precedes(thread.clock):
                first, last = (start, stop) if other.view.array is None else byte_bounds(other.view.array)
                if last <= start:
                    low = max(low, last)
                elif first >= stop:
                    high = min(high, first)
                else:
                    self.hopeless = True
                    return
        words[self.word], words[self.word + 1] = low, high


@dataclass(eq=False)
class Handle:
    """An object of the target's, which native code only passes back to Python."""

    value: Any = None


@dataclass(eq=False)
class Binding:
    word: int
    type: Type
    clearances: list[Clearance] = field(default_factory=list)
    value: Any = None  # the view, while the region runs
    direct: bool = False  # whether native code may touch the view at all

    def __post_init__(self) -> None:
        self._stand_in = np.empty((0,) * len(self.type.shape))
        # The stride of a last axis of one element means nothing.
        self._dense = self.type.shape[-1:] in ((), (1,))

    @property
    def has_tables(self) -> bool:
        """Whether an element's address tells its position in any row-major array of the buffer's shape."""
        whole = self.value.buffer.array
        return (
            self.direct
            and whole.flags.c_contiguous
            and whole.flags.aligned
            and whole.itemsize == self.type.dtype.itemsize
        )

    def bind(self, words: memoryview, view: View) -> bool:
        array, buffer = view.array, view.buffer
        self.value = view
        self.direct = (
            view.guard is buffer
            and not buffer.shared
            and array.shape == self.type.shape
            and array.dtype == self.type.dtype
            and (self._dense or array.strides[-1] == array.itemsize)
        )
        words[self.word + ARRAY] = id(array if self.direct else self._stand_in)
        if self.direct and buffer.idle:
            words[self.word + STATE] = 0
            return True
        self.direct = bool(buffer.missing or buffer.in_flight) and self.has_tables
        self._close_clearances(words)
        self.refresh(words)
        return self.direct

    def _close_clearances(self, words: memoryview) -> None:
        for clearance in self.clearances:
            words[clearance.word + 1], clearance.hopeless = 0, not self.direct

    def refresh(self, words: memoryview) -> None:
        """Call whenever Python may have written the buffer."""
        buffer = self.value.buffer
        if buffer.missing and self.direct and not self.has_tables:  # garbage was stored since it was bound
            self.direct = False
            self._close_clearances(words)
        state = RESTRICTED if buffer.in_flight or not self.direct else 0
        if buffer.missing and self.direct:
            state |= TRACKED
            words[self.word + MASK] = (
                address_of(buffer.written_mask()) - address_of(buffer.array) // buffer.array.itemsize
            )
        words[self.word + STATE] = state

    def settle(self, words: memoryview) -> None:
        """Call before Python looks at the buffer."""
        if marked := words[self.word + MARKED]:
            buffer, words[self.word + MARKED] = self.value.buffer, 0
            buffer.missing -= marked
            buffer.refresh()


def address_of(array: np.ndarray) -> int:
    return c_void_p.from_address(id(array) + ARRAY_DATA).value or 0
