"""Semaphores, which are counters in GMEM. All but a launch's operands and its barrier semaphores start at zero."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class RemoteSignal:
    sender: int  # the device
    site: Location
    heard_from: frozenset[int]  # the devices that its thread knew to have entered the kernel


class Counter(Semaphore):
    watched = False  # whether the kernel looks at the count without consuming it
    last_signal: Location | None = None
    unacquired: Location | None = None  # a signal from another device that no wait with the system's scope has seen

    def __init__(self, name: str, device: int, key: Any) -> None:
        super().__init__(name, (device, key, name), counts_bytes=False)
        self.device = device
        self.senders: dict[int, RemoteSignal] = {}  # the first signal from each other device


def counters(device: int, allocation: Allocation, key: Any) -> Buffer:
    array = objects(allocation, lambda name: Counter(name, device, key))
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
    for key, view in device.views.items():
        ends = view.dtype.hasobject and device.machine.finished and key != (device.plan.barrier_semaphores, None)
        for counter in view.array.flat if ends else ():
            if counter.value and counter.last_signal and not counter.watched:
                device.machine.report(left_nonzero(device, counter, counter.last_signal, "the kernel"))


def left_nonzero(device: Device, counter: Counter, site: Location, ending: str) -> Finding:
    return Finding(
        kind="unbalanced-sync",
        code="semaphore-left-nonzero",
        message=f"`{counter.name}` still holds {counter.value} when {ending} ends",
        notes=(f"on {device.job.chip.name}, device {device.number}",),
        locations=(site.labelled(f"adds to {counter.name}"),),
        severity="warning",
        help="wait for every signal, or leave out those that nothing needs",
    )


def _signal(thread: GpuThread, site: Location, semaphore: View, amount: int, peer: None) -> None:
    counter = element(thread, site, semaphore)
    counter.last_signal, device = site, thread.block.device
    if counter.device != device.number:
        counter.unacquired = site
        if device.number not in counter.senders:
            counter.senders[device.number] = RemoteSignal(device.number, site, device.known_to_have_entered(thread))
    if device.gmem_stores:
        device.gmem_stores.signals.add(thread)
    thread.unfenced_reads.clear()
    if isinstance(thread.clock, RelayedClock):
        thread.clock.relays.condense(thread.clock, kept={each.slot for each in thread.block.cluster.threads})
    counter.signal(thread, site, amount)


def _wait(thread: GpuThread, site: Location, semaphore: View, amount: int, decrement: bool, local: bool) -> None:
    counter = element(thread, site, semaphore)
    counter.watched |= not decrement
    if counter.value < amount:
        thread.block.device.admit()
    counter.wait(thread, site, amount, decrement)
    if not local:
        counter.unacquired = None
    elif counter.unacquired:
        thread.machine.report(_scope_too_narrow(counter, site), thread)


def _scope_too_narrow(counter: Counter, site: Location) -> Finding:
    """A release and an acquire order memory only if each scope holds the other thread (PTX ISA, "Morally strong")."""
    assert counter.unacquired
    return Finding(
        kind="missing-fence",
        code="semaphore-scope-too-narrow",
        message=f"a wait with `memory_scope='gpu'` can take a signal that another GPU sends to `{counter.name}`",
        locations=(site.labelled("orders this GPU's accesses only"), counter.unacquired.labelled("signals remotely")),
        help="leave out `memory_scope`, which is then `'sys'`",
    )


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
