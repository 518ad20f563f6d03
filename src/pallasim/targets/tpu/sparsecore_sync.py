"""How vector subcores meet without semaphores: the barrier, and atomic adds to each other's SMEM."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from pallasim.findings import Location
from pallasim.ir import Kernel, Op, Value
from pallasim.machine import access
from pallasim.machine.clocks import Clock, join
from pallasim.machine.garbage_access import decide, marks_in
from pallasim.machine.shadow import ATOMIC, Access
from pallasim.machine.threads import Wait
from pallasim.machine.views import View
from pallasim.targets.tpu.copies import on_peer
from pallasim.targets.tpu.cores import Core


class _Barrier:
    """One for each SparseCore. Every `subcore_barrier` in a kernel is this same barrier, whatever its line."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.arrived: list[Core] = []

    def arrive(self, core: Core, site: Location) -> None:
        scheduler = core.machine.scheduler
        self.arrived.append(core)
        if len(self.arrived) < self.size:
            scheduler.block(core, Wait(site, self._describe, self))
            return
        everyone, self.arrived = self.arrived, []
        known: Clock = {}
        for each in everyone:
            join(known, each.release())
        for each in everyone:
            join(each.clock, known)
            scheduler.wake(each)
        # Otherwise the last to arrive would always be the first to go on.
        scheduler.pause(core)

    def _describe(self) -> str:
        absent = sorted(set(range(self.size)) - {core.indices[1] for core in self.arrived})
        return f"waits at `subcore_barrier` for subcore{'s' * (len(absent) > 1)} {', '.join(map(str, absent))}"


def _subcore_barrier(core: Core, site: Location) -> None:
    device = core.device
    shared = device.cores[core.kind, (core.indices[0], 0)].units
    if "barrier" not in shared:
        shared["barrier"] = _Barrier(next(p.shape[1] for p in device.job.kernel.programs if p.core == core.kind))
    shared["barrier"].arrive(core, site)


_TESTED: WeakKeyDictionary[Kernel, frozenset[Location]] = WeakKeyDictionary()


def _tested_counts(kernel: Kernel) -> frozenset[Location]:
    """The lines of the `fetch_and_add` calls on whose result a branch or a `while` loop depends."""
    if kernel not in _TESTED:
        ops = list(kernel.walk())
        _TESTED[kernel] = frozenset(op.site for op in ops if op.name == "fetch_and_add" and _is_tested(op.result, ops))
    return _TESTED[kernel]


def _is_tested(value: Value, ops: list[Op]) -> bool:
    derived, size = {value}, 0
    while size != len(derived):
        size = len(derived)
        for op in ops:
            tests = op.operands if op.name == "switch" else op.regions[0].results if op.name == "while" else ()
            if not derived.isdisjoint(tests):
                return True
            if op.regions:
                if not derived.isdisjoint([*op.operands, *(each for region in op.regions for each in region.results)]):
                    derived.update(op.results, *(region.arguments for region in op.regions))
            elif op.signature.removable and not derived.isdisjoint(op.operands):
                derived.update(op.results)
    return False


def _fetch_and_add(core: Core, site: Location, ref: View, value: int, peer: Core) -> int:
    """It is synchronous, so a subcore that tests the count knows what those who added before it had done.

    One that never tests it would go on in the same way had it come first, so it learns nothing.
    """
    core.machine.scheduler.pause(core)
    counter = on_peer(ref, peer)
    access.check(Access(core, site, counter, ATOMIC))
    old = int(access.fetch(core, site, counter).item())
    if marks := marks_in(core, site, counter):
        old = decide("a count", core, site, marks, old)
    access.accumulate(core, site, counter, value)
    if counts := _tested_counts(core.device.job.kernel):
        adders: Clock = peer.units.setdefault(("adders", counter.buffer, str(counter)), {})
        join(adders, core.release())
        if site in counts:
            join(core.clock, adders)
    return old


OPERATIONS: dict[str, Callable[..., Any]] = {"subcore_barrier": _subcore_barrier, "fetch_and_add": _fetch_and_add}
