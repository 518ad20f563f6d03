"""A second compilation of a kernel, with probes. Launches that nobody observes run without any.

A copy, a signal or a wait is noted as it runs. What lies between two of them is one event, however much it loops, and
counts its branches and iterations in IR of its own. So loops that native code can run stay native.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from pallasim.codegen.costs import trips
from pallasim.findings import Location
from pallasim.ir import Allocation, Block, Builder, Kernel, Op, RefType, Value, constant
from pallasim.launch import activities
from pallasim.launch.executable import Executable
from pallasim.launch.nans import with_nan_checks
from pallasim.launch.workloads import Workload, matrix_flops
from pallasim.machine.buffers import Buffer
from pallasim.machine.threads import Thread
from pallasim.machine.views import View
from pallasim.ordering.recorder import Activity
from pallasim.ordering.threads import ClockedThread
from pallasim.targets.expander import COUNT

_ACCESSES = ("load", "store", "store_add", "atomic", "tmem_load", "tmem_store", "wgmma_result")


class Probed(Executable):
    def __init__(self, plain: Executable, records: bool, nans: bool) -> None:
        super().__init__(plain.kernel, plain.chip, plain.findings)
        self.workloads: list[Workload] = []  # one for each of a recorder's counters
        self._probed = super()._bodies()
        if nans:
            self._probed = [with_nan_checks(body) for body in self._probed]
        if records:
            self._probed = [_Prober(self).program(body) for body in self._probed]

    def _bodies(self) -> list[Block]:
        return self._probed


def _starts(counter: int, activity: Activity | None, thread: ClockedThread) -> None:
    """A part of the program starts, or goes on after an event."""
    thread.analysis.recorder.counts[counter] += 1
    if activity:
        thread.analysis.recorder.note(thread, activity)


class _Prober:
    """Each operation is booked to the counter that goes up last before it, so its workload counts once for each."""

    def __init__(self, probed: Probed) -> None:
        self._kernel: Kernel = probed.kernel
        self._workloads = probed.workloads
        type = RefType((0,), COUNT.dtype, "smem")
        self._counts = Value(type, roots=frozenset([Allocation("", type, self._kernel.site, is_internal=True)]))

    def program(self, body: Block) -> Block:
        probed, size = self._timed(body), len(self._workloads)
        self._counts.type = RefType((size,), COUNT.dtype, "smem")
        probed.ops.insert(0, Op("probe", [], [self._counts], self._kernel.site, {"run": partial(_counts, size)}))
        return probed

    def _new_counter(self) -> int:
        self._workloads.append(Workload())
        return len(self._workloads) - 1

    def _timed(self, block: Block) -> Block:
        """For a block whose operations can stand on the timeline."""
        ops: list[Op] = []
        counter = None
        for part in self._parts(block):
            activity = _work(part, self._kernel) if isinstance(part, list) else None
            if counter is None or activity:
                counter = self._new_counter()
                ops.append(activities.note(self._kernel.site, partial(_starts, counter, activity)))
            if isinstance(part, list):
                ops += [each for op in part for each in self._untimed(op, counter, 1)]
                continue
            self._workloads[counter].add(part, 0 if _issues_for_pair(part) else 1)
            timed = replace(part, regions=[*map(self._timed, part.regions)])
            ops += self._noted(timed) if activities.is_event(part, self._kernel) else [timed]
            counter = None
        return Block(block.arguments, ops, block.results)

    def _parts(self, block: Block) -> Iterator[Op | list[Op]]:
        """Events and the control flow around them, and the stretches in between, each within one `named_scope`."""
        stretch: list[Op] = []
        scope = None
        for op in block.ops:
            inner = list(Block(ops=[op]).walk())
            works = any(_is_work(each, self._kernel) for each in inner)
            alone = any(activities.is_event(each, self._kernel) for each in inner) or (op.name == "switch" and works)
            if stretch and (alone or (works and scope not in (None, op.scope))):
                yield stretch
                stretch, scope = [], None
            if alone:
                yield op
            else:
                stretch.append(op)
                scope = op.scope if works else scope
        if stretch:
            yield stretch

    def _untimed(self, op: Op, counter: int, times: int) -> list[Op]:
        self._workloads[counter].add(op, times)
        if op.name == "print":
            return self._noted(op)
        if not op.regions:
            return [op]
        regions = []
        for region in op.regions:
            own, repeats, builder = counter, times * (trips(op) or 0), Builder(op.site)
            if not repeats and region.ops:
                own, repeats = self._new_counter(), 1
                cell = builder.index(self._counts, [constant(own)])
                builder.emit("store", [cell, builder.arithmetic("add", builder.load(cell), 1)])
            ops = [*builder.block.ops, *(new for each in region.ops for new in self._untimed(each, own, repeats))]
            regions.append(Block(region.arguments, ops, region.results))
        return [replace(op, regions=regions)]

    def _noted(self, op: Op) -> list[Op]:
        before, after = activities.notes_around(op, self._kernel)
        if _issues_for_pair(op):
            issued = self._new_counter()
            self._workloads[issued].add(op, 1)
            after.append(activities.note(op.site, partial(_count_if_first_of_pair, issued)))
        return [*before, op, *after]


def _issues_for_pair(op: Op) -> bool:
    """Such an operation does nothing in the second block of its pair."""
    return op.name == "tcgen05_mma" and op.attributes["paired"]


def _count_if_first_of_pair(counter: int, thread: Any) -> None:
    thread.analysis.recorder.counts[counter] += not thread.block.place[-1]


def _counts(size: int, thread: Thread, site: Location) -> View:
    return Buffer("", thread.machine.counts[:size], initialized=True).view()


def _is_work(op: Op, kernel: Kernel) -> bool:
    """Scalar arithmetic, and scalars loaded from memory that never changes, only prepare addresses."""
    if op.name == "load" and not op.result.type.shape:
        return not kernel.written.isdisjoint(op.operands[0].roots)
    return op.name in _ACCESSES or bool(matrix_flops(op)) or op.name == "reduce"


def _work(stretch: list[Op], kernel: Kernel) -> Activity | None:
    ops = list(Block(ops=stretch).walk())
    if not (working := [op for op in ops if _is_work(op, kernel)]):
        return None
    main = max(working, key=lambda op: (matrix_flops(op), bool(op.signature.writes)))
    accesses = [op for op in working if op.name in _ACCESSES]
    uses = []
    for verb, writes in (("reads", False), ("writes", True)):
        names = {root.name for op in accesses if bool(op.signature.writes) == writes for root in op.operands[0].roots}
        uses += [f"{verb} {', '.join(sorted(names))}"] if names else []
    loops = any(op.name in ("for", "while") for op in ops)
    name = "matmul" if matrix_flops(main) else "loop" if loops else "compute"
    lines = frozenset((op.site.file, op.site.line) for op in ops)
    hides_copies = any(op.name != "load" or op.result.type.shape for op in working)
    return Activity("work", name, main.site, main.scope, lines, "; ".join(uses).__str__, hides_copies)
