"""Follows garbage through XLA's part of a program, to the results of its outermost jitted function.

XLA has made the call by then, with no marks. Only if some launch gave garbage is the program run here, and only as far
as the marks of its results need. A launch is simulated again if garbage enters it, or if its outputs were not kept.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from ctypes import c_int64
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from pallasim.chips import Chip
from pallasim.codegen.program import compile_body, following_garbage
from pallasim.findings import Finding, Location
from pallasim.garbage import findings
from pallasim.garbage.marks import Marked, MaybeMarks, poison
from pallasim.ir import Allocation, Block, Kernel
from pallasim.launch.calls import Call, Outputs
from pallasim.launch.executable import Executable
from pallasim.launch.runs import Outcome
from pallasim.machine import stored_marks
from pallasim.machine.buffers import Buffer
from pallasim.machine.log import Log
from pallasim.machine.machine import Machine
from pallasim.machine.threads import Coroutines, Scheduler, Thread
from pallasim.machine.views import View
from pallasim.targets.target import Operands

Simulate = Callable[[Executable, dict[int, Operands]], Outcome]
Combine = Callable[[dict[int, Any]], Any]  # from what each device gave, by its position

_GARBAGE_CODES = ("garbage-decides-control", "false-parallel-axis")


class Lost(Exception):
    """The garbage cannot be followed any further."""


@dataclass
class _Run:
    kernel: Kernel
    call: Call
    simulate: Simulate
    arguments: Sequence[Callable[[], np.ndarray]]
    marks: Sequence[MaybeMarks]
    results: dict[int, MaybeMarks] = field(default_factory=dict)
    meetings: dict[Any, "_Meeting"] = field(default_factory=dict)


class _Device(Thread):
    """Or all of them together, outside any `shard_map`."""

    def __init__(self, scheduler: Scheduler, run: _Run, place: Mapping[Any, tuple[int, int]]) -> None:
        super().__init__(scheduler)
        self.run = run
        self.place = place  # the index and the size of each manual axis

    def position(self, axes: Sequence[Any]) -> tuple[int, int]:
        """Its position among the devices along these axes, and their number."""
        number, count = 0, 1
        for index, size in map(self.place.__getitem__, axes):
            number, count = number * size + index, count * size
        return number, count

    def meet(self, axes: Sequence[Any], given: Any, combine: Combine, needs_all: bool = True) -> Any:
        """Waits for the devices along `axes`. All get what `combine` makes of what they gave."""
        key = tuple(axes), *(each for each in self.place.items() if each[0] not in axes)
        (number, count), meeting = self.position(axes), self.run.meetings.setdefault(key, _Meeting(combine, needs_all))
        meeting.given[number] = given
        if len(meeting.given) == count:
            self.run.meetings.pop(key).end()
        self.scheduler.wait(self, meeting.is_over, 1)
        return meeting.result


@dataclass
class _Meeting:
    combine: Combine
    needs_all: bool
    given: dict[int, Any] = field(default_factory=dict)
    is_over: c_int64 = field(default_factory=c_int64)
    result: Any = None

    def end(self) -> None:
        self.result, self.is_over.value = self.combine(dict(sorted(self.given.items()))), 1


def _go_on_without_the_others(run: _Run) -> None:
    """Some devices have skipped a launch. It runs on the rest, and reports what they then wait for."""
    for key in [key for key, meeting in run.meetings.items() if not meeting.needs_all]:
        run.meetings.pop(key).end()


def follow(
    machine: Machine,
    chip: Chip,
    kernel: Kernel,
    variants: dict[Any, Callable[..., None]],
    call: Call,
    simulate: Simulate,
    arguments: Sequence[Callable[[], np.ndarray]],
    marks: Sequence[MaybeMarks],
) -> dict[int, MaybeMarks]:
    """The marks of the results that hold garbage, by position. What it finds is reported to the machine."""
    run = _Run(kernel, call, simulate, arguments, marks)
    kept = frozenset(each for each, outputs in call.outputs.items() if outputs)
    key = frozenset(call.spoilt), kept, tuple(map(bool, marks))
    if key not in variants:
        variants[key] = compile_body(kernel, _needed_part(run, chip), _OPERATIONS)
    with closing(Coroutines()) as coroutines:
        scheduler = Scheduler(machine, Log(), coroutines)  # XLA's operations cannot race
        program, scheduler.on_idle = _Device(scheduler, run, {}), partial(_go_on_without_the_others, run)
        if not scheduler.run(partial(scheduler.spawn, program, partial(variants[key], program))):
            raise Lost("it did not reach the program's end")
    return run.results


def _needed_part(run: _Run, chip: Chip) -> Block:
    """Cuts the uses of values that no marks depend on, so that what computes them is removed."""
    kernel, call = run.kernel, run.call
    for op in kernel.walk():
        if op.name == "argument":
            op.attributes["only_passes_garbage"] = not run.marks[op.attributes["position"]]
        elif op.name == "launch":
            if isinstance(launched := op.attributes["kernel"], Kernel):  # nothing is known of how it ran
                op.attributes |= {"kernel": Executable(launched, chip, []), "unknown": True}
            op.attributes["only_passes_garbage"] = not ("unknown" in op.attributes or launched in call.spoilt)
    body = following_garbage(kernel, kernel.programs[0].body, _OPERATIONS, inputs_hold_garbage=False)
    for op in body.walk():
        count = op.attributes.get("garbage", 0)
        if op.name == "launch" and _carries_state(op.attributes["kernel"].kernel):
            op.attributes.pop("removable", None)
        elif op.name == "result" or (op.name == "launch" and not count and call.outputs.get(op.attributes["kernel"])):
            op.operands = op.operands[len(op.operands) - count :]
    return body


def _carries_state(kernel: Kernel) -> bool:
    """Whether a later launch may wait for what this one starts."""
    return any(each.type.holds != "data" for each in (*kernel.inputs, *kernel.outputs))


def _argument(device: _Device, site: Location, position: int, **_: Any) -> tuple[Any, MaybeMarks]:
    return _as_value(device.run.arguments[position]()), device.run.marks[position]


def _as_value(array: np.ndarray) -> Any:
    """As generated code keeps it."""
    return array if array.ndim else array.item() if array.dtype.kind in "biu" else array[()]


def _result(
    device: _Device, site: Location, position: int, name: str | None, shape: tuple[int, ...], garbage: Any = (0,)
) -> None:
    [marks], machine = garbage, device.machine
    if marks:
        device.run.results[position] = marks
    if marks and name:
        # What a program without a launch only hands on has been reported, or is empty on purpose.
        for finding in findings.returned(machine.garbage.trails, marks, shape, device.run.kernel.name, name):
            if device.run.call.outputs or finding.severity == "error":
                machine.report(finding)


def _new_array(device: _Device, site: Location, allocation: Allocation, **_: Any) -> View:
    array = np.empty(allocation.type.shape, allocation.type.dtype)
    return Buffer("", array, initialized=True, on_chip=False).view()


def _as_ref(device: _Device, site: Location, value: Any, allocation: Allocation, garbage: Any = (0,), **_: Any) -> View:
    buffer = Buffer("", np.asarray(value, allocation.type.dtype, order="C"), initialized=True, on_chip=False)
    stored_marks.give(buffer, garbage[0])
    return buffer.view()


def _each_device(parent: _Device, site: Location, region: Callable[..., None], axes: Mapping[Any, int]) -> None:
    scheduler, places, finished = parent.scheduler, [*itertools.product(*map(range, axes.values()))], c_int64()

    def run(device: _Device, indices: tuple[int, ...]) -> None:
        region(device, *indices)
        finished.value += 1

    for indices in places:
        place = dict(zip(axes, zip(indices, axes.values(), strict=True), strict=True))
        device = _Device(scheduler, parent.run, {**parent.place, **place})
        scheduler.spawn(device, partial(run, device, indices))
    scheduler.wait(parent, finished, len(places))


def _exchange(
    device: _Device, site: Location, value: Any, axes: Sequence[Any], dtype: np.dtype, garbage: Any = (0,), **_: Any
) -> Any:
    def stacked(given: dict[int, Any]) -> tuple[np.ndarray, MaybeMarks]:
        stack = Marked.concatenate([*given.values()], 0)
        return stack.value, stack.marks

    return device.meet(axes, Marked(np.asarray(value, dtype)[None], garbage[0]), stacked)


def _launch(
    device: _Device, site: Location, *values: Any, kernel: Executable, results: Any, garbage: Any = (), **_: Any
) -> tuple[Any, ...]:
    described = kernel.kernel
    inputs = [
        np.asarray(
            value, each.type.dtype if each.type.holds == "data" and not described.is_blank(each) else None, order="C"
        )
        for value, each in zip(values, described.inputs, strict=False)
    ]
    given = Operands(inputs, [np.empty(each.shape, each.dtype) for each in results], garbage)
    axes, outputs_of = described.mesh.names, partial(_outputs_of, device, kernel)
    number = device.position(axes)[0]
    if described.communicates:
        outputs = device.meet(axes, given, outputs_of, needs_all=False)
    else:
        outputs = outputs_of({number: given})
    arrays, marks = outputs[number]
    return *map(_as_value, arrays), *marks


def _outputs_of(device: _Device, kernel: Executable, devices: dict[int, Operands]) -> Mapping[int, Outputs]:
    run, machine = device.run, device.machine
    clean = not any(any(each.marks) for each in devices.values())
    if kernel in run.call.failed:  # it has been reported
        return {
            n: ([np.full_like(a, poison(a.dtype)) for a in each.outputs], [0] * len(each.outputs))
            for n, each in devices.items()
        }
    kept = run.call.outputs.get(kernel)
    if clean and kept and not _carries_state(kernel.kernel):
        return kept
    outcome = run.simulate(kernel, devices)
    for finding in filter(_is_about_garbage, () if clean else outcome.findings):
        machine.report(finding)
    if not outcome.finished:
        raise Lost(f"a launch did not finish: {outcome.findings[-1].message}")
    return {n: ([*each.outputs], [*outcome.marks[n]]) for n, each in devices.items()}


def _is_about_garbage(finding: Finding) -> bool:
    """XLA's own call of the launch has given all the other findings."""
    return finding.code in _GARBAGE_CODES


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "argument": _argument,
    "result": _result,
    "new_array": _new_array,
    "as_ref": _as_ref,
    "launch": _launch,
    "each_device": _each_device,
    "exchange": _exchange,
}
