"""What the TMA engine makes of a window that leaves its array: it reads a filler there, and writes nothing.

The lowering merges a ref's indexers into one window of the whole array, so only the array's own edges clip.
"""

from typing import Any

import numpy as np

from pallasim.machine.steps import slice_size
from pallasim.machine.views import View


def whole_window(view: View) -> View:
    """The same window, taken from the array in one step."""
    if view.parent is None or not isinstance(view.step, tuple):
        return view
    outer = whole_window(view.parent)
    if outer.parent is None or not isinstance(outer.step, tuple):
        return outer.checked(view.step)
    inner = iter(view.step[:-1])
    parts = [
        _within(part, next(inner, None)) if np.ndim(part) or type(part) is slice else part for part in outer.step[:-1]
    ]
    return outer.parent.checked((*parts, *inner, ...))


def _within(outer: Any, inner: Any) -> Any:
    if inner is None:
        return outer
    if type(outer) is not slice:
        return outer[inner]
    step = outer.step or 1
    if type(inner) is slice:
        return slice(outer.start + inner.start * step, outer.start + inner.stop * step, step * (inner.step or 1))
    return outer.start + inner * step


def starts_before(window: View) -> bool:
    """A load may. An H100 stops a store that does with an illegal instruction."""
    parts = window.step[:-1] if window.array is None and isinstance(window.step, tuple) else ()
    return any((part.start if type(part) is slice else part) < 0 for part in parts if not np.ndim(part))


def part_read(source: View, outside: str) -> tuple[View | None, Any]:
    """Like `clip`, for the source of a copy to SMEM."""
    return (source, ...) if source.array is not None or outside == "promise_in_bounds" else clip(whole_window(source))


def clip(window: View) -> tuple[View | None, Any]:
    """The part of a whole window that is inside the array, if any, and where that part lies in the window."""
    if window.array is not None or not isinstance(window.step, tuple):
        return window, ...
    inside: list[Any] = []
    place: list[Any] = []
    gathers = [(part, size) for part, size in zip(window.step[:-1], window.parent.shape, strict=False) if np.ndim(part)]
    if gathers:  # always of the first dimension
        rows = np.flatnonzero(np.all([(part >= 0) & (part < size) for part, size in gathers], axis=0))
        place.append(rows)
    for part, size in zip(window.step[:-1], window.parent.shape, strict=False):
        if type(part) is slice:
            step = part.step or 1
            first, end = max(0, -(part.start // step)), min(slice_size(part), -((part.start - size) // step))
            if first >= end:
                return None, ...
            inside.append(slice(part.start + first * step, part.start + (end - 1) * step + 1, step))
            place.append(slice(first, end))
        elif np.ndim(part):
            inside.append(part[rows])
        elif 0 <= part < size:
            inside.append(part)
        else:
            return None, ...
    return window.parent.checked((*inside, ...)), tuple(place)
