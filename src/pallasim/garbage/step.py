"""What a rule sees of the operation that it follows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pallasim.findings import Location
from pallasim.garbage.marks import CLEAN, merged, spread_along
from pallasim.garbage.trails import Trails


@dataclass(slots=True)
class Step:
    trails: Trails
    site: Location
    codes: Sequence[np.ndarray]  # of each operand; `CLEAN` itself for one that holds no garbage
    value: Callable[[int], Any]  # of an operand, by its position. It may have to be computed again
    operands: Sequence[Any]  # their types, each with a shape and a dtype
    results: Sequence[Any]
    reachable: Sequence[bool]  # whether each operand could ever hold garbage
    attributes: Mapping[str, Any]

    @property
    def dtype(self) -> np.dtype:
        return self.results[0].dtype

    def spread(self, position: int, axes: Iterable[int] | None = None) -> np.ndarray:
        """An operand's codes in its whole shape, or whole along these axes."""
        shape = self.operands[position].shape
        return spread_along(self.codes[position], shape, range(len(shape)) if axes is None else axes)

    def ranked(self, position: int) -> np.ndarray:
        """An operand's codes with as many axes as it has."""
        return self.spread(position, ())

    def computed(self, *codes: Any) -> np.ndarray:
        """Merges codes whose elements go through arithmetic here."""
        return merged(*(self.trails.computed_at(np.asarray(each), self.site) for each in codes if each is not CLEAN))


# Gives the codes of the result, or a list of them if there are several.
Rule = Callable[[Step], Any]
