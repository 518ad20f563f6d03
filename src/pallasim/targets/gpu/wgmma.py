"""Hopper's tensor cores.

JAX's reference says that a `wgmma` waits for all earlier ones (gpu/reference.md, "Waiting for the operation to
complete"). The lowering emits `wgmma.commit_group` and no `wgmma.wait_group`, so here it does not wait. A fault that
the promise would have prevented is a warning.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.garbage.marks import Given, Marked, MaybeMarks
from pallasim.machine import access
from pallasim.machine.clocks import Clock
from pallasim.machine.garbage_access import add_marks, loaded, marks_in, multiplied
from pallasim.machine.races import race
from pallasim.machine.shadow import READ, WRITE, Access
from pallasim.machine.views import View
from pallasim.products import Product
from pallasim.targets.gpu.fences import use_smem
from pallasim.targets.gpu.threads import GpuThread, Work


class WgmmaAccess(Work):
    __slots__ = ()
    thread: GpuThread

    def qualify(self, fault: Finding, clock: Clock) -> Finding:
        if clock.get(self.thread.wgmmas_issued, 0) <= self.time:
            return fault
        return replace(
            fault,
            kind="data-race",
            code="missing-wgmma-wait",
            severity="warning",
            notes=(
                *fault.notes,
                "JAX's reference says that the next `wgmma` waits for this one, but JAX emits no such wait",
            ),
            help="call `plgpu.wgmma_wait(1)` after the next `wgmma`, which leaves only that one running",
        )


def _operand(thread: GpuThread, site: Location, operand: View) -> tuple[np.ndarray, MaybeMarks]:
    use_smem(WgmmaAccess(thread, site, operand, READ, thread.wgmmas))
    if operand.guard is operand.buffer and not operand.buffer.missing:
        return operand.array, 0
    return access.fetch(thread, site, operand, "wgmma"), marks_in(thread, site, operand, "wgmma")


def _wgmma(
    thread: GpuThread,
    site: Location,
    accumulator: View,
    left: View | np.ndarray,
    right: View,
    product: Product,
    garbage: Given = (0,),
) -> None:
    queue = thread.wgmmas
    rows, row_marks = _operand(thread, site, left) if isinstance(left, View) else (left, *garbage)
    columns, column_marks = _operand(thread, site, right)
    if accumulator.array is not None:
        product.add_to(accumulator.array, rows, columns)
    else:
        accumulator.write(product(rows, columns, accumulator.read()))
    if row_marks or column_marks or accumulator.buffer.missing:
        marks = multiplied(thread, site, accumulator.dtype, Marked(rows, row_marks), Marked(columns, column_marks))
        add_marks(thread, site, accumulator, marks)
    queue.latest = thread.accumulating[accumulator.buffer] = WgmmaAccess(thread, site, accumulator, WRITE, queue)
    thread.clock[thread.wgmmas_issued] = queue.completed = queue.completed + 1


def _wgmma_wait(thread: GpuThread, site: Location, pending: int) -> None:
    thread.wgmmas.wait(thread, pending)
    if not pending:
        thread.accumulating.clear()


def _wgmma_result(thread: GpuThread, site: Location, accumulator: View) -> tuple[np.ndarray, MaybeMarks]:
    latest = thread.accumulating.get(accumulator.buffer)
    if latest and not latest.precedes(thread.clock):
        thread.machine.report(race(latest, Access(thread, site, accumulator, READ)))
    return accumulator.read().copy(), loaded(thread, site, accumulator)


OPERATIONS: dict[str, Callable[..., Any]] = {"wgmma": _wgmma, "wgmma_wait": _wgmma_wait, "wgmma_result": _wgmma_result}
