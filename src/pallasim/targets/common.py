"""What all targets share: the buffers of a launch's operands, and the operations that need no chip."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.garbage import causes
from pallasim.garbage.marks import MaybeMarks, marks_of
from pallasim.ir import Allocation, Kernel
from pallasim.machine import stored_marks
from pallasim.machine.buffers import Buffer
from pallasim.machine.machine import Machine
from pallasim.machine.threads import Thread
from pallasim.targets.target import Operands


def operand_buffers(kernel: Kernel, operands: Operands, shared: Collection[Allocation]) -> dict[Allocation, Buffer]:
    """`shared` holds the operands that several threads can reach. An alias and its output get the same buffer.

    Semaphores get none.
    """
    sources, empty = kernel.alias_sources, kernel.empty_inputs

    def buffer(array: np.ndarray, names: list[Allocation], initialized: bool) -> Buffer:
        written = not kernel.written.isdisjoint(names)
        named = next((each for each in names if each in kernel.uses), names[0])
        return Buffer(
            named.name,
            array,
            initialized=initialized,
            frozen=initialized and not written,
            shared=written and any(each in shared for each in names),
            on_chip=named.type.space not in ("hbm", "gmem"),
            tile=named.tile,
            key=names[0],
        )

    buffers: dict[Allocation, Buffer] = {}
    for position, (output, array) in enumerate(zip(kernel.outputs, operands.outputs, strict=True)):
        if output.type.holds != "data":
            continue
        names = [output]
        if position in sources:
            array[...] = operands.inputs[sources[position]]
            names.append(kernel.inputs[sources[position]])
        buffers |= dict.fromkeys(names, buffer(array, names, initialized=position in sources))
    for allocation, array in zip(kernel.inputs, operands.inputs, strict=True):
        if allocation not in buffers and allocation.type.holds == "data":
            own = array.copy() if allocation in kernel.written or allocation in empty else array
            buffers[allocation] = buffer(own, [allocation], True)
    for allocation in filter(buffers.__contains__, empty):
        buffers[allocation].forget(lambda: causes.EMPTY)
    for allocation, marks in zip(kernel.inputs, operands.marks, strict=False):
        if allocation in buffers:
            stored_marks.give(buffers[allocation], marks)
    return buffers


def seal_outputs(machine: Machine, kernel: Kernel, buffers: dict[Allocation, Buffer]) -> None:
    """Notes the garbage in a device's outputs, and gives what was never written its value."""

    def seal(buffer: Buffer) -> MaybeMarks:
        def unwritten() -> np.ndarray:
            words = f"never writes all of `{buffer.name}`", f"on {machine.settings.chip_name}"
            return machine.garbage.start(
                kernel.site, buffer.name, buffer.array.dtype, buffer.why_unwritten(), lambda: words
            )

        buffer.poison_unwritten(buffer.view())
        return marks_of(stored_marks.read(buffer.view(), unwritten))

    outputs = map(buffers.get, kernel.outputs)
    machine.garbage.outputs.append([seal(each) if each and each.missing else 0 for each in outputs])
    for buffer in buffers.values():  # cycles would keep these large tables until a full collection
        buffer.shadow = buffer.written = buffer.codes = None


def _multiple_of(thread: Thread, site: Location, value: Any, divisors: tuple[int, ...]) -> Any:
    for divisor in divisors:
        remainder = value % divisor
        if remainder if type(remainder) is int else remainder.any():
            finding = Finding(
                kind="broken-contract",
                code="false-multiple-of",
                message=f"{value} is not a multiple of {divisor}, as the compiler was promised",
                locations=(site.labelled(f"the value is {value}"),),
                help="the chip will use a wrong address: round the value first, or promise less",
            )
            thread.machine.report(finding, thread)
    return value


def _checked_choice(thread: Thread, site: Location, which: int, count: int) -> int:
    """The last ref is the `else` of a chain of tests (`_select_to_ifop` in JAX's pallas/mosaic/lowering.py)."""
    if 0 <= which < count:
        return which
    finding = Finding(
        kind="out-of-bounds",
        code="index-out-of-bounds",
        message=f"`select_ref` is given the index {which}, and has {count} refs",
        locations=(site.labelled("uses the last ref"),),
        notes=("JAX does not document it, but its lowering takes the last ref for any index out of range",),
        severity="warning",
        help="keep the index in range",
    )
    thread.machine.report(finding, thread)
    return count - 1


def _print(thread: Thread, site: Location, *values: Any, render: Callable[..., str]) -> None:
    if thread.machine.settings.visible:
        thread.machine.print(thread, render(*values))


def _assert(thread: Thread, site: Location, failed: bool, message: str, halts: bool) -> None:
    if failed:
        finding = Finding(
            kind="broken-contract",
            code="debug-check-failed",
            message=f"a check failed: {message}",
            locations=(site.labelled("the condition is false"),),
            notes=() if halts else ("the chip only evaluates checks under `pl.enable_debug_checks()`",),
            severity="error" if halts else "warning",
            help="the kernel's own assumption does not hold for these inputs",
        )
        (thread.machine.halt if halts else thread.machine.report)(finding, thread)


def _unsupported(thread: Thread, site: Location, what: str, help: str = "") -> None:
    thread.machine.unsupported(thread, site, what, help)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "multiple_of": _multiple_of,
    "checked_choice": _checked_choice,
    "print": _print,
    "assert": _assert,
    "unsupported": _unsupported,
}
