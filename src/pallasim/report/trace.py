"""Timelines in the Trace Event format, which Perfetto opens.

A launch is a process, and each of its lanes a thread. One microsecond stands for one unit of logical time. The slices
of a track must nest, so work that overlaps in an engine is spread over several tracks.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from pallasim.events import Event, Timeline, fault_of
from pallasim.report.lanes import rows_of
from pallasim.report.reports import Report

Record = dict[str, Any]


def render_trace(report: Report) -> str:
    records: list[Record] = []
    flows = itertools.count(1)
    messages = {fault_of(each): f"{each.severity}[{each.code}]: {each.message}" for each in report.findings}
    timelines = [(launch, timeline) for launch in report.launches for timeline in launch.timelines]
    for process, (launch, timeline) in enumerate(timelines, 1):
        title = f"{launch.name} on {launch.device}, in logical order"
        if left_out := timeline.total - len(timeline.events):
            title += f" ({left_out:,} of {timeline.total:,} events left out)"
        records.append({"ph": "M", "pid": process, "name": "process_name", "args": {"name": title}})
        records += ({"pid": process, **record} for record in _records(timeline, flows, messages))
    other = {"time": "logical order, not duration", "findings": [*messages.values()], "ending": report.ending}
    return json.dumps({"traceEvents": records, "otherData": other}, separators=(",", ":"))


def _records(timeline: Timeline, flows: Iterator[int], messages: dict[object, str]) -> Iterator[Record]:
    rows = rows_of(timeline)
    places: dict[int, tuple[int, int, int]] = {}  # by event: its thread's track and its start and end there
    for track, row in enumerate(rows, 1):
        name = row.thread if row.engine is None else f"{row.thread}: {row.engine}"
        yield {"ph": "M", "tid": track, "name": "thread_name", "args": {"name": name}}
        yield {"ph": "M", "tid": track, "name": "thread_sort_index", "args": {"sort_index": track}}
        if row.engine is None:
            yield from ({"tid": track, **record} for record in _enclosing(row.boxes, 0))
        for event, end in row.boxes:
            places.setdefault(event.number, (track, event.start, end))
            yield {"tid": track, "cat": event.kind, **_slice(event.name, event.start, end), "args": _arguments(event)}
    for event in timeline.events:
        for cause in filter(places.__contains__, event.causes):
            flow = {"name": "signal", "cat": "signal", "id": next(flows)}
            yield {**flow, "ph": "s", "tid": places[cause][0], "ts": places[cause][1] + 0.5}
            yield {**flow, "ph": "f", "bp": "e", "tid": places[event.number][0], "ts": places[event.number][2] - 0.5}
    for fault, marks in timeline.marks.items():
        for mark in marks if fault in messages else ():
            track, start, _ = places[mark.event]
            instant = {"ph": "i", "s": "t", "tid": track, "ts": start + 0.25, "cat": "finding"}
            yield {**instant, "name": messages[fault], "args": {"here": mark.location.label}}


def _slice(name: str, start: int, end: int) -> Record:
    return {"ph": "X", "name": name, "ts": start, "dur": end - start}


def _arguments(event: Event) -> Record:
    arguments = {"detail": event.detail, "line": f"{event.site.file}:{event.site.line}"}
    return arguments if event.end is not None else {**arguments, "finished": False}


def _enclosing(boxes: Sequence[tuple[Event, int]], depth: int) -> Iterator[Record]:
    """The slices around a thread's events: the grid step, and inside it each level of `named_scope`."""

    def name_of(box: tuple[Event, int]) -> str:
        event = box[0]
        if depth:
            return next(iter(event.scope.split("/")[depth - 1 :]), "")
        return f"grid step {event.step}" if event.step else ""

    for name, group in itertools.groupby(boxes, name_of):
        inside = list(group)
        if name:
            yield {"cat": "scope" if depth else "step", **_slice(name, inside[0][0].start, inside[-1][1])}
        if name or not depth:
            yield from _enclosing(inside, depth + 1)
