"""A number for each element of a buffer, stored once for each run of elements that accesses treat alike.

Kernels move rows and tiles, so a cell is usually hundreds of elements. Cells are split whenever a view cuts one.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from pallasim.llvm.numpy_loops import data_address
from pallasim.machine.views import MappedView, Rows, View


class Cells:
    def __init__(self, array: np.ndarray) -> None:
        self._address, self._item = data_address(array), array.itemsize
        self._bytes = max(array.nbytes, 1)  # that one cell stands for
        self.numbers = np.zeros(1, np.int32)
        self._latest: tuple[View, tuple[np.ndarray, Any]] | None = None  # an access is checked, and then recorded

    def locate(self, view: View) -> tuple[np.ndarray, Any]:
        """`array[index]` is each cell that the view covers, once. It can split cells, and so replace `numbers`."""
        if not self._latest or self._latest[0] is not view:
            self._latest = view, self._locate(view)
        return self._latest[1]

    def _locate(self, view: View) -> tuple[np.ndarray, Any]:
        if view.array is not None:
            return self._over(view.array, keeps=0), ...
        if type(view) is Rows:
            return self._over(view.parent.array, keeps=1), view.distinct
        assert isinstance(view, MappedView)
        return self._at(view.offsets)

    def _at(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._bytes > self._item and offsets.size:
            last = np.flatnonzero(offsets[1:] != offsets[:-1] + 1)  # of each run of neighbours
            edges = np.concatenate([offsets[:1], offsets[last] + 1, offsets[last + 1], offsets[-1:] + 1])
            self._split(math.gcd(self._bytes, int(np.gcd.reduce(edges)) * self._item))
        length = self._bytes // self._item
        return self.numbers, offsets[offsets % length == 0] // length if length > 1 else offsets

    def _over(self, array: np.ndarray, keeps: int) -> np.ndarray:
        if not array.size:
            return self.numbers[:0]
        outer, run, divisor = _runs(array.shape, array.strides, self._item, keeps)
        start = data_address(array) - self._address
        self._split(math.gcd(self._bytes, start, divisor))
        cell = self._bytes
        if not outer:
            return self.numbers[start // cell : (start + run) // cell]
        shape, strides = [*(size for _, size in outer), run // cell], [*(stride // cell * 4 for stride, _ in outer), 4]
        return np.ndarray(shape, np.int32, self.numbers, start // cell * 4, strides)

    def _split(self, size: int) -> None:
        if size < self._bytes:
            parts = self._bytes // size
            # Zeros that were never touched take no memory.
            self.numbers = (
                self.numbers.repeat(parts) if self.numbers.any() else np.zeros(self.numbers.size * parts, np.int32)
            )
            self._bytes = size


@lru_cache(maxsize=1024)
def _runs(shape: tuple[int, ...], strides: tuple[int, ...], item: int, keeps: int) -> tuple[Any, int, int]:
    """An array as runs of bytes: the stride and size of each axis over them, their length, and what divides all.

    The first `keeps` axes stay as they are, and the others may be rearranged.
    """
    axes, outer, run = [*zip(strides, shape, strict=True)], [], item
    for stride, size in sorted(axis for axis in axes[keeps:] if axis[1] > 1):
        if stride == run:
            run *= size
        else:
            outer.append((stride, size))
    outer = [*axes[:keeps], *reversed(outer)]
    return outer, run, math.gcd(run, *(stride for stride, size in outer if size > 1))
