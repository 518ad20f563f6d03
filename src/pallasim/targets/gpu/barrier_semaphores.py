"""The barrier semaphores, which all launches with one `collective_id` share.

XLA zeroes them before each call of a program, and not between its launches (the docstring of
`plgpu.get_barrier_semaphore`).
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pallasim.findings import Finding, Location
from pallasim.targets.gpu.scopes import in_gmem
from pallasim.targets.gpu.semaphores import Counter, RemoteSignal, left_nonzero
from pallasim.targets.target import Job, Leftover

if TYPE_CHECKING:
    from pallasim.targets.gpu.grid import Device


@dataclass(frozen=True)
class _State(Leftover):
    """One device's, after a launch. Semaphores go by their index and devices by their number."""

    call: object
    counts: dict[int, tuple[int, Location | None]]  # with the latest signal, if nothing looks at the count
    senders: dict[int, dict[int, RemoteSignal]]
    heard_from: frozenset[int]
    shares_data: bool


def _key(job: Job, number: int) -> tuple[object, ...]:
    return "barrier semaphores", job.kernel.options["collective_id"], job.kernel.mesh.size, number


def _counters(device: Device) -> list[Counter]:
    return list(in_gmem(device, (device.plan.barrier_semaphores, None)).array.flat)


def _inherited(job: Job, number: int) -> _State | None:
    state = job.inherited.get(_key(job, number))
    return state if isinstance(state, _State) and state.call is job.kernel.current_call() else None


def restore(device: Device) -> None:
    counters = _counters(device)
    if state := _inherited(device.job, device.number):
        for index, (value, site) in state.counts.items():
            counters[index].value, counters[index].last_signal = value, site
    elif (stale := device.job.inherited.get(_key(device.job, device.number))) and stale.finding:
        device.machine.report(stale.finding)


def save(device: Device) -> None:
    """A launch that failed leaves them zero, so that it cannot affect the next."""
    job, counters = device.job, dict(enumerate(_counters(device)))
    job.left[_key(job, device.number)] = None
    if not device.machine.finished:
        return
    senders = {index: each.senders for index, each in counters.items() if each.senders}
    if earlier := _inherited(job, device.number):
        for fault in (*_other_devices(job, earlier, senders), *_launches_ahead(device, earlier, senders)):
            device.machine.report(fault)
    counts = {i: (each.value, None if each.watched else each.last_signal) for i, each in counters.items() if each.value}
    unneeded = (
        left_nonzero(device, counters[index], site, "the program") for index, (_, site) in counts.items() if site
    )
    finding = next(unneeded, None)
    job.left[_key(job, device.number)] = _State(
        finding, job.kernel.current_call(), counts, senders, frozenset(device.heard_from), device.plan.shares_data
    )


Senders = Mapping[int, Mapping[int, RemoteSignal]]


def _other_devices(job: Job, earlier: _State, senders: Senders) -> Iterator[Finding]:
    """The docstring of `CompilerParams` wants another `collective_id` for another set of devices."""
    before = {number: signal for each in earlier.senders.values() for number, signal in each.items()}
    for number, signal in (pair for each in senders.values() for pair in each.items()):
        if before and number not in before:
            help = "give each pattern of communication a `collective_id` of its own"
            yield _shared(job, "meet different devices", signal, before[min(before)], help)


def _launches_ahead(device: Device, earlier: _State, senders: Senders) -> Iterator[Finding]:
    """A device that finished the last launch without hearing from another can signal before that one has."""
    job = device.job
    if not (device.plan.skips_device_barrier and earlier.shares_data):
        return
    for index, before in earlier.senders.items():
        for number, signal in senders.get(index, {}).items():
            state = _inherited(job, number)
            known = signal.heard_from | (state.heard_from if state else set(before))
            if number in before and device.number not in signal.heard_from and (slower := before.keys() - known):
                help = "use a semaphore of the array for each sender, or alternate between two `collective_id`s"
                yield _shared(job, "can take each other's signals", signal, before[min(slower)], help)


def _shared(job: Job, fault: str, early: RemoteSignal, expected: RemoteSignal, help: str) -> Finding:
    return Finding(
        kind="data-race",
        code="collective-id-shared",
        message=f"two launches with collective_id={job.kernel.options['collective_id']} {fault}",
        locations=(
            early.site.labelled(f"device {early.sender} signals here"),
            expected.site.labelled(f"the launch before can take it for this signal of device {expected.sender}"),
        ),
        notes=(f"on {job.chip.name}, unless a barrier between the two launches holds the devices together",),
        severity="warning",
        help=help,
    )
