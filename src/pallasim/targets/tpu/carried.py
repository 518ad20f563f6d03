"""Semaphores that outlive a launch: its operands, and the barrier semaphore.

To XLA a semaphore is an int32, which it may copy or move. Here that int32 is a handle, under which the count is
kept between launches, with the copies that it is made of. A copy's data has already moved, so values are right
wherever XLA puts the buffers. A later launch knows those buffers by their contents, and checks its accesses to them
against the copy as the first launch did.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.ir import Allocation
from pallasim.machine import access
from pallasim.machine.buffers import Buffer
from pallasim.machine.proofs import Signal
from pallasim.machine.races import describe
from pallasim.machine.semaphores import Semaphore
from pallasim.machine.shadow import IN_FLIGHT, READ, Access, Shadow
from pallasim.machine.steps import Step
from pallasim.machine.views import View
from pallasim.targets.target import Job, Leftover
from pallasim.targets.tpu.cores import Core
from pallasim.targets.tpu.sharing import sharing_of

_NEXT_HANDLE = "the next handle"
_HANDLES = 1 << 31


@dataclass(frozen=True)
class _Region:
    """What one side of a copy in flight touches."""

    kind: str
    shape: tuple[int, ...]  # of the whole buffer
    dtype: np.dtype
    steps: tuple[Step, ...]
    digest: int

    @staticmethod
    def of(side: Access) -> "_Region":
        steps, view = [], side.view
        while view.parent is not None:
            steps.append(view.step)
            view = view.parent
        return _Region(side.kind, view.shape, view.dtype, (*reversed(steps),), hash(side.view.read().tobytes()))

    def find_in(self, buffer: Buffer) -> View | None:
        if buffer.missing or (buffer.array.shape, buffer.array.dtype) != (self.shape, self.dtype):
            return None
        view = buffer.view()
        for step in self.steps:
            view = view.derive(step)
        return view if hash(view.read().tobytes()) == self.digest else None


@dataclass(frozen=True)
class _Count(Leftover):
    value: int
    signals: list[tuple[str, Location, int, list[_Region] | None]]  # sender, line, amount, and a copy's regions


@dataclass(frozen=True)
class _Counter(Leftover):
    next: int


class Carried:
    """The lasting semaphores of one run."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._sharing = sharing_of(job.kernel)
        self._semaphores: list[tuple[Any, Core, Semaphore]] = []
        self._regions: dict[Signal, list[_Region] | None] = {}

    def restore(self, cores: list[Core]) -> None:
        """Gives each core the semaphores as earlier launches left them."""
        job, kernel = self._job, self._job.kernel
        if not self._sharing.lasting:
            return
        self._assign_handles()
        for core in cores:
            for position, output in kernel.aliases.items():
                if kernel.inputs[position] in self._sharing.lasting:
                    core.views[kernel.outputs[output]] = core.view_of(kernel.inputs[position])
            for allocation, names in self._names(core):
                for semaphore, name in zip(core.view_of(allocation).array.flat, names, strict=True):
                    key = name, core.name
                    self._semaphores.append((key, core, semaphore))
                    if isinstance(count := job.inherited.get(key), _Count):
                        self._refill(core, allocation, semaphore, count)

    def _assign_handles(self) -> None:
        job, kernel = self._job, self._job.kernel
        counter = job.inherited.get(_NEXT_HANDLE)
        handle = counter.next if isinstance(counter, _Counter) else 1
        sources = kernel.alias_sources
        for position, output in enumerate(kernel.outputs):
            if output in self._sharing.lasting:
                size = np.prod(output.type.shape, dtype=int)
                fresh = np.arange(handle, handle + size).reshape(output.type.shape) % _HANDLES
                for operands in job.devices.values():
                    operands.outputs[position][...] = (
                        operands.inputs[sources[position]] if position in sources else fresh
                    )
                handle += int(size)
                job.left[_NEXT_HANDLE] = _Counter(None, handle)

    def _names(self, core: Core) -> Iterator[tuple[Allocation, list[Any]]]:
        """Each lasting allocation once, with what later launches will call its elements."""
        kernel, operands = self._job.kernel, self._job.devices[core.device.number]
        aliases = {kernel.outputs[output] for output in kernel.aliases.values()}
        for allocation, handles in zip(
            (*kernel.inputs, *kernel.outputs), (*operands.inputs, *operands.outputs), strict=True
        ):
            if allocation in self._sharing.lasting and allocation not in aliases:
                yield allocation, handles.ravel().tolist()
        if barrier := self._sharing.barrier:
            yield barrier, [("barrier", self._sharing.collective_id)]

    def _refill(self, core: Core, allocation: Allocation, semaphore: Semaphore, count: _Count) -> None:
        for sender, site, amount, regions in count.signals:
            sides = None if regions is None else self._resume(core, allocation, semaphore, site, regions)
            signal = Signal(sender, site, amount, sides)
            self._regions[signal] = regions
            semaphore.deposit(signal)
        semaphore.value = count.value

    def _resume(
        self, core: Core, allocation: Allocation, semaphore: Semaphore, site: Location, regions: list[_Region]
    ) -> list[Access]:
        """A finished copy leaves both sides equal, so the ref that the kernel's wait names tells them apart."""
        operands = core.device.operands
        buffers = list(dict.fromkeys(operands.values()))
        awaited = [operands[each] for each in self._sharing.awaited_with(allocation) if each in operands]
        sides = []
        for region in sorted(regions, key=lambda each: each.kind is READ):
            among = awaited if awaited and (region.kind is not READ or len(regions) == 1) else buffers
            views = [view for buffer in buffers if buffer in among and (view := region.find_in(buffer))]
            if len(views) == 1:
                buffers.remove(views[0].buffer)
                sides.append(_in_flight(core, site, views[0], region.kind, semaphore))
        return sides

    def save(self, finished: bool) -> None:
        """A launch that failed leaves its semaphores zero, so that it cannot affect the next."""
        kernel = self._job.kernel
        for key, core, semaphore in self._semaphores:
            count = None
            if finished and semaphore.value:
                for side in (side for copy in semaphore.copies for side in copy.accesses or ()):
                    _check_early_use(core, side)
                signals = [(s.sender, s.site, s.amount, self._regions_of(core, s)) for s in semaphore.unconsumed()]
                finding = semaphore.left_nonzero(kernel.site, "when the program ends", "is left so by this launch")
                placed = replace(finding, notes=(core.machine.where(core),))
                checked = not kernel.options.get("disable_semaphore_checks")
                count = _Count(placed if checked else None, semaphore.value, signals)
            self._job.left[key] = count

    def _regions_of(self, core: Core, signal: Signal) -> list[_Region] | None:
        if signal in self._regions or signal.accesses is None:
            return self._regions.get(signal)
        regions = []
        for side in signal.accesses:
            buffer = side.view.buffer
            if buffer.key in core.device.operands:
                regions.append(_Region.of(side))
            elif side.time == IN_FLIGHT and buffer.key and buffer.key.details is None:
                access.release(side.thread, self._job.kernel.site, buffer)  # scratch does not last
        return regions


def _check_early_use(core: Core, side: Access) -> None:
    """For a copy that outlives its launch. Which part of an array XLA uses is not known, so it must cover all."""
    kernel, buffer = core.device.job.kernel, side.view.buffer
    if side.time != IN_FLIGHT or buffer.key not in kernel.outputs or side.view.byte_count < buffer.view().byte_count:
        return
    position, around = kernel.outputs.index(buffer.key), kernel.surroundings
    write = around.early_writes.get(position)
    if use := write or (None if side.kind is READ else around.early_reads.get(position)):
        doing = "reading" if side.kind is READ else "writing"
        finding = Finding(
            kind="data-race",
            code="write-before-wait" if write else "read-before-wait",
            message=f"`{buffer.name}` is {'written' if write else 'read'} while a copy is still {doing} it",
            locations=(use.labelled("uses the array without the copy's semaphore"), describe(side)),
            help="first pass the array and the semaphore to a launch that waits, and use the array that it returns",
        )
        core.machine.report(finding, core)


def _in_flight(core: Core, site: Location, view: View, kind: str, semaphore: Semaphore) -> Access:
    """Its races with other such copies were reported when it started."""
    side, buffer = Access(core, site, view, kind, "copy"), view.buffer
    side.note = semaphore
    if kind is not READ or not buffer.frozen:
        buffer.frozen = buffer.idle = False
        buffer.shared |= len(core.device.cores) > 1
        buffer.in_flight += 1
        buffer.shadow = buffer.shadow or Shadow()
        buffer.shadow.record(side)
    return side
