"""Vector clocks. A clock maps the slot of each thread that it has heard from to the last epoch heard of."""

from collections.abc import Iterable

Clock = dict[int, int]


def join(clock: Clock, other: Clock) -> None:
    known = clock.get
    for slot, time in other.items():
        if known(slot, 0) < time:
            clock[slot] = time


def common(clocks: Iterable[Clock | None]) -> Clock:
    """What all of the clocks know."""
    result: Clock | None = None
    for clock in clocks:
        if not clock:
            return {}
        result = clock if result is None else {s: min(time, clock[s]) for s, time in result.items() if s in clock}
        if not result:
            break
    return result or {}
