"""The ways to make one view from another. Each can say which of its parent's elements an element stands for."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pallasim.dtypes import bit_width

# Integers, slices with explicit bounds and arrays of integers, then an Ellipsis so that NumPy always gives a view.
# Negative numbers are out of range: they do not count from the end.
Key = tuple[Any, ...]


@dataclass(slots=True)
class Reshape:
    shape: tuple[int, ...]


@dataclass(slots=True)
class Transpose:
    permutation: tuple[int, ...]


@dataclass(slots=True)
class Bitcast:
    dtype: np.dtype
    axis: int  # not negative


@dataclass(slots=True)
class Mask:
    active: np.ndarray


@dataclass(slots=True)
class Pad:
    """Extends a view into the padding that follows it."""

    shape: tuple[int, ...]


Step = Key | Reshape | Transpose | Bitcast | Mask | Pad


def slice_size(part: slice) -> int:
    return max(0, -((part.start - part.stop) // (part.step or 1)))


def gathered_axes(key: Key) -> tuple[int, tuple[int, ...]]:
    """Where the arrays of a key put their common shape, and that shape, by NumPy's rule."""
    indexed = {axis: np.shape(part) for axis, part in enumerate(key[:-1]) if not isinstance(part, slice)}
    together = indexed and max(indexed) - min(indexed) < len(indexed)
    return (min(indexed) if together else 0), np.broadcast_shapes(*indexed.values())


def shape_after(step: Step, shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    match step:
        case Reshape() | Pad():
            return step.shape
        case Transpose():
            return tuple(shape[axis] for axis in step.permutation)
        case Bitcast():
            size = shape[step.axis] * bit_width(dtype) // bit_width(step.dtype)
            return (*shape[: step.axis], size, *shape[step.axis + 1 :])
        case Mask():
            return shape
    sizes = [slice_size(part) for part in step if isinstance(part, slice)]
    at, gathered = gathered_axes(step)
    return (*sizes[:at], *gathered, *sizes[at:], *shape[len(step) - 1 :])


def indices_before(key: Key, indices: list[Any]) -> list[Any]:
    """The parent's indices of the elements at `indices` in the view that `key` makes."""
    at, gathered = gathered_axes(key)
    within = tuple(indices[at : at + len(gathered)])
    rest = iter(indices[:at] + indices[at + len(gathered) :])
    before = []
    for part in key[:-1]:
        if isinstance(part, slice):
            before.append(part.start + (part.step or 1) * next(rest))
        else:
            before.append(np.broadcast_to(part, gathered)[within].astype(np.intp) if np.ndim(part) else int(part))
    return [*before, *rest]


def format_step(step: Step, shape: tuple[int, ...]) -> str:
    match step:
        case Reshape():
            return f".reshape{step.shape}"
        case Transpose():
            return f".transpose({step.permutation})"
        case Bitcast():
            return f".bitcast({step.dtype.name})"
        case Mask() | Pad():
            return ""
    parts = [*step[:-1], *(slice(0, size) for size in shape[len(step) - 1 :])]
    return f"[{', '.join(map(_format_part, parts))}]"


def _format_part(part: Any) -> str:
    if isinstance(part, slice):
        return f"{part.start}:{part.stop}" + (f":{part.step}" if part.step not in (None, 1) else "")
    return f"<indices {part.min()} to {part.max()}>" if np.ndim(part) and part.size else str(part)
