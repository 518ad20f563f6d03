"""A kernel, compiled for a chip."""

from collections.abc import Callable
from functools import cache, cached_property, partial

from pallasim.chips import Chip
from pallasim.codegen.program import compile_program
from pallasim.findings import Finding
from pallasim.ir import Kernel
from pallasim.launch.nan_flow import stays_nan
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
        last = max((axis for axis, flag in enumerate(flags) if flag), default=0)
        self.parallel_axes_lead = all(flags[axis] or grid.operands[axis].constant == 1 for axis in range(last) if grid)
        # A core of its own fetches a block afresh, where one core would keep what the kernel wrote to it.
        fetched = {op.attributes["allocation"] for op in kernel.walk() if op.name == "input_window"}
        self.changes_input_blocks = not fetched.isdisjoint(kernel.written)
        self.garbage_stays_nan = cache(partial(stays_nan, kernel))

    @cached_property
    def programs(self) -> list[Callable[..., None]]:
        return [compile_program(self.kernel, program, self.target.operations) for program in self.kernel.programs]
