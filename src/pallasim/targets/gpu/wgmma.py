"""Hopper's tensor cores. Issuing a `wgmma` waits for all earlier ones, as JAX's Mosaic GPU reference promises."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pallasim.dtypes import FLOAT32, is_float
from pallasim.findings import Location
from pallasim.machine import access
from pallasim.machine.races import race
from pallasim.machine.shadow import READ, WRITE, Access
from pallasim.machine.views import View
from pallasim.targets.gpu.fences import use_smem
from pallasim.targets.gpu.threads import GpuThread, Work

# Looking a float16 up is quicker than NumPy's conversion.
_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(FLOAT32)


def widened(array: np.ndarray) -> np.ndarray:
    """In a type that BLAS multiplies without losing bits. Sums of products of 8-bit integers fit a double."""
    if array.dtype == np.float16:
        return _HALVES.take(array.view(np.uint16), mode="wrap")
    return array.astype(FLOAT32 if is_float(array.dtype) else np.float64, copy=False)


def accumulated(start: Any, product: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (start + (product if is_float(dtype) else product.astype(np.int64))).astype(dtype, copy=False)


def _operand(thread: GpuThread, site: Location, operand: View | np.ndarray) -> np.ndarray:
    if not isinstance(operand, View):
        return widened(operand)
    use_smem(thread, site, operand, READ, thread.wgmmas)
    plain = operand.guard is operand.buffer and not operand.buffer.missing
    value = operand.array if plain else access.fetch(thread, site, operand, "wgmma")
    return value if value.dtype is FLOAT32 else widened(value)


def _wgmma(thread: GpuThread, site: Location, accumulator: View, left: View | np.ndarray, right: View) -> None:
    queue = thread.wgmmas
    thread.clock[queue.slot] = queue.completed
    product = _operand(thread, site, left).dot(_operand(thread, site, right))
    if (sums := accumulator.array) is not None and sums.dtype is FLOAT32:
        sums += product
    else:
        access.put(thread, site, accumulator, accumulated(accumulator.read(), product, accumulator.dtype))
    queue.latest = Work(thread, site, accumulator, WRITE, queue)
    queue.completed += 1


def _wgmma_wait(thread: GpuThread, site: Location, pending: int) -> None:
    thread.wgmmas.wait(thread, pending)


def _wgmma_result(thread: GpuThread, site: Location, accumulator: View) -> np.ndarray:
    latest = thread.wgmmas.latest
    if latest and latest.view.buffer is accumulator.buffer and not latest.precedes(thread.clock):
        thread.machine.report(race(latest, Access(thread, site, accumulator, READ)))
    return accumulator.read().copy()


OPERATIONS: dict[str, Callable[..., Any]] = {"wgmma": _wgmma, "wgmma_wait": _wgmma_wait, "wgmma_result": _wgmma_result}
