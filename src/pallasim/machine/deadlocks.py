"""Describes threads that cannot proceed."""

from collections.abc import Sequence

from pallasim.findings import Finding, Location
from pallasim.machine.threads import Thread

_NAMES_SHOWN = 4


def _groups(threads: Sequence[Thread]) -> dict[Location, list[Thread]]:
    """Threads that wait at the same line for the same thing."""
    groups: dict[Location, list[Thread]] = {}
    for thread in threads:
        assert thread.waiting is not None
        groups.setdefault(thread.waiting.site.labelled(thread.waiting.describe()), []).append(thread)
    return groups


def waiting_table(threads: Sequence[Thread]) -> tuple[tuple[str, ...], ...]:
    rows = [("who", "line", "state")]
    for site, group in _groups(threads).items():
        names = "; ".join(thread.name for thread in group[:_NAMES_SHOWN])
        more = f"; and {len(group) - _NAMES_SHOWN} more" if len(group) > _NAMES_SHOWN else ""
        rows.append((names + more, str(site.line), site.label))
    return tuple(rows)


def deadlock(threads: Sequence[Thread], chip_name: str) -> Finding:
    sites = {(site.file, site.line): site for site in _groups(threads)}
    alone = len(threads) == 1
    return Finding(
        kind="deadlock",
        code="deadlock",
        message="this wait can never finish" if alone else f"{len(threads)} threads wait and none can proceed",
        locations=tuple(sites.values()),
        notes=(threads[0].machine.where(threads[0]) if alone else f"on {chip_name}",),
        table=() if alone else waiting_table(threads),
        help="each wait needs copies or signals of the same total size, on the same semaphore or barrier",
    )
