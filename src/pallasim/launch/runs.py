"""Runs a launch once, and again as often as its semaphores turn out to have been contested."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pallasim.findings import Finding
from pallasim.launch.executable import Executable
from pallasim.machine.garbage import Diverged, Exhausted, Garbage
from pallasim.machine.machine import Halted, Machine, Settings
from pallasim.subnormals import subnormals
from pallasim.targets.target import Job, Leftover, Operands

# A wait that proves less leaves more signals unordered, which can contest further waits.
_REPLAYS = 6


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    left_unwritten: bool = False
    finished: bool = True
    read_whole_garbage: bool = False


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

    def run(self, settings: Settings, devices: Mapping[int, Operands] | None = None, watched: bool = True) -> Machine:
        executable = self.executable
        machine = Machine(settings)
        if watched:
            self._watch(machine)
        with subnormals(flushed=executable.chip.platform == "tpu"):
            job = Job(executable.kernel, executable.chip, executable.programs, devices or self.devices, self._inherited)
            executable.target.run(machine, job)
        if devices is None:
            self.left = job.left
        return machine

    def run_with_rivals(self, settings: Settings) -> Machine:
        machine = self._run_first(settings)
        for _ in range(_REPLAYS):
            if machine.stop or not machine.new_rivals:
                break
            rivals = settings.rivals | {
                key: [*settings.rivals.get(key, ()), *signals] for key, signals in machine.new_rivals.items()
            }
            settings = replace(settings, rivals=rivals, visible=False, garbage=Garbage())
            machine = self._run_first(settings)
        return machine

    def _run_first(self, settings: Settings) -> Machine:
        def stop_if_garbage_decided(garbage: Garbage) -> None:
            """A loop that counts from garbage would last until the time limit, so try other garbage now."""
            garbage.cut_short = True
            try:
                self.run(
                    replace(settings, garbage=Garbage(1, first=garbage), visible=False), self.spare_operands(), False
                )
            except Diverged:
                raise Halted from None
            except Exhausted:
                pass
            garbage.cut_short = False

        settings.garbage.on_doubt = stop_if_garbage_decided
        return self.run(settings)

    def spare_operands(self) -> dict[int, Operands]:
        """The same inputs, with outputs of their own."""
        return {
            n: Operands(each.inputs, [np.empty_like(out) for out in each.outputs]) for n, each in self.devices.items()
        }


def outputs_of(devices: Mapping[int, Operands]) -> list[np.ndarray]:
    return [output for operands in devices.values() for output in operands.outputs]
