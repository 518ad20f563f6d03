"""Runs a launch once, and again as often as its semaphores turn out to have been contested."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pallasim.findings import Finding
from pallasim.garbage.marks import MaybeMarks
from pallasim.launch.executable import Executable
from pallasim.launch.garbage import OutputMarks, settle
from pallasim.machine.machine import Machine, Settings
from pallasim.subnormals import subnormals
from pallasim.targets.target import Job, Leftover, Operands

# A wait that proves less leaves more signals unordered, which can contest further waits.
_REPLAYS = 6


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    finished: bool = True
    marks: OutputMarks = field(default_factory=dict)  # only of a launch that finished

    @property
    def all_marks(self) -> list[MaybeMarks]:
        """In the order of `outputs_of`."""
        return [marks for outputs in self.marks.values() for marks in outputs]


class Runner:
    """Every run of a launch starts from the same inputs, and from what earlier launches left."""

    def __init__(
        self,
        executable: Executable,
        devices: Mapping[int, Operands],
        watch: Callable[[Machine], None],
        inherited: Mapping[Any, Leftover],
    ) -> None:
        self.executable = executable
        self.devices = devices
        self.left: Mapping[Any, Leftover | None] = {}  # by the run whose outputs count
        self._watch = watch
        self._inherited = inherited

    def run(self, settings: Settings) -> Machine:
        executable, machine = self.executable, Machine(settings)
        self._watch(machine)
        with subnormals(flushed=executable.chip.platform == "tpu"):
            programs = executable.programs(any(any(each.marks) for each in self.devices.values()))
            job = Job(executable.kernel, executable.chip, programs, self.devices, self._inherited)
            executable.target.run(machine, job)
        self.left = job.left
        return machine

    def run_with_rivals(self, settings: Settings) -> Machine:
        machine = self.run(settings)
        for _ in range(_REPLAYS):
            if machine.stop or not machine.new_rivals:
                break
            rivals = settings.rivals | {
                key: [*settings.rivals.get(key, ()), *signals] for key, signals in machine.new_rivals.items()
            }
            settings = replace(settings, rivals=rivals, visible=False)
            machine = self.run(settings)
        return machine

    def outcome(self, machine: Machine) -> Outcome:
        findings, marks = settle(self.executable.kernel, machine, [*self.devices])
        return Outcome([*machine.findings, *findings], machine.finished, marks)

    def spare_operands(self) -> dict[int, Operands]:
        """The same inputs, with outputs of their own."""
        return {
            n: Operands(each.inputs, [np.empty_like(out) for out in each.outputs]) for n, each in self.devices.items()
        }


def outputs_of(devices: Mapping[int, Operands]) -> list[np.ndarray]:
    return [output for operands in devices.values() for output in operands.outputs]
