"""Where garbage came from, and the lines that it passed on its way."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from pallasim.findings import Location
from pallasim.garbage.marks import CERTAIN, CLEAN, COMPUTED, TRAIL_SHIFT, all_bits, retyped

_BELOW_TRAIL = (np.uint64(1) << TRAIL_SHIFT) - np.uint64(1)

Reason = Literal[
    "unwritten",
    "lost-input",  # an output block starts empty, although its array aliases an input
    "other-index",  # another index of a parallel axis wrote it, perhaps on another core
    "padding",
    "undefined",  # lanes that an operation leaves as they were
    "arithmetic",  # it has no defined result
    "out-of-range",
]


@dataclass(frozen=True)
class Cause:
    """In the user's terms."""

    reason: Reason
    text: str  # a clause: "rows 100:128 of `x` lie past the end of the array"
    help: str = ""
    cores: int = 1  # of the chip, where another index wrote it
    may_be_padding: bool = False  # whether this index had written the rest of that buffer


@dataclass(frozen=True)
class Trail:
    cause: Cause
    origin: Location  # labelled, where the garbage first turned up
    where: str  # the thread and the grid step of that
    buffer: str | None = None  # the name of the one that held it
    read: Location | None = None  # the last load before any arithmetic
    computed: Location | None = None  # the first arithmetic
    output: Location | None = None  # the last launch that it left, labelled with the output's name


class Trails:
    """Numbers the trails of one simulation. There is one for each path through the source, however long the run."""

    def __init__(self) -> None:
        self._trails: list[Trail] = []
        self._numbers: dict[Hashable, int] = {}

    def start(self, key: Hashable, dtype: np.dtype, describe: Callable[[], Trail]) -> np.ndarray:
        """The code of fresh garbage. All that has the same key shares the description of the first."""
        return retyped(self._number(key, describe) | CERTAIN | all_bits(dtype), dtype)

    def read_at(self, codes: np.ndarray, site: Location) -> np.ndarray:
        return self._continued(codes, "read", site, COMPUTED)

    def computed_at(self, codes: np.ndarray, site: Location) -> np.ndarray:
        return self._continued(codes, "computed", site, COMPUTED)

    def left_launch(self, codes: np.ndarray, site: Location) -> np.ndarray:
        return self._continued(codes, "output", site, ~CLEAN)

    def among(self, codes: np.ndarray) -> Iterator[tuple[Trail, np.ndarray]]:
        """Each trail, with the elements that it leads to."""
        numbers = codes >> TRAIL_SHIFT
        for number in _distinct(numbers, codes != 0):
            yield self._trail(number), numbers == number

    def _continued(self, codes: np.ndarray, field: str, site: Location, below: Any) -> np.ndarray:
        """Sets a field in the trails of the codes that are less than `below`."""
        numbers = codes >> TRAIL_SHIFT
        for number in _distinct(numbers, (codes != 0) & (codes < below)):
            trail = self._trail(number)
            if getattr(trail, field) != site:
                changes: Any = {field: site}
                longer = replace(trail, **changes)
                codes = np.where(numbers == number, codes & _BELOW_TRAIL | self._number(longer, longer), codes)
        return codes

    def _number(self, key: Hashable, trail: Trail | Callable[[], Trail]) -> np.uint64:
        """In its place in a code."""
        if key not in self._numbers:
            self._trails.append(trail if isinstance(trail, Trail) else trail())
            self._numbers[key] = len(self._trails)
        number = self._numbers[key]
        return np.uint64(number) << TRAIL_SHIFT | (COMPUTED if self._trails[number - 1].computed else np.uint64(0))

    def _trail(self, number: Any) -> Trail:
        return self._trails[int(number & ~(COMPUTED >> TRAIL_SHIFT)) - 1]


def _distinct(numbers: np.ndarray, chosen: np.ndarray) -> Any:
    """There is seldom more than one, and sorting costs far more than finding that out."""
    numbers = np.asarray(numbers)[chosen]
    return numbers[:1] if not numbers.size or (numbers == numbers[0]).all() else np.unique(numbers)
