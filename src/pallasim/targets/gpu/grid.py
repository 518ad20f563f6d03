"""Starts the clusters of a grid on one device, and reaches other blocks and devices.

Nothing orders clusters, so one at a time is enough, and memory does not grow with the grid. Another starts when one
ends, or when a thread is about to wait for some other block, for as long as the chip has room.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.ir import Allocation
from pallasim.machine import access
from pallasim.machine.buffers import Buffer
from pallasim.machine.clocks import join
from pallasim.machine.garbage_access import decide, marks_in
from pallasim.machine.machine import Machine
from pallasim.machine.shadow import WRITE
from pallasim.machine.threads import Wait
from pallasim.machine.views import View
from pallasim.targets.gpu import scopes
from pallasim.targets.gpu.blocks import Cluster, no_such
from pallasim.targets.gpu.entry import check_entered
from pallasim.targets.gpu.gmem_fences import GmemStores
from pallasim.targets.gpu.plan import plan_of
from pallasim.targets.gpu.relays import Relays
from pallasim.targets.gpu.threads import WARPS, GpuThread, Work
from pallasim.targets.target import Job

_ANSWER_BYTES = 16


class Device:
    def __init__(
        self, machine: Machine, job: Job, number: int, peers: dict[int, Device], operands: dict[Allocation, Buffer]
    ) -> None:
        self.machine = machine
        self.job = job
        self.number = number
        self.peers = peers
        self.plan = plan_of(job.kernel, job.chip)
        self.operands = operands
        self.views: dict[Any, View] = {buffer.key: buffer.view() for buffer in operands.values()}  # all of GMEM
        self.places = list(itertools.product(*map(range, self.plan.cluster)))
        self.resident: set[Cluster] = set()
        self.relays: Relays | None = None
        self.gmem_stores: GmemStores | None = None
        # Two slots with a single epoch each.
        self.entered, self.last_launch_over = machine.new_slot(), machine.new_slot()
        self.heard_from: set[int] = set()  # the devices that its finished threads knew to have entered the kernel
        self.unfinished_inputs: dict[Buffer, Location] = {}  # that the launch before can still be writing
        self.launches_dependents: Location | None = None
        self.unstarted = math.prod(self.plan.grid)
        machine.steps_in_all += self.unstarted
        self._positions = enumerate(itertools.product(*map(range, self.plan.grid)))
        self._refs = [self.views[operands[each].key] for each in (*job.kernel.inputs, *job.kernel.outputs)]

    def take(self) -> tuple[int, tuple[int, ...]]:
        """The number and position of the next cluster, in the row-major order of the hardware."""
        self.unstarted -= 1
        self.machine.steps_begun += 1
        return next(self._positions)

    def admit(self) -> bool:
        """Starts another cluster, if one is left and the chip has room for it."""
        if not self.unstarted or len(self.resident) >= self.plan.resident_clusters:
            return False
        cluster = Cluster(self, *self.take())
        self.resident.add(cluster)
        for thread in cluster.threads:
            self.machine.scheduler.spawn(thread, partial(self._run, thread))
        return True

    def _run(self, thread: GpuThread) -> None:
        block, cluster = thread.block, thread.block.cluster
        if self.machine.stop:
            self.machine.interrupt(thread, self.job.kernel.site)
        self.job.programs[0](thread, self.number, *cluster.position, *block.place, thread.index, *self._refs)
        if self.plan.tracks_entry:
            self.heard_from |= self.known_to_have_entered(thread)
        cluster.running -= 1
        if not cluster.running:
            scopes.end_cluster(cluster)
            self.resident.remove(cluster)
            self.admit()

    def known_to_have_entered(self, thread: GpuThread) -> frozenset[int]:
        return frozenset(number for number, peer in self.peers.items() if thread.clock.get(peer.entered))

    def dismantle(self) -> None:
        """Barriers and semaphores refer to threads, and a cycle through a NumPy array is never collected."""
        blocks = [block for cluster in self.resident for block in cluster.blocks.values()]
        for holder in (self.views, *(block.views for block in blocks)):
            for view in holder.values():
                if view.dtype.hasobject:
                    view.array.fill(None)


def _each_warp(thread: GpuThread, site: Location, body: Callable[[GpuThread, int], None]) -> None:
    """The warps start together and the warpgroup goes on when all have finished."""
    scheduler, block = thread.machine.scheduler, thread.block
    if not thread.warps:
        thread.warps = [GpuThread(block, f"{thread.name}, warp {index}", index, thread) for index in range(WARPS)]
        block.cluster.threads += thread.warps
    running = set(thread.warps)

    def run(warp: GpuThread) -> None:
        body(warp, warp.index)
        join(thread.clock, warp.release())
        running.remove(warp)
        if not running:
            scheduler.wake(thread)

    thread.unfenced_reads.clear()
    known = thread.release()
    for warp in thread.warps:
        join(warp.clock, known)
        warp.forked = (thread.slot, known[thread.slot])
        warp.unfenced_reads.clear()
        scheduler.spawn(warp, partial(run, warp))
    scheduler.block(thread, Wait(site, lambda: "waits for its warps"))


def _in_block(thread: GpuThread, site: Location, view: View, *coordinates: int, axes: tuple[int, ...]) -> View:
    block, given = thread.block, dict(zip(axes, coordinates, strict=True))
    place = tuple(given.get(axis, own) for axis, own in enumerate(block.place))
    if place not in block.cluster.blocks:
        no_such(thread, site, f"block {place}", f"the cluster's shape is {block.device.plan.cluster}")
    return block.cluster.blocks[place].counterpart(view)


def _peer(thread: GpuThread, site: Location, core: None, subcore: None, number: int) -> Device:
    peers = thread.block.device.peers
    if number not in peers:
        no_such(thread, site, f"device {number}", f"the mesh has {len(peers)}")
    return peers[number]


def _on_device(thread: GpuThread, site: Location, view: View, peer: Device) -> View:
    remote = view.rebased(scopes.in_gmem(peer, view.buffer.key))
    if peer.plan.skips_device_barrier:
        check_entered(thread, site, remote, peer)
    return remote


def _try_cancel(
    thread: GpuThread, site: Location, answer: View, barrier: View, all_threads: bool, axes: tuple[int, ...]
) -> None:
    """The first of the threads and blocks that call it together asks, and the answer goes to the whole cluster."""
    block, device = thread.block, thread.block.device
    asks = not (all_threads and thread.warpgroup.index)
    access.element(thread, site, barrier).arrive(thread, site, _ANSWER_BYTES if asks else 0)
    if not asks or any(block.place[axis] for axis in axes):
        return
    if thread.failed_cancel:
        thread.machine.report(_cancel_after_failure(site, thread.failed_cancel), thread)
    # The first seed fills the chip, as the hardware does. Others leave it nearly empty, so small grids are stolen too.
    while (len(device.resident) < 2 or not thread.machine.settings.seed) and device.admit():
        pass
    thread.machine.scheduler.pause(thread)
    value = np.full(_ANSWER_BYTES // 4, device.take()[0] if device.unstarted else -1, np.int32).view(answer.dtype)
    for other in block.cluster.blocks.values():
        target, signalled = other.counterpart(answer), access.element(thread, site, other.counterpart(barrier))
        access.check(Work(thread, site, target, WRITE, signalled))
        access.put(thread, site, target, value.reshape(target.shape))
        signalled.deliver(thread, site, _ANSWER_BYTES)


def _cancelled(thread: GpuThread, site: Location, answer: View) -> int:
    number = int(access.load(thread, site, answer).ravel().view(np.int32)[0])
    if marks := marks_in(thread, site, answer):
        decide("which cluster comes next", thread, site, marks, number)
        return -1
    if number == -1:
        thread.failed_cancel = site
    return number


def _cancel_after_failure(site: Location, failure: Location) -> Finding:
    """PTX ISA, "clusterlaunchcontrol.try_cancel"."""
    return Finding(
        kind="broken-contract",
        code="cluster-cancel-after-failure",
        message="a block asks for more work after it has learnt that none is left, which PTX leaves undefined",
        locations=(site.labelled("asks again"), failure.labelled("an earlier request has failed")),
        help="stop at the first request that fails",
    )


OPERATIONS: dict[str, Callable[..., Any]] = {
    "each_warp": _each_warp,
    "in_block": _in_block,
    "peer": _peer,
    "on_device": _on_device,
    "try_cancel": _try_cancel,
    "cancelled": _cancelled,
}
