"""Hopper's tensor cores.

JAX's reference says that a `wgmma` waits for all earlier ones (gpu/reference.md, "Waiting for the operation to
complete"). The lowering emits `wgmma.commit_group` and no `wgmma.wait_group`, so here it does not wait. A fault that
the promise would have prevented is a warning.
"""

from dataclasses import replace

from pallasim.findings import Finding, Location
from pallasim.machine.views import View
from pallasim.ordering.clocks import Clock
from pallasim.ordering.races import race
from pallasim.ordering.shadow import READ, WRITE, Access
from pallasim.targets.gpu.ordering.blocks import ClockedGpuThread
from pallasim.targets.gpu.ordering.fences import use_smem
from pallasim.targets.gpu.ordering.work import Work


class WgmmaAccess(Work):
    __slots__ = ()
    thread: ClockedGpuThread

    def qualify(self, fault: Finding, clock: Clock) -> Finding:
        if clock.get(self.thread.wgmmas_issued, 0) <= self.time:
            return fault
        promise = "JAX's reference says that the next `wgmma` waits for this one, but JAX emits no such wait"
        return replace(
            fault,
            kind="data-race",
            code="missing-wgmma-wait",
            severity="warning",
            notes=(*fault.notes, promise),
            help="call `plgpu.wgmma_wait(1)` after the next `wgmma`, which leaves only that one running",
        )


def _wgmma(thread: ClockedGpuThread, site: Location, accumulator: View, left: View | None, right: View) -> None:
    queue = thread.wgmmas
    for operand in (right,) if left is None else (left, right):
        use_smem(WgmmaAccess(thread, site, operand, READ, queue))
    queue.latest = thread.accumulating[accumulator.buffer] = WgmmaAccess(thread, site, accumulator, WRITE, queue)
    thread.clock[thread.wgmmas_issued] = queue.completed = queue.completed + 1


def _wgmma_wait(thread: ClockedGpuThread, site: Location, pending: int) -> None:
    thread.wgmmas.wait(thread, pending)
    if not pending:
        thread.accumulating.clear()


def _wgmma_result(thread: ClockedGpuThread, site: Location, accumulator: View) -> None:
    latest = thread.accumulating.get(accumulator.buffer)
    if latest and not latest.precedes(thread.clock):
        thread.analysis.report(race(latest, Access(thread, site, accumulator, READ)))


CHECKS = {"wgmma": _wgmma, "wgmma_wait": _wgmma_wait, "wgmma_result": _wgmma_result}
