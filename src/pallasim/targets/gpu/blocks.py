"""Clusters, their blocks, and the buffers that each block holds.

A buffer is made when it is first asked for, by its own block or by another, and is dropped with the cluster.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pallasim.dtypes import FLOAT32
from pallasim.findings import Finding, Location
from pallasim.ir import Allocation
from pallasim.ir.dialects.gpu import BarrierKind
from pallasim.machine.barriers import Barrier, Meeting
from pallasim.machine.buffers import Buffer
from pallasim.machine.shadow import Shadow
from pallasim.machine.views import View
from pallasim.targets.gpu.multicasts import Multicasts
from pallasim.targets.gpu.plan import Plan
from pallasim.targets.gpu.stages import StageShadow
from pallasim.targets.gpu.threads import GpuThread

if TYPE_CHECKING:
    from pallasim.targets.gpu.grid import Device


class OnChipBuffer(Buffer):
    """`unfenced` holds the threads' own accesses, each over only once it is behind the fence that it needs.

    In a union, `writers` says through which member each element was written.
    """

    __slots__ = ("unfenced", "writers")

    def __init__(self, plan: Plan, allocation: Allocation) -> None:
        array = np.empty(allocation.type.shape, FLOAT32 if allocation in plan.widened else allocation.type.dtype)
        super().__init__(allocation.name, array, shared=plan.is_shared(allocation), key=allocation)
        self.start_afresh()

    def start_afresh(self) -> None:
        self.shadow: StageShadow = StageShadow()
        self.unfenced: Shadow | None = None
        self.writers: np.ndarray | None = None


class BlockBarrier(Barrier):
    """Copies treat it as their queue."""

    engine = "copy"
    awaited_by = "plgpu.barrier_wait"

    def __init__(self, block: Block, name: str, kind: BarrierKind) -> None:
        # On a cluster barrier, each block along each group of axes arrives, and the block itself only once.
        blocks = 1
        for axes in kind.groups:
            blocks += len(block.along(axes)) - 1
        super().__init__(name, kind.arrivals * blocks, block.device.machine.new_slot(), block.device.plan.solo)
        self.kind = kind


class Cluster:
    def __init__(self, device: Device, number: int, position: tuple[int, ...]) -> None:
        self.number = number
        self.position = position  # in the grid
        self.threads: list[GpuThread] = []  # warps too
        self.blocks = {place: Block(device, self, place) for place in device.places}
        self.running = len(self.blocks) * device.plan.threads
        self.multicasts = Multicasts()


class Block:
    def __init__(self, device: Device, cluster: Cluster, place: tuple[int, ...]) -> None:
        self.device = device
        self.cluster = cluster
        self.place = place  # in the cluster
        self.views: dict[Allocation, View] = {}
        self.ended: dict[Any, tuple[Location, bool]] = {}  # scopes that await their check, and whether they are last
        self.meetings: dict[int | None, Meeting] = {}
        name = f"block {cluster.number}" if len(device.places) == 1 else f"cluster {cluster.number}, block {place}"
        self.name = f"device {device.number}, {name}" if device.job.kernel.mesh.size > 1 else name
        several = device.plan.threads > 1
        self.warpgroups = [
            GpuThread(self, f"{self.name}, warpgroup {index}" if several else self.name, index)
            for index in range(device.plan.threads)
        ]
        cluster.threads += self.warpgroups

    def view_of(self, allocation: Allocation) -> View:
        if allocation not in self.views:
            if allocation.type.holds == "barrier":
                barriers = objects(allocation, lambda name: BlockBarrier(self, name, allocation.details))
                buffer = Buffer(allocation.name, barriers, initialized=True, frozen=True, key=allocation)
            else:
                buffer = OnChipBuffer(self.device.plan, allocation)
            self.views[allocation] = buffer.view()
        return self.views[allocation]

    def counterpart(self, view: View) -> View:
        """The same elements of this block's own buffer."""
        return view.rebased(self.view_of(view.buffer.key))

    def along(self, axes: Sequence[int]) -> list[Block]:
        """The blocks of the cluster that differ from this one on these axes only, in order."""
        fixed = [axis for axis in range(len(self.place)) if axis not in axes]
        return [each for each in self.cluster.blocks.values() if all(each.place[a] == self.place[a] for a in fixed)]

    def meeting(self, number: int | None) -> Meeting:
        """One of the hardware's named barriers, or the one at which all threads enter a scope."""
        if number not in self.meetings:
            self.meetings[number] = Meeting("the start of this scope" if number is None else f"named barrier {number}")
        return self.meetings[number]


def objects(allocation: Allocation, make: Any) -> np.ndarray:
    """An array of barriers or semaphores, each made from its name."""
    shape = allocation.type.shape
    array = np.empty(shape, object)
    for index in np.ndindex(shape) if array.size > 1 else [(0,) * len(shape)]:
        array[index] = make(allocation.name + (str(list(index)) if array.size > 1 else ""))
    return array


def no_such(thread: GpuThread, site: Location, what: str, shape: str) -> None:
    finding = Finding(
        kind="out-of-bounds",
        code="no-such-device",
        message=f"there is no {what}: {shape}",
        locations=(site.labelled(f"refers to {what}"),),
        help="wrap the index with `%`, or skip the edge with `pl.when`",
    )
    thread.machine.halt(finding, thread)
