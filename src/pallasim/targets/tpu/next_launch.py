"""A neighbour that is a whole launch ahead.

Launches with one `collective_id` share their barrier semaphore. So a device that has finished one launch can send the
first signals of the next, and these can stand in for the signal of a device that has yet to arrive (`local_barrier`
in JAX's docs/pallas/tpu/distributed.md). When the next launch comes, the earlier one is run again with those signals
among the ones that could have served its waits.

The early device is taken to know only of the devices that signal its own barrier. On a ring of four it also hears of
the opposite device through a chain of waits, but the same kernel on a ring of five would race.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.ir import Kernel
from pallasim.machine.clocks import Clock
from pallasim.machine.machine import Machine, Settings
from pallasim.machine.proofs import Signal
from pallasim.targets.target import Job, Leftover, Operands
from pallasim.targets.tpu.cores import Core, Device
from pallasim.targets.tpu.sharing import sharing_of

_PREVIOUS, _CHECKED = "the last launch that communicated", "the pairs of kernels that have been run again"


@dataclass(frozen=True)
class _Ending:
    """A core that has finished, as a sender to one barrier semaphore whose waits its next signal could serve."""

    semaphore: Any  # its key
    slot: int
    clock: Clock


@dataclass(frozen=True)
class _Previous(Leftover):
    job: Job
    settings: Settings
    known: frozenset[object]  # the findings that it had by itself
    endings: dict[tuple[str, str], _Ending]  # by the names of the sender and the receiver


@dataclass(frozen=True)
class _Checked(Leftover):
    pairs: frozenset[tuple[Kernel, Kernel]]


def check_overlap(machine: Machine, job: Job, devices: list[Device], run: Callable[[Machine, Job], None]) -> None:
    """For a launch that has finished. `run` runs a launch without this check."""
    sharing = devices[0].sharing
    if sharing.lasting - {sharing.barrier} or (sharing.lasting and not job.kernel.communicates):
        # Waits for what earlier launches sent hold devices together too, in ways that one launch does not show.
        job.left[_PREVIOUS] = None
        return
    if len(devices) == 1 or not job.kernel.communicates:
        return
    previous, checked = job.inherited.get(_PREVIOUS), job.inherited.get(_CHECKED)
    pairs = checked.pairs if isinstance(checked, _Checked) else frozenset()
    if isinstance(previous, _Previous) and _can_overlap(previous.job.kernel, job.kernel, devices):
        pair = previous.job.kernel, job.kernel
        if pair not in pairs and not _run_again(machine, previous, devices, run):
            job.left[_CHECKED] = _Checked(None, pairs | {pair})
    job.left[_PREVIOUS] = _remembered(machine, job, devices)


def _can_overlap(earlier: Kernel, later: Kernel, devices: list[Device]) -> bool:
    return (
        earlier.program_key is later.program_key
        and earlier.surroundings.key in later.surroundings.follows
        and sharing_of(earlier).collective_id == devices[0].sharing.collective_id
    )


def _remembered(machine: Machine, job: Job, devices: list[Device]) -> _Previous | None:
    """Nothing is kept of a launch whose barrier holds anyway, as one among all devices or a double one does."""
    if all(len(device.greeted_by.keys() - {device.number}) == len(devices) - 1 for device in devices):
        return None
    endings = {}
    for device in devices:
        for sender, receiver, site, amount in device.first_signals:
            assert device.sharing.barrier
            semaphore = receiver.view_of(device.sharing.barrier).array.item()
            ending = _Ending(semaphore.key, sender.slot, _known_of_neighbours(sender))
            if semaphore.is_contested_by(_signal(sender.name, site, amount, ending)):
                endings[sender.name, receiver.name] = ending
    if not endings:
        return None
    operands = {  # XLA takes its buffers back
        number: Operands([*map(np.array, each.inputs)], [*map(np.empty_like, each.outputs)])
        for number, each in job.devices.items()
    }
    inherited = {key: each for key, each in job.inherited.items() if key != _PREVIOUS}
    known = frozenset(finding.identity for finding in machine.findings)
    return _Previous(None, replace(job, devices=operands, inherited=inherited), machine.settings, known, endings)


def _known_of_neighbours(core: Core) -> Clock:
    device = core.device
    cores = [each for number in (device.number, *device.greeted_by) for each in device.peers[number].cores.values()]
    return {each.slot: time for each in cores if (time := core.clock.get(each.slot, 0))}


def _signal(sender: str, site: Location, amount: int, ending: _Ending, delay: int = 0) -> Signal:
    signal = Signal(sender, site, amount, None)
    signal.slot, signal.time = ending.slot, ending.clock[ending.slot] + delay
    signal.clock = ending.clock | {signal.slot: signal.time}
    return signal


def _run_again(machine: Machine, previous: _Previous, devices: list[Device], run: Callable[..., None]) -> bool:
    """Reports the races that the first signals of `devices` bring to the previous launch, if there are any."""
    rivals = {key: list(signals) for key, signals in previous.settings.rivals.items()}
    sites = []
    for device in devices:
        for delay, (sender, receiver, site, amount) in enumerate(device.first_signals):
            if ending := previous.endings.get((sender.name, receiver.name)):
                rivals.setdefault(ending.semaphore, []).append(_signal(sender.name, site, amount, ending, delay))
                sites.append(site)
    if not sites:
        return False
    again = Machine(replace(previous.settings, rivals=rivals, visible=False))
    run(again, replace(previous.job, left={}))
    races = [each for each in again.findings if each.kind == "data-race" and each.identity not in previous.known]
    if races:
        machine.report(_launch_ahead(races[0], sites[0], machine.settings.chip_name))
    return bool(races)


def _launch_ahead(race: Finding, signal: Location, chip: str) -> Finding:
    return Finding(
        kind="data-race",
        code="neighbour-a-launch-ahead",
        message=f"a signal of the next launch can stand in for one of this barrier, and then {race.message}",
        locations=(*race.locations, signal.labelled("a device that has gone on to the next launch signals here")),
        notes=(
            f"on {chip}, unless XLA puts a collective of its own between the two launches",
            "`get_barrier_semaphore` lets kernels with one pattern share a `collective_id`, "
            "and JAX's guide adds a second barrier to them against this race",
        ),
        severity="warning",
        help="meet a second time, on a `REGULAR` semaphore, or give consecutive launches different `collective_id`s",
    )
