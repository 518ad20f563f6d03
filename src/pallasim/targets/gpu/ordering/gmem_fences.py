"""The fence between a store to GMEM and a copy that then uses those elements.

Copies reach GMEM through another proxy, as they do SMEM (PTX ISA, "Async proxy"), and `commit_smem` fences shared
memory only. A `fence.proxy.async` that covers global memory must lie on the path from the store to the copy, in any
thread. JAX's reference says that a semaphore's signal completes all the thread's effects, though the lowering emits no
such fence, so relying on that is a warning. The other direction needs nothing: a copy ends with a fence of its own.
"""

from bisect import bisect_right
from collections import defaultdict
from itertools import chain

from pallasim.findings import Finding, Location
from pallasim.machine.views import View
from pallasim.ordering.accesses import TrackedBuffer
from pallasim.ordering.clocks import Clock
from pallasim.ordering.races import describe
from pallasim.ordering.shadow import ATOMIC, WRITE, Access, Shadow
from pallasim.ordering.threads import ClockedThread
from pallasim.targets.gpu.ordering.blocks import ClockedGpuThread
from pallasim.targets.gpu.ordering.work import Work


class Fences:
    """What each thread knew at each of its fences of one kind."""

    def __init__(self) -> None:
        self._clocks: dict[int, list[Clock]] = {}  # by the thread's slot

    def add(self, thread: ClockedThread) -> None:
        self._clocks.setdefault(thread.slot, []).append(thread.release())

    def lie_between(self, store: Access, thread: ClockedThread) -> bool:
        likely = thread.slot, store.slot
        return any(store.precedes(self._latest_known(slot, thread)) for slot in chain(likely, self._clocks))

    def _latest_known(self, slot: int, thread: ClockedThread) -> Clock:
        clocks, known = self._clocks.get(slot, []), thread.clock.get(slot, 0)
        count = bisect_right(clocks, known, key=lambda clock: clock[slot])
        return clocks[count - 1] if count else {}


class GmemStores:
    """The stores of a launch, on all its devices, to the buffers that copies use too."""

    def __init__(self) -> None:
        self.shadows: dict[TrackedBuffer, Shadow] = defaultdict(Shadow)
        self.fences, self.signals = Fences(), Fences()

    def check(self, copy: Work) -> None:
        thread, view = copy.thread, copy.view
        for store in self.shadows[view.buffer].conflicts(view, copy.kind, {}) if view.buffer in self.shadows else ():
            # A store that is not even ordered before the copy is reported as a race.
            if store.precedes(thread.clock) and not self.fences.lie_between(store, thread):
                thread.analysis.report(_missing_fence(store, copy, self.signals.lie_between(store, thread)), thread)


def _note_store(thread: ClockedGpuThread, site: Location, view: View, atomic: bool) -> None:
    assert thread.block.device.gmem_stores
    thread.block.device.gmem_stores.shadows[view.buffer].record(Access(thread, site, view, ATOMIC if atomic else WRITE))


def _fence(thread: ClockedGpuThread, site: Location) -> None:
    if stores := thread.block.device.gmem_stores:
        stores.fences.add(thread)


def _missing_fence(store: Access, copy: Work, signalled: bool) -> Finding:
    promise = "JAX's reference says that a signal completes the stores before it, but JAX emits no fence for copies"
    # JAX's `test_copy_smem_to_gmem_predicate` overwrites a store with a copy, and passes on real GPUs.
    overwrites = copy.kind is WRITE
    what = "overwrite" if overwrites else "read"
    return Finding(
        kind="missing-fence",
        code="missing-gmem-fence",
        message=f"a copy can {what} `{copy.view.buffer.name}` before this store is visible to it",
        locations=(describe(copy), describe(store, store.thread is not copy.thread)),
        notes=(promise,) if signalled else (),
        severity="warning" if signalled or overwrites else "error",
        help="write it with `plgpu.copy_smem_to_gmem` instead, or emit `fence.proxy.async.global` between the two; "
        "`commit_smem` covers SMEM only",
    )


CHECKS = {"note_gmem_store": _note_store, "fence_gmem": _fence}
