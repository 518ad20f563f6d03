"""A number for each element of a buffer, stored once for each run of elements that accesses treat alike.

Kernels move rows and tiles, so a cell is usually hundreds of elements. Cells are split whenever a view cuts one.
"""

import math
from typing import Any

import numpy as np

from pallasim.llvm.numpy_loops import data_address
from pallasim.machine.views import Rows, View


class Cells:
    def __init__(self, array: np.ndarray) -> None:
        self._address, self._item = data_address(array), array.itemsize
        self._bytes = max(array.nbytes, 1)  # that one cell stands for
        self.numbers = np.zeros(1, np.int32)

    def locate(self, view: View) -> tuple[np.ndarray, Any]:
        """`array[index]` is each cell that the view covers, once. It can split cells, and so replace `numbers`."""
        if type(view) is Rows:
            return self._over(view.parent.array, keeps=1), view.distinct
        if view.array is not None:
            return self._over(view.array, keeps=0), ...
        offsets = view.locate(view.buffer.array)[1]
        self._split(self._item)
        return self.numbers, offsets

    def _over(self, array: np.ndarray, keeps: int) -> np.ndarray:
        """The first `keeps` axes stay as they are, and the others may be rearranged."""
        if not array.size:
            return self.numbers[:0]
        axes = [*zip(array.strides, array.shape, strict=True)]
        outer, run = [], self._item
        for stride, size in sorted(axis for axis in axes[keeps:] if axis[1] > 1):
            if stride == run:
                run *= size
            else:
                outer.append((stride, size))
        outer = [*axes[:keeps], *reversed(outer)]
        start = data_address(array) - self._address
        self._split(math.gcd(self._bytes, start, run, *(stride for stride, size in outer if size > 1)))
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
