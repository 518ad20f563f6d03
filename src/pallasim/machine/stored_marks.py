"""The marks of a buffer's elements, read and written through any view.

`Buffer.written` says which elements are clean, and that is all that native code looks at. Of the others,
`Buffer.codes` has the code of each that was stored as garbage, and zero for each that was never written.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pallasim.dtypes import bit_width
from pallasim.garbage.marks import (
    BITS,
    CLEAN,
    CODE,
    MaybeMarks,
    by_rows,
    joined,
    merged,
    merged_by,
    part_of,
    retyped,
    spread_along,
    with_bits,
)
from pallasim.machine.buffers import Buffer
from pallasim.machine.views import MappedView, Masked, PackedView, StridedView, View

Unwritten = Callable[[], np.ndarray]  # gives the code of the elements that were never written


def read(view: View, unwritten: Unwritten) -> np.ndarray:
    """Call only while the buffer holds garbage. Elements that are masked off or out of range come out clean."""
    buffer = view.buffer
    if isinstance(view, StridedView):
        codes = _in_window(buffer, view, unwritten)
        if type(view) is PackedView:
            codes = joined(spread_along(codes, view.array.shape, [-1]), bit_width(buffer.array.dtype))
    else:
        assert isinstance(view, MappedView)
        codes = _at(buffer, view.offsets, unwritten)
        if not codes.any():
            return CLEAN
        codes = joined(view.in_place(part_of(codes, view.parts, view.part_width)), view.part_width)
    return codes if view.dtype == buffer.array.dtype else retyped(codes, view.dtype)


def _in_window(buffer: Buffer, view: StridedView, unwritten: Unwritten) -> np.ndarray:
    """Garbage mostly comes in whole rows, and then a column of codes is made and no more."""
    if buffer.written is None:
        return unwritten()
    dirty = ~by_rows(view.over(buffer.written), 2 if type(view) is PackedView else 1)
    if not dirty.any():
        return CLEAN
    if buffer.codes is None:
        return np.where(dirty, unwritten(), CLEAN)
    codes = view.over(buffer.codes)
    if type(view) is not PackedView and dirty.shape != codes.shape and by_rows(codes[dirty[..., 0]]).shape[-1] == 1:
        codes = codes[..., :1]
    return _completed(dirty, codes, unwritten)


def _at(buffer: Buffer, offsets: np.ndarray, unwritten: Unwritten) -> np.ndarray:
    dirty = ~buffer.written_mask().reshape(-1)[offsets]
    return _completed(dirty, CLEAN if buffer.codes is None else buffer.codes.reshape(-1)[offsets], unwritten)


def _completed(dirty: np.ndarray, codes: np.ndarray, unwritten: Unwritten) -> np.ndarray:
    fresh = dirty & (codes == 0)
    return np.where(fresh, unwritten() if fresh.any() else CLEAN, np.where(dirty, codes, CLEAN))


def write(view: View, codes: np.ndarray, unwritten: Unwritten) -> None:
    """Gives the elements of the view these codes."""
    buffer, width = view.buffer, bit_width(view.buffer.array.dtype)
    if view.dtype != buffer.array.dtype:
        codes = retyped(codes, buffer.array.dtype)
    if isinstance(view, StridedView):
        if type(view) is PackedView:
            codes = part_of(codes[..., None], np.arange(view.array.shape[-1]), width)
        _set(buffer, view.over, ..., codes)
        return
    if type(view) is Masked:
        return _set(buffer, view.parent.over, view.active, np.broadcast_to(codes, view.shape)[view.active])
    assert isinstance(view, MappedView)
    count = bit_width(view.dtype) // view.part_width
    offsets, parts = view.offsets, view.touched(part_of(codes[..., None], np.arange(count), view.part_width)).ravel()
    if view.part_width == width:
        _set_scattered(buffer, offsets, parts)
        return
    for part in range(width // view.part_width):
        chosen, shift = view.parts == part, np.uint64(part * view.part_width % 32)
        field = np.uint64((1 << view.part_width) - 1) << shift
        old, new = _at(buffer, offsets[chosen], unwritten), parts[chosen]
        both = merged(with_bits(old, old & BITS & ~field), with_bits(new, (new & BITS) << shift))
        _set_scattered(buffer, offsets[chosen], both)


def _set_scattered(buffer: Buffer, offsets: np.ndarray, codes: np.ndarray) -> None:
    """Of the codes for one element, the last counts."""
    distinct, last = np.unique(offsets[::-1], return_index=True)
    _set(buffer, np.ravel, distinct, codes[::-1][last])


def _set(buffer: Buffer, window: Callable[[np.ndarray], np.ndarray], index: Any, codes: np.ndarray) -> None:
    clean = window(buffer.written_mask())
    buffer.missing += int(np.count_nonzero(clean[index]))
    clean[index] = codes == 0
    buffer.missing -= int(np.count_nonzero(clean[index]))
    if codes.any():
        if buffer.codes is None:
            buffer.codes = np.zeros(buffer.array.shape, CODE)
        window(buffer.codes)[index] = codes
    buffer.drop_stale_codes()


def add(view: View, codes: np.ndarray, unwritten: Unwritten) -> None:
    """Merges codes into those of the view. An element that it names twice gets both."""
    if isinstance(view, MappedView) and view.dtype == view.buffer.array.dtype and view.offsets.size:
        terms = view.touched(codes[..., None]).ravel()
        distinct, which = np.unique(view.offsets, return_inverse=True)

        def scattered(part: np.ndarray) -> np.ndarray:
            united = np.zeros(distinct.size, CODE)
            np.bitwise_or.at(united, which, part)
            return united

        _set(
            view.buffer, np.ravel, distinct, merged(_at(view.buffer, distinct, unwritten), merged_by(scattered, terms))
        )
    else:
        write(view, merged(read(view, unwritten) if view.buffer.missing else CLEAN, codes), unwritten)


def give(buffer: Buffer, marks: MaybeMarks) -> None:
    """To a buffer that has just been made from a value."""
    if marks:
        _set(buffer, np.asarray, ..., marks.codes)
