"""What Blackwell's tensor cores order. The operations that one thread issues run in order."""

from collections.abc import Collection

from pallasim.findings import Location
from pallasim.ir.dialects.gpu import LoadedPart
from pallasim.machine.views import View
from pallasim.ordering import accesses
from pallasim.ordering.shadow import READ, WRITE, Access, Kind
from pallasim.targets.gpu.ordering.blocks import ClockedGpuThread
from pallasim.targets.gpu.ordering.fences import note_unfenced, use_smem
from pallasim.targets.gpu.ordering.tmem_fences import TmemLoad, check_handover, check_tmem
from pallasim.targets.gpu.ordering.work import Work


def _use(thread: ClockedGpuThread, site: Location, view: View, kind: Kind) -> None:
    queue, clock = thread.tensor_core, thread.clock
    if view.buffer.key.type.space == "smem":
        queue.latest = use_smem(Work(thread, site, view, kind, queue))
        return
    queue.latest = Work(thread, site, view, kind, queue)
    # The engine follows its own earlier work, which the thread itself has not waited for.
    known, clock[queue.slot] = clock.get(queue.slot, 0), queue.latest.time
    accesses.check(queue.latest)
    clock[queue.slot] = known
    check_tmem(thread, queue.latest)


def _issue(thread: ClockedGpuThread, site: Location, target: View, *sources: View, paired: bool) -> None:
    for block in thread.block.acted_for(paired):
        for source in sources:
            _use(thread, site, block.counterpart(source), READ)
        _use(thread, site, block.counterpart(target), WRITE)
    thread.tensor_core.completed += 1


def _commit(thread: ClockedGpuThread, site: Location, view: View, paired: bool) -> None:
    queue = thread.tensor_core
    for block in thread.block.acted_for(paired):
        accesses.element(block.counterpart(view)).arrive(thread, site, also=(queue.slot, queue.completed))


def _start_own(thread: ClockedGpuThread, own: Access, fence: int, computed_from: Collection[LoadedPart] = ()) -> None:
    check_tmem(thread, own, computed_from)
    check_handover(thread, own)
    note_unfenced(own, fence)
    accesses.touch(thread, own.site, own.view, own.kind)


def _load(thread: ClockedGpuThread, site: Location, view: View, number: int, carried: bool) -> None:
    _start_own(thread, TmemLoad(thread, site, view, number, carried), thread.loads_ordered)


def _store(thread: ClockedGpuThread, site: Location, view: View, computed_from: Collection[LoadedPart]) -> None:
    _start_own(thread, Access(thread, site, view, WRITE), thread.stores_ordered, computed_from)


CHECKS = {
    "tcgen05_mma": _issue,
    "tcgen05_commit": _commit,
    "tmem_copy": lambda thread, site, source, target, paired: _issue(thread, site, target, source, paired=paired),
    "tmem_load": _load,
    "tmem_store": _store,
}
