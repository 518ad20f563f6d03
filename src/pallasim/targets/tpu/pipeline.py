"""The pipeline of `pallas_call`: a grid of steps, with which the windows on its operands move."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pallasim.findings import Location
from pallasim.garbage import causes
from pallasim.garbage.trails import Cause
from pallasim.machine.buffers import Buffer
from pallasim.machine.views import View
from pallasim.targets.tpu.cores import Core, free
from pallasim.targets.tpu.matrix_units import check_drained
from pallasim.targets.tpu.transfers import Transfers
from pallasim.targets.tpu.windows import InputWindow, OutputWindow, Window


def _move(core: Core, site: Location, window: Window, *indices: int) -> View:
    if indices != window.indices:
        window.move(indices)
    return window.block


def _grid(core: Core, site: Location, *operands: Any, parallel: tuple[bool, ...]) -> Iterator[tuple[int, ...]]:
    """After the bounds come the windows, and then the scratch buffers."""
    bounds, state = operands[: len(parallel)], operands[len(parallel) :]
    windows = [each for each in state if isinstance(each, Window)]
    scratch = [each for each in state if not isinstance(each, Window)]
    aliased = _watch_aliases(core, windows)
    machine = core.machine
    axes = _share_of(core, bounds, parallel)
    machine.steps_in_all += math.prod(map(len, axes))
    if not core.machine.settings.isolate:
        parallel = (False,) * len(parallel)
    outer = [axis if flag else range(1) for axis, flag in zip(axes, parallel, strict=True)]
    machine.parallel_indices = math.prod(map(len, outer)) * len(core.device.cores)
    before = core.release() if any(parallel) else {}
    for number, fixed in enumerate(_product(outer)):
        if number:
            _hand_over(core, site, scratch)
            check_drained(core)
            core.units.clear()
            core.start_timeline(before)
        inner = [(index,) if flag else axis for index, axis, flag in zip(fixed, axes, parallel, strict=True)]
        for core.step in _product(inner):
            machine.steps_begun += 1
            yield core.step
            for transfers in aliased:
                transfers.next_step()
        for window in windows:
            window.leave()
        for transfers in aliased:
            transfers.drain()
    core.step = None


def _hand_over(core: Core, site: Location, scratch: list[View]) -> None:
    """To the next index of a parallel axis, which may run on another core."""
    used = [each.buffer for each in scratch if each.buffer.cause or each.buffer.was_written]
    free(core, site, *scratch)
    for buffer in used:
        buffer.cause = partial(_left_by_other_index, buffer, core.device.job.chip.cores)


def _left_by_other_index(buffer: Buffer, cores: int) -> Cause:
    return causes.other_index(buffer.name, cores, may_be_padding=buffer.was_written)


def _share_of(core: Core, bounds: tuple[int, ...], parallel: tuple[bool, ...]) -> list[range]:
    """Cores split the first parallel axis that divides evenly, or else the longest, as `emit_pipeline` does."""
    axes, cores = [*map(range, bounds)], len(core.device.cores)
    if cores > 1:
        choices = [axis for axis, flag in enumerate(parallel) if flag]
        split = next((axis for axis in choices if bounds[axis] % cores == 0), max(choices, key=bounds.__getitem__))
        share = -(-bounds[split] // cores)
        axes[split] = axes[split][core.indices[0] * share :][:share]
    return axes


def _watch_aliases(core: Core, windows: list[Window]) -> list[Transfers]:
    for window in windows:
        if window.aliased and window.allocation.copies > 1:
            window.transfers = core.transfers.setdefault(window.array.buffer, Transfers())
    return list(core.transfers.values())


def _product(axes: list[Any]) -> Iterator[tuple[int, ...]]:
    """Like `itertools.product`, which would hold a long axis in memory."""
    if all(len(axis) <= 4096 for axis in axes):
        return itertools.product(*axes)
    return ((first, *rest) for first in axes[0] for rest in _product(axes[1:]))


def _discard(core: Core, site: Location, view: View, source: View | None = None) -> None:
    view.buffer.mark_unwritten(view)
    if source is not None and source.size < view.size and isinstance(source.step, tuple):
        view.buffer.cause = partial(_past_the_end, source, view.shape)


def _past_the_end(part: View, block: tuple[int, ...]) -> Cause:
    """For the part of an array's last block that exists."""
    sizes = iter(block)
    spans = [(at.start, at.start + next(sizes, 0)) if isinstance(at, slice) else (0, 0) for at in part.step[:-1]]
    return causes.past_the_end(part.buffer.name, part.parent.shape, spans)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "input_window": InputWindow,
    "output_window": OutputWindow,
    "window_move": _move,
    "discard": _discard,
    "grid": _grid,
}
