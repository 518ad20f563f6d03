"""Hopper's tensor cores. Issuing a `wgmma` waits for all earlier ones, as JAX's Mosaic GPU reference promises."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pallasim.findings import Location
from pallasim.machine import access
from pallasim.machine.races import race
from pallasim.machine.shadow import READ, WRITE, Access
from pallasim.machine.views import View
from pallasim.products import Product
from pallasim.targets.gpu.fences import use_smem
from pallasim.targets.gpu.threads import GpuThread, Work


def _operand(thread: GpuThread, site: Location, operand: View | np.ndarray) -> np.ndarray:
    if not isinstance(operand, View):
        return operand
    use_smem(thread, site, operand, READ, thread.wgmmas)
    plain = operand.guard is operand.buffer and not operand.buffer.missing
    return operand.array if plain else access.fetch(thread, site, operand, "wgmma")


def _wgmma(
    thread: GpuThread, site: Location, accumulator: View, left: View | np.ndarray, right: View, product: Product
) -> None:
    queue = thread.wgmmas
    thread.clock[queue.slot] = queue.completed
    operands = _operand(thread, site, left), _operand(thread, site, right)
    if accumulator.array is not None:
        product.add_to(accumulator.array, *operands)
    else:
        access.put(thread, site, accumulator, product(*operands, accumulator.read()))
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
