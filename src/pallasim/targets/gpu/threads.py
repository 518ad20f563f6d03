"""The threads of a GPU, which are warpgroups and their warps, and the queues of work that engines do for them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pallasim.findings import Location
from pallasim.machine.barriers import Barrier, Epoch
from pallasim.machine.buffers import Buffer
from pallasim.machine.clocks import Clock
from pallasim.machine.shadow import Access, Shadow
from pallasim.machine.threads import Thread
from pallasim.machine.views import View
from pallasim.targets.gpu.relays import RelayedClock

if TYPE_CHECKING:
    from pallasim.targets.gpu.blocks import Block

WARPS = 4


class Work(Access):
    """An engine's access. Its epoch, a place in a queue or a barrier's phase, is known when it starts."""

    __slots__ = ("queue",)
    implied_by = None

    def __init__(self, thread: Thread, site: Location, view: View, kind: str, queue: Any) -> None:
        # Every copy and multiplication makes these, and the base's constructor would double their cost.
        self.thread = thread
        self.site = site
        self.view = view
        self.kind = kind
        self.queue = queue
        self.event = thread.event
        self.slot = queue.slot
        self.time = queue.completed + 1

    @property
    def engine(self) -> str:  # type: ignore[override]
        return self.queue.engine

    @property
    def awaited_by(self) -> str:  # type: ignore[override]
        return self.queue.awaited_by

    @property
    def note(self) -> Barrier | None:  # type: ignore[override]
        return self.queue if isinstance(self.queue, Barrier) else None

    @property
    def step(self) -> tuple[int, ...] | None:  # type: ignore[override]
        return self.thread.step

    def precedes(self, clock: Clock) -> bool:
        return clock.get(self.slot, 0) >= self.time


class Queue:
    """Work that is over in the order it was issued. Its slot's epoch counts the groups that are over."""

    __slots__ = ("awaited_by", "completed", "engine", "latest", "slot")

    def __init__(self, slot: int, engine: str, awaited_by: str) -> None:
        self.slot = slot
        self.engine = engine
        self.awaited_by = awaited_by
        self.completed = 0  # the groups that are closed, so that a wait can cover them
        self.latest: Work | None = None

    def wait(self, thread: Thread, pending: int) -> None:
        if self.completed - pending > thread.clock.get(self.slot, 0):
            thread.clock[self.slot] = self.completed - pending


class GpuThread(Thread):
    """A fence is a slot too, whose epoch says how much of the thread's past is behind that fence."""

    may_replicate = True  # code that never looks at one of its indices runs alike on every thread along that axis

    def __init__(self, block: Block, name: str, index: int, warpgroup: GpuThread | None = None) -> None:
        super().__init__(block.device.machine, name)
        new_slot = self.machine.new_slot
        if block.device.relays:
            self.clock = RelayedClock(self.clock, block.device.relays)
        if block.device.plan.tracks_entry:
            self.clock[block.device.entered] = 1
        self.block = block
        self.index = index
        self.warpgroup = warpgroup or self
        self.warps: list[GpuThread] = []
        self.step = block.cluster.position or None
        self.smem_committed, self.tmem_committed, self.tmem_loaded = new_slot(), new_slot(), new_slot()
        self.loads_ordered, self.stores_ordered = new_slot(), new_slot()
        self.wgmmas_issued = new_slot()  # its epoch counts them, whether or not they are over
        self.accumulating: dict[Buffer, Work] = {}  # the latest `wgmma` into each accumulator
        self.unfenced_reads: dict[Buffer, Shadow] = {}
        self.since_lanes_met: dict[Buffer, Shadow] = {}
        self.failed_cancel: Location | None = None  # where it learnt that no cluster is left to take over
        self.profiled = 0  # how many named scopes it has entered
        self.unused_loads: dict[int, list[Any]] = {}  # of TMEM, by their number in the program
        self.tensor_core_known: Clock = {}  # its clock after its latest wait that orders tensor cores
        self.forked: Epoch | None = None  # of a warp that has not waited since its warpgroup split
        if warpgroup and not index:
            # A warpgroup issues its copies and tcgen05 operations from a lane of its first warp.
            self.queues: tuple[Queue, ...] = warpgroup.queues
        else:
            self.queues = (
                Queue(new_slot(), "copy", "plgpu.wait_smem_to_gmem"),
                Queue(new_slot(), "copy", "plgpu.wait_smem_to_gmem(n, wait_read_only=False)"),
                Queue(new_slot(), "wgmma", "plgpu.wgmma_wait"),
                Queue(new_slot(), "tcgen05 operation", "plgpu.barrier_wait"),
            )
        self.copy_reads, self.copy_writes, self.wgmmas, self.tensor_core = self.queues

    def fence(self, slot: int) -> None:
        self.clock[slot] = self.clock[self.slot]
        self.clock[self.slot] += 1
