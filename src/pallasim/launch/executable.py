"""A kernel, compiled for a chip."""

from collections.abc import Callable

from pallasim.chips import Chip
from pallasim.codegen.program import Operations, compile_program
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
        last = max((axis for axis, flag in enumerate(flags) if flag), default=0)
        self.parallel_axes_lead = all(flags[axis] or grid.operands[axis].constant == 1 for axis in range(last) if grid)
        # A core of its own fetches a block afresh, where one core would keep what the kernel wrote to it.
        fetched = {op.attributes["allocation"] for op in kernel.walk() if op.name == "input_window"}
        self.changes_input_blocks = not fetched.isdisjoint(kernel.written)
        self._programs: dict[bool, list[Callable[..., None]]] = {}

    def programs(self, inputs_hold_garbage: bool) -> list[Callable[..., None]]:
        if inputs_hold_garbage not in self._programs:
            kernel, operations = self._to_compile()
            compiled = [compile_program(kernel, each, operations, inputs_hold_garbage) for each in kernel.programs]
            self._programs[inputs_hold_garbage] = compiled
        return self._programs[inputs_hold_garbage]

    def _to_compile(self) -> tuple[Kernel, Operations]:
        return self.kernel, self.target.operations
