"""Devices, their cores, and the buffers that each holds.

Memory is laid out when a kernel is compiled, so an allocation is one buffer on each core for the whole launch.
Another core can reach it at any time, and it turns to garbage whenever its scope ends.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.ir import Allocation
from pallasim.machine import access
from pallasim.machine.buffers import Buffer
from pallasim.machine.machine import Machine
from pallasim.machine.semaphores import Semaphore
from pallasim.machine.threads import Thread
from pallasim.machine.views import View
from pallasim.targets.target import Job
from pallasim.targets.tpu.sharing import sharing_of
from pallasim.targets.tpu.transfers import Transfers

_CORE_NAMES = {
    "tensorcore": "core {}",
    "scalar_subcore": "SparseCore {}, scalar subcore",
    "vector_subcore": "SparseCore {}, subcore {}",
}


@lru_cache(maxsize=256)
def _element_names(name: str, shape: tuple[int, ...]) -> list[str]:
    return [name + (str(list(index)) if index else "") for index in np.ndindex(shape)]


class Device:
    def __init__(self, job: Job, number: int, peers: dict[int, Device], buffers: dict[Allocation, Buffer]) -> None:
        self.job = job
        self.number = number
        self.peers = peers
        self.operands = buffers
        self.sharing = sharing_of(job.kernel)
        self.started: tuple[int, int] | None = None  # the epoch, unless all devices start together
        self.greeted_by: dict[int, Location] = {}  # the devices that signal its barrier semaphore
        # Those signals that a core sends before it has waited on that semaphore: sender, receiver, line and amount.
        self.first_signals: list[tuple[Core, Core, Location, int]] = []
        self.cores: dict[tuple[str, tuple[int, ...]], Core] = {}
        self.views: dict[tuple[Allocation, object], View] = {}  # by allocation and holder

    def dismantle(self) -> None:
        """Frees its memory at once. Python's collector cannot see the cycles through arrays of semaphores at all."""
        for view in self.views.values():
            view.buffer.shadow = None
            if view.array.dtype.hasobject:
                view.array.fill(None)
        self.views.clear()
        self.operands.clear()
        for core in self.cores.values():
            core.views.clear()
            core.units.clear()


class Core(Thread):
    def __init__(self, machine: Machine, device: Device, kind: str, indices: tuple[int, ...]) -> None:
        super().__init__(machine, f"device {device.number}, {_CORE_NAMES[kind].format(*indices)}")
        self.device = device
        self.kind = kind
        self.indices = indices
        self.may_replicate = kind != "tensorcore"
        self.views: dict[Allocation, View] = {}
        self.last_address: object = None  # a loop mostly sends to one peer
        self.last_peer = self
        self.scope_ends: dict[Buffer, Location] = {}  # of the semaphores that other cores signal
        self.transfers: dict[Buffer, Transfers] = {}  # for the arrays that its pipeline shares with something else
        self.units: dict[Any, Any] = {}  # the state of its random number generator, matrix units and the like

    def view_of(self, allocation: Allocation) -> View:
        """The whole buffer that `allocation` means on this core."""
        if allocation not in self.views:
            device, space = self.device, allocation.type.space
            if allocation in device.operands:
                self.views[allocation] = device.operands[allocation].view()
            else:
                holder = None if space == "hbm" else self.indices[0] if space == "vmem_shared" else self
                if (allocation, holder) not in device.views:
                    device.views[allocation, holder] = self._allocate(allocation).view()
                self.views[allocation] = device.views[allocation, holder]
        return self.views[allocation]

    def _allocate(self, allocation: Allocation) -> Buffer:
        type = allocation.type
        if type.holds != "data":
            return Buffer(allocation.name, self.semaphores(allocation), initialized=True, frozen=True, key=allocation)
        buffer = Buffer(
            allocation.name,
            np.empty(type.shape, type.dtype),
            shared=self.device.sharing.is_shared(allocation),
            on_chip=type.space != "hbm",
            tile=allocation.tile,
            key=allocation,
        )
        self.guard_entry(buffer)
        return buffer

    def semaphores(self, allocation: Allocation) -> np.ndarray:
        counts_bytes, names = allocation.type.holds == "dma", _element_names(allocation.name, allocation.type.shape)
        array = np.empty(len(names), object)
        array[:] = [Semaphore(name, (self.name, allocation, name), counts_bytes, self) for name in names]
        return array.reshape(allocation.type.shape)

    def guard_entry(self, buffer: Buffer) -> None:
        """Until its owner has started the kernel, a buffer's memory belongs to whatever ran before."""
        if buffer.shared and self.device.started:
            access.occupy(
                self, self.device.job.kernel.site, buffer.view(), "the kernel starts here", self.device.started
            )

    def check_semaphores(self, site: Location, buffer: Buffer) -> None:
        checked = not self.device.job.kernel.options.get("disable_semaphore_checks")
        for semaphore in buffer.array.flat:
            if semaphore.value or semaphore.copies:
                semaphore.close(self, site, checked)


def _alloc(core: Core, site: Location, allocation: Allocation) -> View:
    return core.views.get(allocation) or core.view_of(allocation)


def free(core: Core, site: Location, *views: View) -> None:
    # Semaphores first: a copy that nobody awaited is one fault, not also one for each buffer that it touches.
    for view in views:
        if view.buffer.key in core.device.sharing.signalled:
            core.scope_ends[view.buffer] = site  # its signals come at any time, so the launch checks it at the end
        elif view.array.dtype.hasobject:
            core.check_semaphores(site, view.buffer)
    for view in views:
        buffer = view.buffer
        # Shared VMEM is one buffer for all subcores, and one that leaves the scope must not wipe it for the rest.
        if not view.array.dtype.hasobject and not (buffer.shared and buffer.key.type.space == "vmem_shared"):
            access.release(core, site, buffer)
            for other in core.device.sharing.reusers.get(buffer.key, ()):
                note = f"`{buffer.name}`, whose memory `{other.name}` can reuse, lives until here"
                access.occupy(core, site, core.view_of(other), note)


def _peer(
    core: Core, site: Location, index: int | None, subcore: int | None, *position: int, kind: str, logical: bool
) -> Core:
    address = index, subcore, position, kind, logical
    if address != core.last_address:
        core.last_peer, core.last_address = _locate(core, site, *address), address
    return core.last_peer


def _locate(
    core: Core,
    site: Location,
    index: int | None,
    subcore: int | None,
    position: tuple[int, ...],
    kind: str,
    logical: bool,
) -> Core:
    device, mesh = core.device, core.device.job.kernel.mesh
    if position:
        shape = (mesh.size,) if logical else mesh.shape
        number = 0
        for coordinate, size in zip(position, shape, strict=True):
            if not 0 <= coordinate < size:
                _no_such(core, site, f"device {position[0] if logical else position}", f"the mesh's shape is {shape}")
            number = number * size + coordinate
        if number not in device.peers:
            core.machine.halt(never_launched(site.labelled(f"sends to device {number}"), [number]), core)
        device = device.peers[number]
    own = (*core.indices, 0) if (kind == "tensorcore") == (core.kind == "tensorcore") else (0, 0)
    indices = (own[0] if index is None else index, own[1] if subcore is None else subcore)
    indices = indices if kind == "vector_subcore" else indices[:1]  # type: ignore[assignment]
    if (kind, indices) not in device.cores:
        _no_such(core, site, _CORE_NAMES[kind].format(*indices), "no such core runs this kernel")
    return device.cores[kind, indices]


def _joint_index(core: Core, site: Location, index: int, axes: tuple[Any, ...], size: int) -> None:
    """JAX takes each coordinate modulo its axis (`_device_id_dict_to_mesh` in pallas/primitives.py)."""
    if not 0 <= index < size:
        finding = Finding(
            kind="out-of-bounds",
            code="no-such-device",
            message=f"there is no device {index} along the axes {axes}, which have {size} together",
            locations=(site.labelled(f"sends to device {index} of {size}"),),
            notes=("JAX does not document it, but its lowering wraps an index over joint axes",),
            severity="warning",
            help="wrap the index with `%`, or skip the edge with `pl.when`",
        )
        core.machine.report(finding, core)


def never_launched(site: Location, absent: list[int]) -> Finding:
    others = f" and {len(absent) - 1} more do" if len(absent) > 1 else " does"
    return Finding(
        kind="deadlock",
        code="deadlock",
        message=f"device {absent[0]}{others} not launch this kernel, and the rest wait for ever",
        locations=(site,),
        help="a `cond` or `while` around the launch differs between devices: launch on all, and branch with `pl.when`",
    )


def _no_such(core: Core, site: Location, what: str, reason: str) -> None:
    finding = Finding(
        kind="out-of-bounds",
        code="no-such-device",
        message=f"there is no {what}: {reason}",
        locations=(site.labelled(f"sends to {what}"),),
        help="wrap the index with `%`, which unlike `lax.rem` is never negative, or skip the edge with `pl.when`",
    )
    core.machine.halt(finding, core)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "alloc": _alloc,
    "barrier_semaphore": _alloc,
    "free": free,
    "peer": _peer,
    "joint_index": _joint_index,
}
