"""Copies of a thread's buffers, for a debugger. Generated code holds every ref in a local variable."""

import sys
from collections.abc import Iterator
from types import FrameType

import numpy as np

from pallasim.dtypes import FLOAT32
from pallasim.garbage.marks import poison
from pallasim.ir import Allocation
from pallasim.machine.buffers import Buffer
from pallasim.machine.threads import Thread
from pallasim.machine.views import View


def buffers_of(thread: Thread | None) -> dict[str, np.ndarray]:
    """Of a suspended thread, or else of the running one. A pipeline's block hides the array of the same name."""
    suspended = thread.coroutine.gr_frame if thread and thread.coroutine else None
    frames = list(_generated(suspended or sys._getframe()))
    if (parent := getattr(thread, "warpgroup", thread)) is not thread and parent and parent.coroutine:
        frames += _generated(parent.coroutine.gr_frame)
    views = [value for frame in reversed(frames) for value in frame.f_locals.values() if isinstance(value, View)]
    buffers = {view.buffer.name: view.buffer for view in sorted(views, key=lambda view: view.buffer.on_chip)}
    return {name: _contents(buffer) for name, buffer in buffers.items() if name}


def _generated(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        if frame.f_code.co_filename.startswith("<pallasim"):
            yield frame
        frame = frame.f_back


def _contents(buffer: Buffer) -> np.ndarray:
    """Unwritten elements hold garbage. A semaphore shows its count, and a barrier its completed phases."""
    array = buffer.array
    if array.dtype.hasobject:
        counts = [getattr(each, "value", getattr(each, "completed", 0)) for each in array.flat]
        return np.reshape(counts, array.shape)
    if isinstance(buffer.key, Allocation) and array.dtype == FLOAT32:  # in which a GPU may keep narrower floats
        array = array.astype(buffer.key.type.dtype, copy=False)
    if buffer.missing:
        stored = buffer.written_mask() if buffer.codes is None else buffer.written_mask() | (buffer.codes != 0)
        return np.where(stored, array, poison(array.dtype))
    return array if buffer.frozen else array.copy()
