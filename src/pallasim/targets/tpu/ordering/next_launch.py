"""A neighbour that is a whole launch ahead.

Launches with one `collective_id` share their barrier semaphore. So a device that has finished one launch can send the
first signals of the next, and these can stand in for the signal of a device that has yet to arrive (`local_barrier`
in JAX's docs/pallas/tpu/distributed.md). When the next launch comes, the earlier one's log is analysed again with
those signals among the ones that could have served its waits.

The early device is taken to know only of the devices that signal its own barrier. On a ring of four it also hears of
the opposite device through a chain of waits, but the same kernel on a ring of five would race.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pallasim.findings import Finding, Location
from pallasim.ir import Kernel
from pallasim.ordering.clocks import Clock
from pallasim.ordering.proofs import Signal
from pallasim.ordering.threads import Analysis
from pallasim.targets.target import Job, Leftover
from pallasim.targets.tpu.handles import PREVIOUS_LAUNCH
from pallasim.targets.tpu.ordering.cores import ClockedCore, Device

_CHECKED = "the pairs of kernels that have been analysed together"


@dataclass(frozen=True)
class _Ending:
    """A core that has finished, as a sender to one barrier semaphore whose waits its next signal could serve."""

    semaphore: Any  # its key
    slot: int
    clock: Clock


@dataclass(frozen=True)
class _Previous(Leftover):
    is_transient = True

    layout: Any
    analyse_again: Callable[[dict[Any, list[Signal]]], list[Finding]]
    known: frozenset[object]  # the findings that it had by itself
    endings: dict[tuple[str, str], _Ending]  # by the names of the sender and the receiver


@dataclass(frozen=True)
class _Checked(Leftover):
    pairs: frozenset[tuple[Kernel, Kernel]]


def check_overlap(analysis: Analysis, job: Job, devices: list[Device]) -> None:
    """For a launch that has finished."""
    layout = devices[0].layout
    if layout.lasting - {layout.barrier} or (layout.lasting and not job.kernel.communicates):
        # Waits for what earlier launches sent hold devices together too, in ways that one launch does not show.
        job.left[PREVIOUS_LAUNCH] = None
        return
    if len(devices) == 1 or not job.kernel.communicates:
        return
    previous, checked = job.inherited.get(PREVIOUS_LAUNCH), job.inherited.get(_CHECKED)
    pairs = checked.pairs if isinstance(checked, _Checked) else frozenset()
    if isinstance(previous, _Previous) and _can_overlap(previous.layout, layout):
        pair = previous.layout.kernel, job.kernel
        if pair not in pairs and not _brings_races(analysis, previous, devices):
            job.left[_CHECKED] = _Checked(None, pairs | {pair})
    job.left[PREVIOUS_LAUNCH] = _remembered(analysis, job, devices)


def _can_overlap(earlier: Any, later: Any) -> bool:
    return (
        earlier.kernel.program_key is later.kernel.program_key
        and earlier.kernel.surroundings.key in later.kernel.surroundings.follows
        and earlier.collective_id == later.collective_id
    )


def _remembered(analysis: Analysis, job: Job, devices: list[Device]) -> _Previous | None:
    """Nothing is kept of a launch whose barrier holds anyway, as one among all devices or a double one does."""
    if all(len(device.greeted_by.keys() - {device.number}) == len(devices) - 1 for device in devices):
        return None
    endings = {}
    for device in devices:
        for sender, receiver, site, amount in device.first_signals:
            assert device.layout.barrier
            semaphore = receiver.view_of(device.layout.barrier).array.item()
            ending = _Ending(semaphore.key, sender.slot, _known_of_neighbours(sender))
            if semaphore.is_contested_by(_signal(sender.name, site, amount, ending)):
                endings[sender.name, receiver.name] = ending
    if not endings:
        return None
    assert job.analyse_again
    known = frozenset(finding.identity for finding in analysis.findings)
    return _Previous(None, job.layout, job.analyse_again, known, endings)


def _known_of_neighbours(core: ClockedCore) -> Clock:
    device = core.device
    cores = [each for number in (device.number, *device.greeted_by) for each in device.peers[number].cores.values()]
    return {each.slot: time for each in cores if (time := core.clock.get(each.slot, 0))}


def _signal(sender: str, site: Location, amount: int, ending: _Ending, delay: int = 0) -> Signal:
    signal = Signal(sender, site, amount, None)
    signal.slot, signal.time = ending.slot, ending.clock[ending.slot] + delay
    signal.clock = ending.clock | {signal.slot: signal.time}
    return signal


def _brings_races(analysis: Analysis, previous: _Previous, devices: list[Device]) -> bool:
    """Reports the races that the first signals of `devices` bring to the previous launch, if there are any."""
    late: dict[Any, list[Signal]] = {}
    sites = []
    for device in devices:
        for delay, (sender, receiver, site, amount) in enumerate(device.first_signals):
            if ending := previous.endings.get((sender.name, receiver.name)):
                late.setdefault(ending.semaphore, []).append(_signal(sender.name, site, amount, ending, delay))
                sites.append(site)
    if not sites:
        return False
    found = previous.analyse_again(late)
    races = [each for each in found if each.kind == "data-race" and each.identity not in previous.known]
    if races:
        analysis.report(_launch_ahead(races[0], sites[0], analysis.chip_name))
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
