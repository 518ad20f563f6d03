"""Describes threads that cannot proceed."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from pallasim.findings import Finding, Location
from pallasim.machine.threads import Thread
from pallasim.machine.wait_graph import awaited_signals, cycle_in, semaphore_awaited_by

_SHOWN = 4  # names in a row, and runs of numbers in a name
_LONGEST_CYCLE_SHOWN = 8
_DEVICE = re.compile(r"device (\d+)(.*)")


def _numbers(numbers: Iterable[int]) -> str:
    """As in "0-3, 7"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_SHOWN]]
    rest = sum(map(len, runs[_SHOWN:]))
    return ", ".join(shown) + (f" and {rest} more" if rest else "")


def _names(threads: Iterable[Thread]) -> str:
    """The same thread of several devices is named once."""
    devices: dict[str, list[int]] = {}
    names = []
    for thread in dict.fromkeys(threads):
        if match := _DEVICE.fullmatch(thread.name):
            devices.setdefault(match[2], []).append(int(match[1]))
        else:
            names.append(thread.name)
    names += [f"device{'s' * (len(each) > 1)} {_numbers(each)}{rest}" for rest, each in devices.items()]
    return "; ".join(names[:_SHOWN]) + (f"; and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")


def _groups(threads: Sequence[Thread]) -> dict[Location, list[Thread]]:
    """Threads that wait at the same line for the same thing."""
    groups: dict[Location, list[Thread]] = {}
    for thread in threads:
        assert thread.waiting is not None
        groups.setdefault(thread.waiting.site.labelled(thread.waiting.describe()), []).append(thread)
    return groups


def waiting_table(threads: Sequence[Thread]) -> tuple[tuple[str, ...], ...]:
    rows = [(_names(group), str(site.line), site.label) for site, group in _groups(threads).items()]
    return (("who", "line", "state"), *rows)


def _partial_signals(threads: Sequence[Thread]) -> list[Location]:
    """What did arrive, where that is less than a wait needs."""
    return [
        signal.site.labelled(f"adds only {semaphore.quantity(signal.amount)} ({signal.sender})")
        for semaphore in filter(None, map(semaphore_awaited_by, threads))
        for signal in semaphore.unconsumed()[-_SHOWN:]
    ]


def _describe_cycle(cycle: list[Thread]) -> str:
    names = [f"({thread.name})" for thread in cycle]
    if len(names) > _LONGEST_CYCLE_SHOWN:
        names[3:-1] = [f"... {len(names) - 4} more"]
    return f"a cycle, in which each waits for the next: {' → '.join([*names, names[0]])}"


def deadlock(threads: Sequence[Thread], chip_name: str) -> Finding:
    """The threads are not fit to be looked at afterwards."""
    alone = len(threads) == 1
    locations = [*_groups(threads), *_partial_signals(threads)]
    notes = [threads[0].machine.where(threads[0]) if alone else f"on {chip_name}"]
    table = () if alone else waiting_table(threads)
    if not alone and any(map(semaphore_awaited_by, threads)):
        signals = awaited_signals(threads)
        senders: dict[Location, list[Thread]] = {}
        for waiter, (sender, site) in signals.items():
            waiter.needs = sender
            senders.setdefault(site, []).append(sender)
        locations += [site.labelled(f"would signal, but is not reached ({_names(by)})") for site, by in senders.items()]
        if cycle := cycle_in({thread: sender for thread, (sender, _) in signals.items()}):
            notes.append(_describe_cycle(cycle))
    first_at_line = {(site.file, site.line): site for site in reversed(locations)}
    return Finding(
        kind="deadlock",
        code="deadlock",
        message="this wait can never finish" if alone else f"{len(threads)} threads wait and none can proceed",
        locations=tuple(site for site in dict.fromkeys(locations) if first_at_line[site.file, site.line] is site),
        notes=tuple(notes),
        table=table,
        help="each wait needs copies or signals of the same total size, on the same semaphore or barrier",
    )
