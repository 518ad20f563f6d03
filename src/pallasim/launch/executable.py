"""A kernel, compiled for a chip."""

import math
from collections.abc import Callable
from functools import cached_property

from pallasim.chips import Chip
from pallasim.codegen.program import compile_program
from pallasim.findings import Finding
from pallasim.ir import Kernel
from pallasim.targets import target_named


class Executable:
    def __init__(self, kernel: Kernel, chip: Chip, findings: list[Finding]) -> None:
        self.kernel = kernel
        self.chip = chip
        self.findings = findings  # those that need no run
        self.target = target_named(kernel.target)
        grid = next((op for op in kernel.walk() if op.name == "grid"), None)
        flags = grid.attributes["parallel"] if grid and "peer" not in kernel.operations else ()
        self.has_parallel_axes = any(flags)
        # Whether running the parallel indices one after another keeps the order of the steps.
        before_last = (
            zip(flags[: len(flags) - flags[::-1].index(True)], grid.operands, strict=False)
            if grid and any(flags)
            else ()
        )
        self.parallel_axes_lead = math.prod(bound.constant or 2 for flag, bound in before_last if not flag) == 1

    @cached_property
    def programs(self) -> list[Callable[..., None]]:
        return [compile_program(self.kernel, program, self.target.operations) for program in self.kernel.programs]
