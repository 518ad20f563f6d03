"""Semaphores that outlive a launch: its operands, and the barrier semaphore.

To XLA a semaphore is an int32, which it may copy or move. Here that int32 is a handle, under which the count is kept
between launches.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pallasim.findings import Location
from pallasim.ir import Allocation
from pallasim.targets.target import Job, Leftover

PREVIOUS_LAUNCH = "the last launch that communicated"
_NEXT_HANDLE = "the next handle"
_HANDLES = 1 << 31


@dataclass(frozen=True)
class Count(Leftover):
    value: int
    signals: list[tuple[str, Location, int, Any]]  # sender, line, amount, and what a copy touches


@dataclass(frozen=True)
class _NextHandle(Leftover):
    number: int


def assign_handles(job: Job) -> None:
    kernel, last = job.kernel, job.inherited.get(_NEXT_HANDLE)
    handle, sources = last.number if isinstance(last, _NextHandle) else 1, kernel.alias_sources
    for position, output in enumerate(kernel.outputs):
        if output in job.layout.lasting:
            size = math.prod(output.type.shape)
            fresh = np.arange(handle, handle + size).reshape(output.type.shape) % _HANDLES
            for operands in job.devices.values():
                operands.outputs[position][...] = operands.inputs[sources[position]] if position in sources else fresh
            handle += size
            job.left[_NEXT_HANDLE] = _NextHandle(None, handle)


def lasting_semaphores(job: Job, device: int) -> Iterator[tuple[Allocation, list[Any]]]:
    """Each allocation once, with what later launches will call its elements."""
    kernel, layout, operands = job.kernel, job.layout, job.devices[device]
    aliases = {kernel.outputs[output] for output in kernel.aliases.values()}
    # A log that is analysed again for the next launch has no operands, and none of its semaphores was one.
    arrays = zip((*kernel.inputs, *kernel.outputs), (*operands.inputs, *operands.outputs), strict=False)
    for allocation, handles in arrays:
        if allocation in layout.lasting and allocation not in aliases:
            yield allocation, handles.ravel().tolist()
    if layout.barrier:
        yield layout.barrier, [("barrier", layout.collective_id)]
