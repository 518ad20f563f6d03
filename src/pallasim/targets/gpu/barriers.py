"""Arrivals and waits on the barriers of a block or a cluster."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pallasim.findings import Location
from pallasim.machine.access import element
from pallasim.machine.views import View
from pallasim.targets.gpu.blocks import BlockBarrier
from pallasim.targets.gpu.threads import GpuThread
from pallasim.targets.gpu.tmem_fences import follow_tensor_core, order_tensor_core

_WARP_LANES, _WARPGROUP_LANES = 32, 128


def _arrive(thread: GpuThread, site: Location, view: View) -> None:
    barrier: BlockBarrier = element(thread, site, view)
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
        element(thread, site, block.counterpart(view)).arrive(thread, site)


def _observers(thread: GpuThread, barrier: BlockBarrier) -> list[GpuThread]:
    """Each lane counts phases for itself. So once a warp has waited alone, its warpgroup is four observers."""
    warpgroup, observers = thread.warpgroup, barrier.observers
    if thread is warpgroup:
        return thread.warps if any(warp in observers for warp in thread.warps) else [thread]
    if warpgroup in observers:
        shared = observers.pop(warpgroup)
        observers.update({warp: replace(shared) for warp in warpgroup.warps})
    return [thread]


def _wait(thread: GpuThread, site: Location, view: View) -> None:
    barrier: BlockBarrier = element(thread, site, view) if view.array is None else view.array.item()
    if not thread.warpgroup.warps:
        barrier.wait(thread, site, thread)
    else:
        # JAX's Blackwell matmul has an idle warp keep up with a cluster barrier, trusting it to start with the others.
        since, thread.forked = thread.forked if barrier.kind.groups else None, None
        for who in _observers(thread, barrier):
            barrier.wait(thread, site, who, since)
    if barrier.kind.orders_tensor_core:
        follow_tensor_core(thread, site)


def _test(thread: GpuThread, site: Location, view: View) -> bool:
    barrier: BlockBarrier = element(thread, site, view)
    thread.machine.scheduler.pause(thread)
    ready = all(map(barrier.is_ready, _observers(thread, barrier)))
    if ready:
        _wait(thread, site, view)
    return ready


def _named_barrier(thread: GpuThread, site: Location, number: int, lanes: int, waits: bool) -> None:
    thread.unfenced_reads.clear()
    own = _WARPGROUP_LANES if thread is thread.warpgroup else _WARP_LANES
    thread.block.meeting(number).attend(thread, site, own, lanes, waits)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "barrier_arrive": _arrive,
    "barrier_wait": _wait,
    "barrier_test": _test,
    "named_barrier": _named_barrier,
}
