"""What unwritten memory holds, and what a run did with it.

Reading garbage is legal, so nothing is tainted. A launch that read some is run again with other garbage, and
whatever then differs depended on it.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from pallasim.dtypes import is_float
from pallasim.findings import Location

# NaN shows in users' own assertions, but fails every comparison: zero and both signs catch `g == 0` and `g < 0`.
VARIANTS = 4


@cache
def pattern(dtype: np.dtype, variant: int) -> Any:
    if is_float(dtype):
        large = 2.0 ** min(30, ml_dtypes.finfo(dtype).maxexp - 1)
        return np.array((np.nan, 0, large, -large)[variant]).astype(dtype)[()]
    if dtype == np.bool_:
        return np.bool_(variant % 2 == 0)
    # The least first, as Pallas poisons buffers, and so that a loop bounded by garbage is empty rather than endless.
    limits = ml_dtypes.iinfo(dtype)
    return np.array(
        (limits.min or limits.max, 0, (1 << min(30, limits.bits - 2)) + 1, -1 if limits.min else 1)[variant]
    ).astype(dtype)[()]


@dataclass(frozen=True)
class GarbageRead:
    view: str
    where: str
    out_of_range: bool
    shape: tuple[int, ...]  # of what was indexed


class Diverged(Exception):
    """A branch or an address came out differently from the first run's."""

    def __init__(self, site: Location, role: str) -> None:
        self.site = site
        self.role = role


class Garbage:
    """`variant` fills the reads at the site `only`, or all of them; any others get the first run's garbage."""

    __slots__ = ("_expected", "decisions", "only", "reads", "variant")

    def __init__(self, variant: int = 0, only: Location | None = None, first: Garbage | None = None) -> None:
        self.variant = variant
        self.only = only
        self.reads: dict[Location, GarbageRead] = {}
        self.decisions = array("q")
        self._expected = None if first is None else iter(first.decisions)

    def value(self, site: Location | None, dtype: np.dtype) -> Any:
        return pattern(dtype, self.variant if self.only in (None, site) else 0)

    def decide(self, site: Location, role: str, value: Any) -> None:
        """Generated code calls this, once garbage has been read, for each branch and address that came from memory."""
        digest = hash(value.tobytes()) if isinstance(value, np.ndarray) else value
        if self._expected is None:
            self.decisions.append(digest & (1 << 62) - 1)
        elif next(self._expected, None) not in (None, digest & (1 << 62) - 1):
            raise Diverged(site, role)
