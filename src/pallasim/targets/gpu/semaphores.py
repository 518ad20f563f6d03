"""Semaphores, which are counters in GMEM that start each launch at zero, unless they are its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.ir import Allocation, Kernel
from pallasim.machine.access import element
from pallasim.machine.buffers import Buffer
from pallasim.machine.semaphores import Semaphore
from pallasim.machine.views import View
from pallasim.targets.gpu.blocks import objects
from pallasim.targets.gpu.relays import RelayedClock
from pallasim.targets.gpu.threads import GpuThread

if TYPE_CHECKING:
    from pallasim.targets.gpu.grid import Device


class Counter(Semaphore):
    watched = False  # whether the kernel looks at the count without consuming it
    last_signal: tuple[GpuThread, Location] | None = None


def counters(device: int, allocation: Allocation, key: Any) -> Buffer:
    array = objects(allocation, lambda name: Counter(name, (device, key, name), counts_bytes=False))
    return Buffer(allocation.name, array, initialized=True, frozen=True, key=key)


def given_counters(kernel: Kernel, device: int, inputs: Sequence[np.ndarray]) -> dict[Allocation, Buffer]:
    """The operands that are semaphores. They hold their counts between launches, so they need not end at zero."""
    buffers: dict[Allocation, Buffer] = {}
    for position, (allocation, counts) in enumerate(zip(kernel.inputs, inputs, strict=True)):
        if allocation.type.holds != "data":
            buffer = buffers[allocation] = counters(device, allocation, allocation)
            for counter, count in zip(buffer.array.flat, counts.flat, strict=True):
                counter.value, counter.watched = int(count), True
            if position in kernel.aliases:
                buffers[kernel.outputs[kernel.aliases[position]]] = buffer
    return buffers


def finish(device: Device, outputs: Sequence[np.ndarray]) -> None:
    for allocation, output in zip(device.job.kernel.outputs, outputs, strict=True):
        if allocation.type.holds != "data":
            output.flat[:] = [counter.value for counter in device.operands[allocation].array.flat]
    for view in device.views.values():
        for counter in view.array.flat if view.dtype.hasobject and device.machine.finished else ():
            if counter.value and counter.last_signal and not counter.watched:
                thread, site = counter.last_signal
                device.machine.report(_left_nonzero(counter, site), thread)


def _left_nonzero(counter: Counter, site: Location) -> Finding:
    return Finding(
        kind="unbalanced-sync",
        code="semaphore-left-nonzero",
        message=f"`{counter.name}` still holds {counter.value} when the kernel ends",
        locations=(site.labelled(f"adds to {counter.name}"),),
        severity="warning",
        help="wait for every signal, or leave out those that nothing needs",
    )


def _signal(thread: GpuThread, site: Location, semaphore: View, amount: int, peer: None) -> None:
    counter = element(thread, site, semaphore)
    counter.last_signal = thread, site
    thread.unfenced_reads.clear()
    if isinstance(thread.clock, RelayedClock):
        thread.clock.relays.condense(thread.clock, kept={each.slot for each in thread.block.cluster.threads})
    counter.signal(thread, site, amount)


def _wait(thread: GpuThread, site: Location, semaphore: View, amount: int, decrement: bool) -> None:
    counter = element(thread, site, semaphore)
    counter.watched |= not decrement
    if counter.value < amount:
        thread.block.device.admit()
    counter.wait(thread, site, amount, decrement)


def _read(thread: GpuThread, site: Location, semaphore: View) -> int:
    counter = element(thread, site, semaphore)
    counter.watched = True
    thread.block.device.admit()
    return counter.read(thread, site)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "semaphore_signal": _signal,
    "semaphore_wait": _wait,
    "semaphore_read": _read,
}
