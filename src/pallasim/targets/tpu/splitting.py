"""Which axes of a grid are worth sharing out among the host's cores.

Besides those that are declared parallel, these are the leading axes along which every output moves. That is a guess: a
run that then reads what an earlier index left, or writes an element twice, is given up for one in order.
"""

import math

from pallasim.ir import Kernel, Op

_GROUPS_FOR_A_THREAD = 8  # so that all finish together, also where indices differ in their work
_LEAST_WORK = 1 << 22  # elements; about a millisecond
# The effects that leave nothing in a core but its buffers.
_STATELESS = frozenset(
    ["alloc", "free", "load", "store", "for", "while", "switch", "grid", "multiple_of", "assert", "checked_choice"]
) | {"input_window", "output_window", "window_move"}


class GridSplit:
    def __init__(self, kernel: Kernel, grid: Op) -> None:
        declared, [body] = grid.attributes["parallel"], grid.regions
        sizes = [bound.constant for bound in grid.operands[: len(declared)]]
        last = max((axis for axis, flag in enumerate(declared) if flag), default=0)
        # Whether running the parallel indices one after another keeps the order of the steps.
        self.parallel_axes_lead = all(declared[axis] or sizes[axis] == 1 for axis in range(last))
        fetched = {op.attributes["allocation"] for op in kernel.walk() if op.name == "input_window"}
        self.changes_input_blocks = not fetched.isdisjoint(kernel.written)
        self.axes = declared if self.parallel_axes_lead else (False,) * len(declared)
        if not any(declared) and all(op.signature.removable or op.name in _STATELESS for op in kernel.walk()):
            moves = [op for op in body.ops if op.name == "window_move" and op.operands[0].roots.isdisjoint(fetched)]
            moving = [
                size == 1 or all(index in op.operands for op in moves)
                for index, size in zip(body.arguments, sizes, strict=True)
            ]
            self.axes = tuple(bool(moves) and all(moving[: axis + 1]) for axis in range(len(sizes)))
        self._indices = math.prod(size or 1 << 10 for size, flag in zip(sizes, self.axes, strict=True) if flag)
        step = sum(
            math.prod(each or 1 for each in value.type.shape)
            for op in body.walk()
            for value in op.results
            if op.signature.effect != "view"
        )
        self._work = step * math.prod(size or 16 for size in sizes)

    def groups(self, threads: int) -> int:
        if threads == 1 or self._work < _LEAST_WORK or self.changes_input_blocks:
            return 1
        return min(self._indices, threads * _GROUPS_FOR_A_THREAD)
