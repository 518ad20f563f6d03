"""Copies that outlive a launch, on semaphores that do.

A count is kept between launches with the copies that it is made of. A copy's data has already moved, so values are
right wherever XLA puts the buffers. A later launch knows those buffers by their contents, and checks its accesses to
them against the copy as the first launch did.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.ir import Allocation
from pallasim.machine.views import View
from pallasim.ordering import accesses
from pallasim.ordering.accesses import TrackedBuffer
from pallasim.ordering.proofs import Signal
from pallasim.ordering.races import describe
from pallasim.ordering.semaphores import Semaphore
from pallasim.ordering.shadow import IN_FLIGHT, READ, Access, Kind, Shadow
from pallasim.targets.target import Job
from pallasim.targets.tpu.handles import Count, lasting_semaphores
from pallasim.targets.tpu.ordering.cores import ClockedCore


@dataclass(frozen=True)
class _Region:
    """What one side of a copy in flight touches."""

    kind: Kind
    view: View  # of a bare array, so that it keeps nothing of its launch's analysis alive
    digest: int

    def find_in(self, buffer: TrackedBuffer, contents: np.ndarray | None) -> View | None:
        whole = self.view.buffer.array
        if contents is None or (buffer.array.shape, buffer.array.dtype) != (whole.shape, whole.dtype):
            return None
        return self.view.rebased(buffer.view()) if _digest(self.view, contents) == self.digest else None


def _digest(view: View, contents: np.ndarray) -> int:
    """In a dry run, the contents of a blank array are a token for all of it, or zero if nothing is known of it."""
    return hash((view.within(contents).read() if contents.ndim else contents).tobytes())


class Carried:
    """The lasting semaphores of one run."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._semaphores: list[tuple[Any, ClockedCore, Semaphore]] = []
        self._regions: dict[Signal, list[_Region] | None] = {}

    def restore(self, cores: list[ClockedCore]) -> None:
        """Gives each core the semaphores as earlier launches left them."""
        job = self._job
        if not job.layout.lasting:
            return
        for core in cores:
            for allocation, names in lasting_semaphores(job, core.device.number):
                for semaphore, name in zip(core.view_of(allocation).array.flat, names, strict=True):
                    key = name, core.name
                    self._semaphores.append((key, core, semaphore))
                    if isinstance(count := job.inherited.get(key), Count):
                        self._refill(core, allocation, semaphore, count)

    def _refill(self, core: ClockedCore, allocation: Allocation, semaphore: Semaphore, count: Count) -> None:
        for sender, site, amount, regions in count.signals:
            sides = None if regions is None else self._resume(core, allocation, semaphore, site, regions)
            signal = Signal(sender, site, amount, sides)
            self._regions[signal] = regions
            semaphore.deposit(signal)
        semaphore.value = count.value

    def _resume(
        self, core: ClockedCore, allocation: Allocation, semaphore: Semaphore, site: Location, regions: list[_Region]
    ) -> list[Access]:
        """A finished copy leaves both sides equal, so the ref that the kernel's wait names tells them apart."""
        is_blank = self._job.kernel.is_blank
        operands = {allocation: view.buffer for allocation, view in core.device.operands.items()}
        inputs = zip(self._job.kernel.inputs, self._job.devices[core.device.number].inputs, strict=False)
        contents = {
            operands.get(allocation): array for allocation, array in inputs if not is_blank(allocation) or array
        }
        buffers = list(dict.fromkeys(operands.values()))
        awaited = [operands[each] for each in self._job.layout.awaited_with(allocation) if each in operands]
        sides = []
        for region in sorted(regions, key=lambda each: each.kind is READ):
            among = awaited if awaited and (region.kind is not READ or len(regions) == 1) else buffers
            views = [
                view for buffer in buffers if buffer in among and (view := region.find_in(buffer, contents.get(buffer)))
            ]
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
                placed = replace(finding, notes=(core.analysis.where(core),))
                checked = not kernel.options.get("disable_semaphore_checks")
                count = Count(placed if checked else None, semaphore.value, signals)
            self._job.left[key] = count

    def _final_contents(self, core: ClockedCore, operand: Allocation) -> np.ndarray:
        kernel, arrays = self._job.kernel, self._job.devices[core.device.number]
        return [*arrays.outputs, *arrays.inputs][[*kernel.outputs, *kernel.inputs].index(operand)]

    def _regions_of(self, core: ClockedCore, signal: Signal) -> list[_Region] | None:
        if signal in self._regions or signal.accesses is None:
            return self._regions.get(signal)
        regions = []
        for side in signal.accesses:
            buffer = side.view.buffer
            if buffer.key in core.device.operands:
                digest = _digest(side.view, self._final_contents(core, buffer.key))
                regions.append(_Region(side.kind, side.view.within(buffer.array), digest))
            elif side.time == IN_FLIGHT and buffer.key and buffer.key.details is None:
                accesses.release(side.thread, self._job.kernel.site, buffer)  # scratch does not last
        return regions


def _check_early_use(core: ClockedCore, side: Access) -> None:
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
        core.analysis.report(finding, core)


def _in_flight(core: ClockedCore, site: Location, view: View, kind: Kind, semaphore: Semaphore) -> Access:
    """Its races with other such copies were reported when it started."""
    side, buffer = Access(core, site, view, kind, "copy"), view.buffer
    side.signals = semaphore
    buffer.shared |= len(core.device.cores) > 1
    buffer.in_flight += 1
    buffer.shadow = buffer.shadow or Shadow()
    buffer.shadow.record(side)
    return side
