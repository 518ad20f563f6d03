"""Asks Linux to back XLA's large buffers with huge pages, as NumPy does for its own arrays.

A launch is the first to touch its outputs, and faulting them in by small pages can take longer than the kernel.
"""

import ctypes
import mmap

import numpy as np

_LEAST_BYTES = 4 << 20  # as in NumPy
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_LIBC = ctypes.CDLL(None)


def ask_for_huge_pages(array: np.ndarray) -> None:
    """For a contiguous array. It is only advice, so a system that refuses it is no error."""
    if array.nbytes >= _LEAST_BYTES and _ADVICE is not None:
        skipped = -array.ctypes.data % mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(array.ctypes.data + skipped), ctypes.c_size_t(array.nbytes - skipped), _ADVICE)
