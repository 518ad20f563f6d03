"""A second compilation of a kernel, with probes. Launches that nobody observes run without any.

A copy, a signal or a wait is noted as it runs. What lies between two of them is one event, however much it loops, and
counts its branches and iterations in IR of its own. So loops that native code can run stay native.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pallasim.codegen.costs import trips
from pallasim.codegen.program import Operations
from pallasim.findings import Location
from pallasim.ir import Allocation, Block, Builder, Kernel, Op, RefType, Value, constant
from pallasim.launch import activities
from pallasim.launch.executable import Executable
from pallasim.launch.nans import with_nan_checks
from pallasim.launch.workloads import Workload, matrix_flops
from pallasim.machine.buffers import Buffer
from pallasim.machine.recorder import Activity
from pallasim.machine.threads import Thread
from pallasim.machine.views import View

_COUNT = np.dtype(np.int64)
_ACCESSES = ("load", "store", "store_add", "atomic", "tmem_load", "tmem_store", "wgmma_result")


class Probed(Executable):
    def __init__(self, plain: Executable, records: bool, nans: bool) -> None:
        super().__init__(plain.kernel, plain.chip, plain.findings)
        self.workloads: list[Workload] = []  # one for each of a recorder's counters
        self._bodies = [program.body for program in self.kernel.programs]
        if nans:
            self._bodies = [with_nan_checks(body) for body in self._bodies]
        if records:
            self._bodies = [_Prober(self).program(body) for body in self._bodies]

    def _to_compile(self) -> tuple[Kernel, Operations]:
        programs = [replace(each, body=body) for each, body in zip(self.kernel.programs, self._bodies, strict=True)]
        kernel = replace(self.kernel, programs=programs)
        noted = {op.name for op in kernel.walk() if "noted" in op.attributes}
        return kernel, {**self.target.operations, **dict.fromkeys(noted, activities.run_noted), "probe": _probe}


def _probe(
    thread: Thread, site: Location, *values: Any, run: Any = None, counter: int = 0, activity: Activity | None = None
) -> Any:
    """Runs a function, or else counts that a part of the program starts. That is the usual case, and saves a call."""
    if run:
        return run(thread, site, *values)
    if recorder := thread.machine.recorder:
        recorder.counts[counter] += 1
        if activity:
            recorder.note(thread, activity)


class _Prober:
    """Each operation is booked to the counter that goes up last before it, so its workload counts once for each."""

    def __init__(self, probed: Probed) -> None:
        self._kernel: Kernel = probed.kernel
        self._operations = probed.target.operations
        self._workloads = probed.workloads
        type = RefType((0,), _COUNT, "smem")
        self._counts = Value(type, roots=frozenset([Allocation("counts", type, self._kernel.site)]))

    def program(self, body: Block) -> Block:
        probed, size = self._timed(body), len(self._workloads)
        self._counts.type = RefType((size,), _COUNT, "smem")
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
                ops.append(Op("probe", [], [], self._kernel.site, {"counter": counter, "activity": activity}))
            if isinstance(part, list):
                ops += [self._untimed(op, counter, 1) for op in part]
                continue
            self._workloads[counter].add(part, 0 if _issues_for_pair(part) else 1)
            regions = [*map(self._timed, part.regions)]
            counter = None if regions else self._new_counter()
            if activities.is_event(part, self._kernel):
                part = self._noted(part, counter)
            ops.append(replace(part, regions=regions))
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

    def _untimed(self, op: Op, counter: int, times: int) -> Op:
        self._workloads[counter].add(op, times)
        if op.name == "print":
            return self._noted(op, None)
        if not op.regions:
            return op
        regions = []
        for region in op.regions:
            own, repeats, builder = counter, times * (trips(op) or 0), Builder(op.site)
            if not repeats and region.ops:
                own, repeats = self._new_counter(), 1
                cell = builder.emit(
                    "index", [self._counts, constant(own)], [RefType((), _COUNT, "smem")], strides=(None,)
                )
                builder.emit("store", [*cell, builder.arithmetic("add", builder.load(*cell), 1)])
            ops = [*builder.block.ops, *(self._untimed(each, own, repeats) for each in region.ops)]
            regions.append(Block(region.arguments, ops, region.results))
        return replace(op, regions=regions)

    def _noted(self, op: Op, counter: int | None) -> Op:
        function = self._operations[op.name]
        function = partial(function, **op.attributes) if op.attributes else function
        if _issues_for_pair(op):
            issued = self._new_counter()
            self._workloads[issued].add(op, 1)
            function = partial(_count_if_first_of_pair, issued, function)
        return replace(op, attributes={"noted": activities.Noted(op, self._kernel, function, counter)})


def _issues_for_pair(op: Op) -> bool:
    """Such an operation does nothing in the second block of its pair."""
    return op.name == "tcgen05_mma" and op.attributes["paired"]


def _count_if_first_of_pair(counter: int, function: Callable[..., None], thread: Any, *arguments: Any) -> None:
    if thread.machine.recorder and not thread.block.place[-1]:
        thread.machine.recorder.counts[counter] += 1
    function(thread, *arguments)


def _counts(size: int, thread: Thread, site: Location) -> View:
    """The buffer has no name, which keeps it out of the debugger."""
    recorder = thread.machine.recorder
    return Buffer("", recorder.native_counts[:size] if recorder else np.zeros(size, _COUNT), initialized=True).view()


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
