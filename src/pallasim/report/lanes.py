"""Lays a timeline out in rows: one for each thread, and as many for each of its engines as there is work in flight."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from pallasim.events import Event, Timeline

_ROWS_OF_AN_ENGINE = 8


@dataclass
class TimelineRow:
    thread: str
    engine: str | None
    boxes: list[tuple[Event, int]] = field(default_factory=list)  # each event with its end in this row


def rows_of(timeline: Timeline) -> list[TimelineRow]:
    """A copy is in two rows: its thread's, which issues it, and its engine's, until a wait has proved it done."""
    last = max((event.end or event.start + 1 for event in timeline.events), default=0) + 1
    own: dict[str, TimelineRow] = {}
    engines: dict[str, dict[str, list[TimelineRow]]] = defaultdict(lambda: defaultdict(list))
    for event in timeline.events:
        thread, engine, end = event.thread, event.engine, event.end or last
        row = own.get(thread) or own.setdefault(thread, TimelineRow(thread, None))
        if event.kind != "block":
            row.boxes.append((event, event.start + 1 if engine else end))
        if engine:
            _free_row(engines[thread][engine], event).boxes.append((event, end))
    return [
        row
        for thread in sorted(own, key=_natural)
        for row in (own[thread], *(row for _, rows in sorted(engines[thread].items()) for row in rows))
    ]


def _free_row(rows: list[TimelineRow], event: Event) -> TimelineRow:
    """With too much in flight, what started earliest is cut short."""
    for row in rows:
        if row.boxes[-1][1] <= event.start:
            return row
    if len(rows) < _ROWS_OF_AN_ENGINE or (oldest := min(rows, key=_latest_start)).boxes[-1][0].start == event.start:
        rows.append(TimelineRow(event.thread, event.engine))
        return rows[-1]
    oldest.boxes[-1] = oldest.boxes[-1][0], event.start
    return oldest


def _latest_start(row: TimelineRow) -> int:
    return row.boxes[-1][0].start


def _natural(name: str) -> list[object]:
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
