"""Calls the inner loops of NumPy's ufuncs from native code, and reads its arrays.

The layouts are NumPy's public C API: `PyUFuncObject` in ufuncobject.h and `PyArrayObject_fields` in ndarraytypes.h.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

ARRAY_DATA = object.__basicsize__

# A call's addresses, sizes and steps come first in the frame.
PARAMETER_BYTES = 16 * 8


def data_address(array: np.ndarray) -> int:
    """Ten times as quick as `array.ctypes.data`."""
    return ctypes.c_void_p.from_address(id(array) + ARRAY_DATA).value or 0


class _Ufunc(ctypes.Structure):
    _fields_ = (
        ("head", ctypes.c_char * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
        ("data", ctypes.POINTER(ctypes.c_void_p)),
    )


def call(
    assembly: Any,
    ufunc: np.ufunc,
    dtype: np.dtype,
    addresses: Sequence[Any],
    sizes: Sequence[int],
    steps: Sequence[int],
) -> None:
    """Runs the loop whose operands and result are all of `dtype`."""
    position, table = ufunc.types.index(f"{dtype.char * ufunc.nin}->{dtype.char}"), _Ufunc.from_address(id(ufunc))
    frame = assembly.frame
    for number, word in enumerate([*addresses, *sizes, *steps]):
        (frame + 8 * number).store(word)
    first_size, first_step = frame + 8 * len(addresses), frame + 8 * (len(addresses) + len(sizes))
    assembly.call(table.functions[position], frame, first_size, first_step, table.data[position] or 0)
