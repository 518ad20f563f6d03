"""The rule of a matrix product: garbage in a row on the left or a column on the right stays in that row or column."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pallasim.dtypes import FLOAT32
from pallasim.garbage.marks import CERTAIN, CLEAN, UNBOUNDED, merged, merged_along, without_repeats


def of_product(left: np.ndarray, right: np.ndarray, values: Callable[[], tuple[Any, Any]]) -> np.ndarray:
    """From the codes of two stacks of matrices, in their whole shapes, to those of `left @ right`."""

    def transposed() -> tuple[Any, Any]:
        first, second = values()
        return second.mT, first.mT

    return merged(_from_rows(left, right, values), _from_rows(right.mT, left.mT, transposed).mT)


def _from_rows(own: np.ndarray, other: np.ndarray, values: Callable[[], tuple[Any, Any]]) -> np.ndarray:
    """What the left operand's garbage gives. Zeros on the right can cancel it: see `times_zero`."""
    codes = without_repeats(own)
    rows = merged_along(codes, -1)
    if not rows.any():
        return rows
    left, right = values()
    unbounded = codes & UNBOUNDED != 0
    spoilt = (unbounded & ~np.isfinite(left)).any(-1, keepdims=True)
    if not (rows.astype(bool) & ~spoilt).any():
        return rows
    counts = np.matmul(own != 0, (right != 0) | (other != 0), dtype=FLOAT32)
    cancelled = np.where(unbounded.any(-1, keepdims=True), rows & ~CERTAIN, CLEAN)
    return np.where(spoilt | (counts > 0), rows, cancelled)
