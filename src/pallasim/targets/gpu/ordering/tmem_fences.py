"""What orders a thread's loads and stores of TMEM before other accesses.

They are asynchronous, and only their own thread can wait for them. A load needs no wait if its value is never used, or
if what overwrites the memory is computed from it: PTX respects that register dependency ("tcgen05 Memory Consistency
Model"). Any other use promises nothing, but kernels rely on one that is followed by a fence or an arrival, so that is
only a warning.
"""

from collections.abc import Collection

import numpy as np

from pallasim.findings import Finding, Location, Severity
from pallasim.ir.dialects.gpu import LoadedPart
from pallasim.machine.views import View
from pallasim.ordering.races import describe
from pallasim.ordering.shadow import READ, Access
from pallasim.targets.gpu.ordering.blocks import ClockedGpuThread
from pallasim.targets.gpu.ordering.fences import ordered


class TmemLoad(Access):
    """`number` says which load of the program it is. `overwrites` become faults once its value is used."""

    __slots__ = ("is_over", "number", "overwrites", "used_at")

    def __init__(self, thread: ClockedGpuThread, site: Location, view: View, number: int, carried: bool) -> None:
        super().__init__(thread, site, view, READ)
        self.number = number
        self.is_over = False
        self.used_at = 0
        self.overwrites: dict[Location, Access] = {}
        if carried:  # a value from an earlier iteration can still be used
            thread.unused_loads.setdefault(number, []).append(self)
        else:
            thread.unused_loads[number] = [self]


def _use_loaded(thread: ClockedGpuThread, site: Location, numbers: Collection[int]) -> None:
    thread = thread.warpgroup
    for number in numbers:
        for load in thread.unused_loads.pop(number, ()):
            load.used_at = thread.clock[thread.slot]
            for later in load.overwrites.values():
                thread.analysis.report(_tmem_in_flight(load, later, "error"), later.thread)


def check_tmem(thread: ClockedGpuThread, later: Access, computed_from: Collection[LoadedPart] = ()) -> None:
    """Compares an access to TMEM with the threads' earlier loads and stores."""
    unfenced = later.view.buffer.unfenced  # type: ignore[attr-defined]
    for earlier in ordered(unfenced.conflicts(later.view, later.kind, thread.clock), thread) if unfenced else ():
        maker = earlier.thread
        if thread.clock.get(maker.tmem_loaded if earlier.kind is READ else maker.tmem_committed, 0) >= earlier.time:
            if maker.warpgroup is not thread.warpgroup:
                thread.analysis.report(_tensor_core_unordered(earlier, later), thread)
        elif earlier.kind is not READ:
            thread.analysis.report(_tmem_in_flight(earlier, later, "error"), thread)
        elif not (earlier.is_over or (maker is thread and _waits_for(earlier, later.view, computed_from))):
            _overwrite_in_flight(thread, earlier, later)


def _waits_for(load: TmemLoad, target: View, computed_from: Collection[LoadedPart]) -> bool:
    """Whether a store needs the loaded value of every element that it overwrites."""
    keys = [part.key for part in computed_from if part.number == load.number]
    load.is_over = () in keys
    if load.is_over or not keys:
        return load.is_over
    unneeded = np.zeros(target.buffer.array.shape, np.bool_)
    needed = [load.view.index((*(slice(*bounds) for bounds in key), ...)) for key in keys if key]
    for view in (load.view, *needed):
        mask, index = view.locate(unneeded)
        mask[index] = view is load.view
    mask, index = target.locate(unneeded)
    return not mask[index].any()


def _overwrite_in_flight(thread: ClockedGpuThread, load: TmemLoad, later: Access) -> None:
    if not load.used_at:
        load.overwrites[later.site] = later
        return
    # A thread's own epoch is the one in progress, which no fence has closed yet.
    closed = thread.clock.get(load.thread.slot, 0) - (thread is load.thread)
    thread.analysis.report(_tmem_in_flight(load, later, "warning" if closed >= load.used_at else "error"), thread)


def check_handover(thread: ClockedGpuThread, later: Access) -> None:
    """A thread's own access can move up past any wait that does not order tensor cores, and so into another's MMA."""
    clock, own = thread.clock, (thread.warpgroup, *thread.warpgroup.warps)
    doubted = {}
    for issuer in thread.block.cluster.threads:
        slot = issuer.tensor_core.slot
        if (heard := clock.get(slot)) and (known := max(each.tensor_core_known.get(slot, 0) for each in own)) < heard:
            doubted[slot] = known
    if doubted and (shadow := later.view.buffer.shadow):
        fenced = clock.copy()
        fenced.update(doubted)
        for earlier in shadow.conflicts(later.view, later.kind, fenced):
            if earlier.precedes(clock):
                thread.analysis.report(_tensor_core_unordered(earlier, later), thread)


def follow_tensor_core(thread: ClockedGpuThread, site: Location) -> None:
    """Keeps the thread's next TMEM accesses behind all that it has heard of."""
    thread.tensor_core_known = thread.clock.copy()


def order_tensor_core(thread: ClockedGpuThread, site: Location) -> None:
    """Keeps the TMEM accesses that the thread has waited for from moving past its next arrival."""
    clock = thread.clock
    loaded, committed = clock.get(thread.tmem_loaded, 0), clock.get(thread.tmem_committed, 0)
    clock[thread.loads_ordered], clock[thread.stores_ordered] = loaded, committed


def _tmem_in_flight(earlier: Access, later: Access, severity: Severity) -> Finding:
    name, loaded = later.view.buffer.name, earlier.kind is READ
    action = "read" if later.kind is READ else "overwritten"
    return Finding(
        kind="data-race" if loaded else "missing-fence",
        code="missing-wait-load-tmem" if loaded else "missing-commit-tmem",
        message=f"`{name}` is {action} while an asynchronous {'load' if loaded else 'store'} can still be running",
        locations=(describe(later), describe(earlier, earlier.thread is not later.thread)),
        severity=severity,
        help=f"call `plgpu.{'wait_load_tmem' if loaded else 'commit_tmem'}()` after it, in the thread that issued it",
    )


def _tensor_core_unordered(earlier: Access, later: Access) -> Finding:
    return Finding(
        kind="missing-fence",
        code="barrier-does-not-order-tensor-core",
        message=f"two threads hand over `{later.view.buffer.name}` by a barrier that does not order TMEM accesses",
        locations=(describe(later, True), describe(earlier, True)),
        severity="warning",
        help="allocate that barrier with `orders_tensor_core=True`",
    )


CHECKS = {
    "use_loaded": _use_loaded,
    "commit_tmem": lambda thread, site: thread.fence(thread.tmem_committed),
    "wait_load_tmem": lambda thread, site: thread.fence(thread.tmem_loaded),
    "order_tensor_core": order_tensor_core,
    "follow_tensor_core": follow_tensor_core,
}
