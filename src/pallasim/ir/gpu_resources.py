"""How much of a multiprocessor's memory one block of a GPU kernel takes, as Mosaic GPU's lowering counts it."""

import math

from pallasim.ir.kernel import Kernel
from pallasim.ir.liveness import peak
from pallasim.ir.types import Allocation

_SMEM_ALIGNMENT = 1024
_BARRIER_BYTES = 8
_TMEM_ALIGNMENT = 8  # columns
_FEWEST_TMEM_COLUMNS = 32


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def smem_size(buffer: Allocation) -> int:
    if buffer.type.holds == "barrier":
        return math.prod(buffer.type.shape) * _BARRIER_BYTES
    return _round_up(buffer.padded_bytes, _SMEM_ALIGNMENT)


def tmem_size(buffer: Allocation) -> int:
    return _round_up(buffer.details.columns, _TMEM_ALIGNMENT)


def smem_bytes(buffers: list[Allocation]) -> int:
    return sum(map(smem_size, buffers))


def tmem_columns(buffers: list[Allocation]) -> int:
    """The hardware hands out a power of two."""
    needed = sum(map(tmem_size, buffers))
    return needed and max(_FEWEST_TMEM_COLUMNS, 1 << (needed - 1).bit_length())


def smem_peak(kernel: Kernel) -> list[Allocation]:
    return peak(kernel.programs[0].body, "smem", size=smem_size)


def tmem_peak(kernel: Kernel) -> list[Allocation]:
    return peak(kernel.programs[0].body, "tmem", size=tmem_size)
