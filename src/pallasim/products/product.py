"""One way to multiply matrices."""

from dataclasses import dataclass

import numpy as np

from pallasim.dtypes import FLOAT32, is_float

# Looking a float16 up is quicker than NumPy's conversion.
_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(FLOAT32)


def widened(array: np.ndarray) -> np.ndarray:
    """In a type that BLAS multiplies without losing bits. Sums of products of 8-bit integers fit a double."""
    if array.dtype == np.float16:
        return _HALVES.take(array.view(np.uint16), mode="wrap")
    return array.astype(FLOAT32 if is_float(array.dtype) else np.float64, copy=False)


@dataclass(frozen=True)
class Product:
    result: np.dtype

    def __call__(self, left: np.ndarray, right: np.ndarray, start: np.ndarray | None = None) -> np.ndarray:
        sums = widened(left) @ widened(right)
        sums = sums if is_float(self.result) else sums.astype(np.int64)
        return (sums if start is None else start + sums).astype(self.result, copy=False)

    def add_to(self, sums: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
        if sums.dtype is FLOAT32:
            sums += self(left, right)
        else:
            sums[...] = self(left, right, sums)
