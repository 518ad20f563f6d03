"""A TensorCore's matrix units, where a kernel drives them by hand.

The rules are the warnings in the docstrings of `matmul_push_rhs`, `matmul_pop`, `matmul_lhs_fifo` and
`matmul_pop_fifo`, in JAX's pallas/mosaic/primitives.py.
"""

from collections import defaultdict
from typing import Any, NoReturn

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.garbage.marks import Given, Marked, MaybeMarks
from pallasim.machine import access
from pallasim.machine.buffers import Buffer
from pallasim.machine.garbage_access import computed, marks_in, multiplied
from pallasim.machine.views import View
from pallasim.products import Product
from pallasim.targets.memory import ChipThread

# JAX's `test_fifo_overflow` fills the FIFO with this many rows on every chip that has one. Its size is not published.
_ROWS_THAT_OVERFLOW = 512


class _Unit:
    def __init__(self) -> None:
        self.staged: dict[int, tuple[Marked, Location]] = {}  # by register, with the line that pushed it
        self.loaded: Marked | None = None
        self.results = Marked(np.empty((0, 0)), 0)
        self.last_queued: Location | None = None
        # For each row of an accumulator, the line that last added to it, or None since it was popped.
        self.added_by: dict[Buffer, np.ndarray] = {}


def _unit(core: ChipThread, mxu: int) -> _Unit:
    return core.units.setdefault("matrix units", defaultdict(_Unit))[mxu]


def _halt_as_empty(core: ChipThread, site: Location, message: str, call: str) -> NoReturn:
    finding = Finding(
        kind="uninitialized",
        code="matrix-unit-empty",
        message=message,
        locations=(site.labelled("needs data that this kernel has not put there"),),
        help=f"call {call} first",
    )
    core.machine.halt(finding, core)


def _report_full(core: ChipThread, message: str, help: str, *locations: Location) -> None:
    core.machine.report(Finding("broken-contract", "matrix-unit-full", message, locations, help), core)


def _report_left(core: ChipThread, site: Location, place: str, call: str, when: str = "when the kernel exits") -> None:
    finding = Finding(
        kind="broken-contract",
        code="matrix-unit-not-drained",
        message=f"{place} still holds data {when}",
        locations=(site.labelled("puts data there that nothing takes out"),),
        notes=("whatever uses this matrix unit next takes it to be empty",),
        help=f"take the data out with {call}, or skip this call on the last step",
    )
    core.machine.report(finding, core)


def _push(core: ChipThread, site: Location, right: np.ndarray, mxu: int, register: int, garbage: Given = (0,)) -> None:
    staged = _unit(core, mxu).staged
    if register in staged:
        _report_full(
            core,
            f"staging register {register} of MXU {mxu} is pushed to twice",
            "load the register with `load_staged_rhs` before the next push, or push to another",
            site.labelled("pushes while the register is full"),
            staged[register][1].labelled("nothing has loaded what this pushed"),
        )
    staged[register] = Marked(right.copy(), *garbage), site


def _multiply(
    core: ChipThread,
    site: Location,
    left: np.ndarray,
    accumulator: View | None,
    mxu: int,
    register: int | None,
    product: Product,
    garbage: Given = (0,),
) -> None:
    unit = _unit(core, mxu)
    if register is not None:
        if register not in unit.staged:
            message = f"staging register {register} of MXU {mxu} is loaded while it is empty"
            _halt_as_empty(core, site, message, "`matmul_push_rhs`")
        unit.loaded, _ = unit.staged.pop(register)
    if unit.loaded is None:
        message = f"MXU {mxu} multiplies before it has loaded a right-hand side"
        _halt_as_empty(core, site, message, "this with `load_staged_rhs`")
    marks = multiplied(core, site, product.result, Marked(left, *garbage), unit.loaded)
    if accumulator is not None:
        start = _take(core, site, accumulator, mxu, added_by=site)
        marks = computed(core, site, product.result, marks, start.marks)
        return access.store(core, site, accumulator, product(left, unit.loaded.value, start.value), None, marks)
    rows, unit.last_queued = Marked(product(left, unit.loaded.value), marks), site
    unit.results = Marked.concatenate([unit.results, rows], 0) if len(unit.results.value) else rows
    if len(unit.results.value) >= _ROWS_THAT_OVERFLOW:
        _report_full(
            core,
            f"the result FIFO of MXU {mxu} overflows",
            "multiply a few registers of rows at a time, and pop their results before the next",
            site.labelled(f"makes it {len(unit.results.value)} rows that have not been popped"),
        )


def _take(core: ChipThread, site: Location, accumulator: View, mxu: int, added_by: Location | None) -> Marked:
    """What an accumulator holds, which is zero when a kernel starts and after a pop."""
    unit, buffer = _unit(core, mxu), accumulator.buffer
    if (buffer.missing and buffer.written is None) or buffer not in unit.added_by:
        _check_accumulator(core, mxu, unit.added_by.get(buffer, ()), "when its scope ends")
        unit.added_by[buffer] = np.full(len(buffer.array), None)
        access.store(core, site, buffer.view(), 0)
    unit.added_by[buffer][accumulator.step[0] if accumulator.parent else ...] = added_by
    return Marked(access.load(core, site, accumulator).copy(), marks_in(core, site, accumulator))


def _pop(
    core: ChipThread, site: Location, accumulator: View | None, mxu: int, rows: int
) -> tuple[np.ndarray, MaybeMarks]:
    if accumulator is not None:
        popped = _take(core, site, accumulator, mxu, added_by=None)
        access.store(core, site, accumulator, 0)
        return popped.value, popped.marks
    unit = _unit(core, mxu)
    if len(unit.results.value) < rows:
        _halt_as_empty(core, site, f"the result FIFO of MXU {mxu} holds fewer than {rows} rows", "`matmul_lhs_fifo`")
    popped, unit.results = unit.results.moved(lambda x: x[:rows]), unit.results.moved(lambda x: x[rows:])
    return popped.value, popped.marks


def _check_accumulator(core: ChipThread, mxu: int, added_by: Any, when: str = "when the kernel exits") -> None:
    for site in dict.fromkeys(filter(None, added_by)):
        _report_left(core, site, f"an accumulator of MXU {mxu}", "`matmul_pop`", when)


def check_drained(core: ChipThread) -> None:
    """For a core that has run its last step."""
    for mxu, unit in core.units.get("matrix units", {}).items():
        for register, (_, site) in unit.staged.items():
            _report_left(core, site, f"staging register {register} of MXU {mxu}", "`load_staged_rhs`")
        for added_by in unit.added_by.values():
            _check_accumulator(core, mxu, added_by)
        if len(unit.results.value) and unit.last_queued:
            _report_left(core, unit.last_queued, f"the result FIFO of MXU {mxu}", "`matmul_pop_fifo`")


OPERATIONS = {"mxu_push": _push, "mxu_multiply": _multiply, "mxu_pop": _pop}
