"""Arrivals and waits on the barriers of a block or a cluster."""

from dataclasses import replace

from pallasim.findings import Location
from pallasim.machine.views import View
from pallasim.ordering.accesses import element
from pallasim.targets.gpu.ordering.blocks import BlockBarrier, ClockedGpuThread
from pallasim.targets.gpu.ordering.tmem_fences import follow_tensor_core, order_tensor_core


def _arrive(thread: ClockedGpuThread, site: Location, view: View) -> None:
    barrier: BlockBarrier = element(view)
    kind = barrier.kind
    thread.unfenced_reads.clear()
    if kind.orders_tensor_core:
        order_tensor_core(thread, site)
    if not kind.groups:
        barrier.arrive(thread, site)
        return
    blocks = list(dict.fromkeys(block for axes in kind.groups for block in thread.block.along(axes)))
    # One instruction arrives on all of them, so whoever hears of one arrival has heard of the others.
    epoch = thread.clock[thread.slot]
    for block in blocks[:1] if kind.leader_tracked else blocks:
        thread.clock[thread.slot] = epoch
        element(block.counterpart(view)).arrive(thread, site)


def _waiters(thread: ClockedGpuThread, barrier: BlockBarrier) -> list[ClockedGpuThread]:
    """Each lane counts phases for itself. So once a warp has waited alone, its warpgroup is four waiters."""
    warpgroup, waiters = thread.warpgroup, barrier.waiters
    if thread is warpgroup:
        return thread.warps if any(warp in waiters for warp in thread.warps) else [thread]
    if warpgroup in waiters:
        shared = waiters.pop(warpgroup)
        waiters.update({warp: replace(shared) for warp in warpgroup.warps})
    return [thread]


def _wait(thread: ClockedGpuThread, site: Location, view: View) -> None:
    barrier: BlockBarrier = element(view)
    if not thread.warpgroup.warps:
        barrier.wait(thread, site, thread)
    else:
        # JAX's Blackwell matmul has an idle warp keep up with a cluster barrier, trusting it to start with the others.
        since, thread.forked = thread.forked if barrier.kind.groups else None, None
        for who in _waiters(thread, barrier):
            barrier.wait(thread, site, who, since)
    if barrier.kind.orders_tensor_core:
        follow_tensor_core(thread, site)


def _named_barrier(thread: ClockedGpuThread, site: Location, number: int, lanes: int, waits: bool) -> None:
    thread.unfenced_reads.clear()
    thread.block.meeting(number).attend(thread, site, thread.place.lanes, lanes, waits)


CHECKS = {
    "barrier_arrive": _arrive,
    "barrier_wait": _wait,
    "named_barrier": _named_barrier,
}
