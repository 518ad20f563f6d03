"""The fences between a thread's own accesses and an engine's, and the check of an engine's access.

Threads and engines reach SMEM through different proxies (PTX ISA, "Async proxy"), so order alone does not make a
store visible to a copy. A `commit_smem` anywhere on the path from the store to the copy does. TMEM loads and stores
are asynchronous themselves, and only their own thread can wait for them.
"""

from collections.abc import Callable
from typing import Any

from pallasim.findings import Finding, Location, Severity
from pallasim.machine import access
from pallasim.machine.races import describe
from pallasim.machine.shadow import READ, WRITE, Access, Shadow
from pallasim.machine.threads import Thread
from pallasim.machine.views import View
from pallasim.targets.gpu.threads import GpuThread, Work


def note_unfenced(thread: GpuThread, site: Location, view: View, kind: str, fence: int) -> None:
    buffer: Any = view.buffer
    made = Access(thread, site, view, kind)
    made.slot = fence
    if buffer.unfenced is None:
        buffer.unfenced = Shadow()
    buffer.unfenced.record(made)


def _note_access(thread: GpuThread, site: Location, view: View, writes: bool) -> None:
    if writes:
        note_unfenced(thread, site, view, WRITE, thread.smem_committed)
    else:
        if view.buffer not in thread.unfenced_reads:
            thread.unfenced_reads[view.buffer] = Shadow()
        thread.unfenced_reads[view.buffer].record(Access(thread, site, view, READ))


def _commit_smem(thread: GpuThread, site: Location) -> None:
    clock = thread.clock
    for other in thread.block.cluster.threads:
        if known := clock.get(other.slot):
            clock[other.smem_committed] = known
    clock[thread.slot] += 1
    thread.unfenced_reads.clear()


def use_smem(work: Work) -> Work:
    """Starts an engine's access to SMEM."""
    thread, view = work.thread, work.view
    buffer: Any = view.buffer
    if not buffer.shadow.admit(work, thread.clock):
        access.check(work)
    if unfenced := buffer.unfenced:
        for store in _ordered(unfenced.conflicts(view, work.kind, thread.clock), thread):
            thread.machine.report(_missing_commit_smem(store, work), thread)
    return work


def check_overwrite(thread: GpuThread, work: Work) -> None:
    """A load needs the fence too, unless an arrival on a barrier comes between it and the copy."""
    if loads := thread.unfenced_reads.get(work.view.buffer):
        for load in loads.conflicts(work.view, WRITE, {}):
            thread.machine.report(_missing_commit_smem(load, work), thread)


def _ordered(accesses: list[Access], thread: Thread) -> list[Any]:
    """The others are races, and are reported as such."""
    return [each for each in accesses if thread.clock.get(each.thread.slot, 0) >= each.time]


def check_tmem(thread: GpuThread, later: Access) -> None:
    """Compares an access to TMEM with the threads' earlier loads and stores."""
    unfenced = later.view.buffer.unfenced  # type: ignore[attr-defined]
    for earlier in _ordered(unfenced.conflicts(later.view, later.kind, thread.clock), thread) if unfenced else ():
        maker = earlier.thread
        if thread.clock.get(maker.tmem_loaded if earlier.kind is READ else maker.tmem_committed, 0) < earlier.time:
            # Kernels in use rely on a load being over once its value has gone to SMEM, which nothing promises.
            stored = earlier.kind is READ and thread.clock.get(maker.smem_committed, 0) >= earlier.time
            thread.machine.report(_tmem_in_flight(earlier, later, "warning" if stored else "error"), thread)
        elif maker.warpgroup is not thread.warpgroup:
            thread.machine.report(_tensor_core_unordered(earlier, later), thread)


def check_handover(thread: GpuThread, later: Access) -> None:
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
                thread.machine.report(_tensor_core_unordered(earlier, later), thread)


def follow_tensor_core(thread: GpuThread, site: Location) -> None:
    """Keeps the thread's next TMEM accesses behind all that it has heard of."""
    thread.tensor_core_known = thread.clock.copy()


def order_tensor_core(thread: GpuThread, site: Location) -> None:
    """Keeps the TMEM accesses that the thread has waited for from moving past its next arrival."""
    clock = thread.clock
    loaded, committed = clock.get(thread.tmem_loaded, 0), clock.get(thread.tmem_committed, 0)
    clock[thread.loads_ordered], clock[thread.stores_ordered] = loaded, committed


def _missing_commit_smem(own: Access, work: Work) -> Finding:
    name, loaded = work.view.buffer.name, own.kind is READ
    state = "load has finished" if loaded else "store is visible"
    what = "overwrite" if work.kind is WRITE else "read"
    return Finding(
        kind="missing-fence",
        code="missing-commit-smem",
        message=f"a {work.engine} can {what} `{name}` before this {state}",
        locations=(describe(work), describe(own, own.thread is not work.thread)),
        severity="warning" if loaded else "error",
        help=f"call `plgpu.commit_smem()` between the {'load' if loaded else 'store'} and the {work.engine}",
    )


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


OPERATIONS: dict[str, Callable[..., Any]] = {
    "note_access": _note_access,
    "commit_smem": _commit_smem,
    "commit_tmem": lambda thread, site: thread.fence(thread.tmem_committed),
    "wait_load_tmem": lambda thread, site: thread.fence(thread.tmem_loaded),
    "order_tensor_core": order_tensor_core,
    "follow_tensor_core": follow_tensor_core,
}
