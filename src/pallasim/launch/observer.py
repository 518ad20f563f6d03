"""Whatever follows a launch without changing it."""

from collections.abc import Mapping

from pallasim.chips import Chip
from pallasim.findings import Finding
from pallasim.ir import Kernel
from pallasim.launch.executable import Executable
from pallasim.launch.options import Options
from pallasim.launch.watchdog import Watchdog
from pallasim.machine.machine import Machine
from pallasim.targets.target import Operands


class Observer:
    def __init__(self, chip: Chip, options: Options) -> None:
        self.watchdog = Watchdog()

    def refuse(self, kernel: Kernel) -> None: ...

    def begin(self, executable: Executable, devices: Mapping[int, Operands]) -> Executable:
        return executable

    def watch(self, machine: Machine) -> None:
        self.watchdog.watch(machine)

    def end(self, findings: list[Finding]) -> list[Finding]:
        return findings
