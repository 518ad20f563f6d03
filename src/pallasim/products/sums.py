"""Adds a product's terms as a GPU's tensor cores do, bit for bit.

An instruction takes a few terms and the accumulator at once. It aligns them all to the largest exponent, cuts each off
some bits below it, adds exactly, and rounds once. A term's exponent is the sum of its factors' exponents, so it is
not normalised. NumPy would take a hundred times as long, so the loop is native code.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from pallasim.dtypes import FLOAT16, FLOAT32
from pallasim.llvm import jit
from pallasim.llvm.assembly import Assembly
from pallasim.llvm.lanes import FLOAT64, WORD, Lanes
from pallasim.subnormals import subnormals

_COLUMNS = 32  # at a time
_EXPONENT = 0x7FF << 52


@dataclass(frozen=True)
class Sums:
    terms: int  # that one instruction adds
    kept_bits: int  # of each term, below the leading bit of the largest
    lowest_exponents: tuple[int, int]  # of the operands' types, which their subnormals have too
    accumulator: np.dtype
    # Of each 32 terms, alternate pairs form two sums, and the accumulator is then added to them as a plain float.
    interleaved: bool = False

    @property
    def is_short(self) -> bool:
        """Whether it loses more than the last bits of a float32."""
        return self.kept_bits < 23 or self.accumulator != FLOAT32

    def __call__(self, left: np.ndarray, right: np.ndarray, start: np.ndarray | None) -> np.ndarray:
        total = np.zeros((*left.shape[:-1], right.shape[-1]), self.accumulator)
        total[...] = 0 if start is None else start
        with subnormals(flushed=False):
            for matrix in np.ndindex(left.shape[:-2]):
                add = self._add_interleaved if self.interleaved else self._add
                total[matrix] = add(left[matrix], right[matrix], total[matrix])
        return total

    def _add_interleaved(self, left: np.ndarray, right: np.ndarray, total: np.ndarray) -> np.ndarray:
        order = np.arange(32).reshape(8, 2, 2).swapaxes(0, 1).ravel()
        for first in range(0, len(right), 32):
            total = total + self._add(left[:, first + order], right[first + order], np.zeros_like(total))
        return total

    def _add(self, left: np.ndarray, right: np.ndarray, start: np.ndarray) -> np.ndarray:
        (rows, columns), depth = start.shape, -(-len(right) // self.terms) * self.terms
        width = -(-columns // _COLUMNS) * _COLUMNS
        left, total = _padded(left, rows, depth), _padded(start, rows, width)
        # A strip of columns lies together, so that it stays in the cache while all the rows pass.
        right = _padded(right, depth, width).reshape(depth, -1, _COLUMNS).swapaxes(0, 1).copy()
        powers = map(_powers, (left, right), self.lowest_exponents)
        arrays = [left, right, *powers, total]
        frame = np.array([rows, depth, width, *(each.ctypes.data for each in arrays)], WORD)
        _compiled(self.terms, self.kept_bits, self.accumulator)(frame.ctypes.data)
        return total[:, :columns].astype(self.accumulator)


def _padded(array: np.ndarray, rows: int, columns: int) -> np.ndarray:
    padded = np.zeros((rows, columns))
    padded[: array.shape[0], : array.shape[1]] = array
    return padded


def _powers(x: np.ndarray, lowest: int) -> np.ndarray:
    """Two to the exponent of each number. Zeros, infinities and NaNs take no part in the alignment."""
    powers = np.maximum((x.view(WORD) & _EXPONENT).view(FLOAT64), 2.0**lowest)
    return np.where((x != 0) & np.isfinite(x), powers, 0)


def _larger(x: Lanes, y: Lanes | float) -> Lanes:
    return (x > y).select(x, y)


def _power(x: Lanes, lowest: int) -> Lanes:
    power = (x.reinterpret(WORD) & _EXPONENT).reinterpret(FLOAT64)
    return _larger((power < np.inf).select(power, 0), 2.0**lowest)


@cache
def _compiled(terms: int, kept_bits: int, accumulator: np.dtype) -> Callable[[int], None]:
    """Doubles hold every product and every sum exactly."""
    assembly, limits = Assembly(), ml_dtypes.finfo(accumulator)
    rows, depth, width, left, right, left_powers, right_powers, total = (
        (assembly.frame + 8 * word).load() for word in range(8)
    )

    def products(first: Lanes, second: Lanes, row: Lanes, column: Lanes, start: Lanes) -> list[Lanes]:
        first, second = first + (row * depth + start) * 8, second + (column * depth + start * _COLUMNS) * 8
        return [
            (second + 8 * _COLUMNS * term).load(FLOAT64, _COLUMNS) * (first + 8 * term).load(FLOAT64)
            for term in range(terms)
        ]

    with (
        assembly.counting(0, width, _COLUMNS) as column,
        assembly.counting(0, rows) as row,
        assembly.counting(0, depth, terms) as start,
    ):
        place = total + (row * width + column) * 8
        before = place.load(FLOAT64, _COLUMNS)
        # The alignment goes seven bits below the accumulator's least normal number, and no further.
        largest = (before != 0).select(_power(before, int(limits.minexp)), 2.0 ** (int(limits.minexp) - 7))
        for power in products(left_powers, right_powers, row, column, start):
            largest = _larger(largest, power)
        scale = 2.0**kept_bits / largest
        exact = (before * scale).intrinsic("trunc")
        for term in products(left, right, row, column, start):
            exact = exact + (term * scale).intrinsic("trunc")
        exact = exact * (largest * 2.0**-kept_bits)
        unit = _power(exact, int(limits.minexp)) * 2.0 ** -min(kept_bits, int(limits.nmant))
        after = (exact / unit).intrinsic("rint" if accumulator == FLOAT16 else "trunc") * unit
        place.store((abs(after) > float(limits.max)).select(after * np.inf, after))
    return jit.compile_for_good(assembly)
