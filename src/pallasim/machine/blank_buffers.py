"""Buffers with no memory of their own: those of an analysis, and the blank ones of a dry run."""

import math
import mmap
from ctypes import addressof
from functools import cache
from typing import Any

import numpy as np

from pallasim.llvm.numpy_loops import data_address
from pallasim.machine.buffers import DATA, Buffer, Why
from pallasim.machine.views import View


def untouched(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array for the places of its elements. It reads as zeros and cannot be written."""
    return np.ndarray(shape, dtype, memoryview(_zeros((math.prod(shape) * dtype.itemsize).bit_length())))


@cache
def _zeros(bits: int) -> mmap.mmap:
    return mmap.mmap(-1, 1 << bits, mmap.MAP_PRIVATE, mmap.PROT_READ)


class BlankBuffer(Buffer):
    """It never holds garbage. It has a mask only while its writes are counted."""

    is_blank = True

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype, varies: bool, **place: Any) -> None:
        super().__init__(name, untouched(shape, dtype), initialized=True, **place)
        self.varies = varies  # whether two writes to one element are taken to differ
        self.state[DATA] = data_address(self.array)

    def address(self) -> int:
        return addressof(self.state)

    def count_writes(self) -> None:
        super().forget()
        super().count_writes()

    def forget(self, cause: Why | None = None) -> None:
        pass

    def mark_unwritten(self, view: View) -> None:
        pass

    def poison_unwritten(self, view: View) -> None:
        pass

    def has_written(self, view: View) -> bool:
        return True
