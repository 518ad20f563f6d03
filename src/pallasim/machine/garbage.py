"""What unwritten memory holds, and what a run did with it.

Reading garbage is legal, so nothing is tainted. A launch that read some is run again with other garbage, and
whatever then differs depended on it.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from pallasim.dtypes import INT32, is_float
from pallasim.findings import Location

# NaN shows in users' own assertions, but fails every comparison: zero and both signs catch `g == 0` and `g < 0`.
VARIANTS = 4
COMPARED = "a comparison"  # the role of both sides of a test for equality, which may well differ from run to run
BOUND = "a loop's bound"
_MOST_LOOKALIKES = 3
_PATIENCE = 1 << 16  # decisions, or iterations


@cache
def patterns(dtype: np.dtype, variant: int) -> np.ndarray:
    """The values that elements take in turn. With three, neighbours along any axis of 2^n differ, and do not cancel."""
    values: list[Any]
    if is_float(dtype):
        large = [scale * 2.0 ** min(30, ml_dtypes.finfo(dtype).maxexp - 1) for scale in (1, 1.25, 1.5)]
        values = [[np.nan], [0], large, [-each for each in large]]
    elif dtype == np.bool_:
        values = [[True], [False], [True, False, False], [False, True, True]]
    else:
        # The least first, as Pallas poisons buffers, and so that a loop bounded by garbage is empty and not endless.
        limits = ml_dtypes.iinfo(dtype)
        large = [min((1 << min(30, limits.bits - 2)) + step, limits.max) for step in (1, 2, 3)]
        values = [[limits.min or limits.max], [0], large, [-1, -2, -3] if limits.min else [3, 2, 1]]
    return np.array(values[variant]).astype(dtype)


def pattern(dtype: np.dtype, variant: int) -> Any:
    return patterns(dtype, variant)[0]


@dataclass(frozen=True)
class GarbageRead:
    view: str
    where: str
    out_of_range: bool
    shape: tuple[int, ...]  # of what was indexed
    dtype: np.dtype


class Diverged(Exception):
    """A branch or an address came out differently from the first run's."""

    def __init__(self, site: Location, role: str) -> None:
        self.site = site
        self.role = role


class Exhausted(Exception):
    """The run has made every decision that the first did before it was cut short, and all came out the same."""


class Garbage:
    """`variant` fills the reads at the site `only`, or all of them; any others get the first run's garbage.

    `integer` replaces the variant's int32 values.
    """

    def __init__(
        self, variant: int = 0, only: Location | None = None, first: Garbage | None = None, integer: int | None = None
    ) -> None:
        self.variant = variant
        self.only = only
        self.integer = integer
        self.reads: dict[Location, GarbageRead] = {}
        self.decisions = array("q")
        self.lookalikes: dict[int, None] = {}  # the integers that garbage was tested for equality with
        self.read_whole = False  # whether some read found no written element at all
        self.on_doubt: Callable[[Garbage], None] | None = None  # called once if garbage may be keeping a loop going
        self.cut_short = False
        self._first = first
        self._made = 0
        self._left: int | None = None
        self._spread: dict[tuple[Any, ...], np.ndarray] = {}

    @property
    def is_rerun(self) -> bool:
        return self._first is not None

    def values(self, dtype: np.dtype) -> np.ndarray:
        """What the varied reads get."""
        return (
            patterns(dtype, self.variant) if self.integer is None or dtype != INT32 else np.array([self.integer], INT32)
        )

    def value(self, site: Location | None, dtype: np.dtype, shape: tuple[int, ...] = ()) -> Any:
        """A scalar, or an array of `shape`."""
        values = self.values(dtype) if self.only in (None, site) else patterns(dtype, 0)
        if not shape or values.size == 1:
            return values[0]
        if (dtype, shape) not in self._spread:
            self._spread[dtype, shape] = np.resize(values, shape)
        return self._spread[dtype, shape]

    def decide(self, site: Location, role: str, value: Any) -> None:
        """Generated code calls this, once garbage has been read, for each branch and address that came from memory."""
        if role == COMPARED:
            return self._compare(value)
        digest, first = (hash(value.tobytes()) if isinstance(value, np.ndarray) else value) & (1 << 62) - 1, self._first
        self._made += 1
        if first is None:
            self.decisions.append(digest)
            if self.on_doubt and (self._made > _PATIENCE or (role == BOUND and abs(value) > _PATIENCE)):
                on_doubt, self.on_doubt = self.on_doubt, None
                on_doubt(self)
        elif self._made <= len(first.decisions) and first.decisions[self._made - 1] != digest:
            raise Diverged(site, role)
        elif first.cut_short and self._made >= len(first.decisions):
            raise Exhausted

    def _compare(self, side: int) -> None:
        """Called for the left side and then for the right. `id != last_id` holds for all garbage but one value."""
        left, self._left = self._left, side if self._left is None else None
        if left is not None and len(self.lookalikes) < _MOST_LOOKALIKES:
            others = [each for each in (left, side) if each != _FIRST_INTEGER]
            if len(others) == 1 and others[0]:  # zero is tried anyway
                self.lookalikes[others[0]] = None


_FIRST_INTEGER = int(pattern(INT32, 0))
