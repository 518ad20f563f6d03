"""Reads a log, record by record, into an analysis."""

import time
import zlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from pallasim.findings import Finding, Location
from pallasim.machine.machine import Halted
from pallasim.ordering.deadlocks import Deadlock, waiting_table
from pallasim.ordering.threads import Analysis, ClockedThread

_WORDS_BETWEEN_POLLS = 1024
_PATIENCE = 2.0  # seconds


class RecordType(Protocol):
    """Of the records that one place in a program writes."""

    @property
    def size(self) -> int: ...

    @property
    def replay(self) -> Callable[..., Any]:
        """Takes the thread and the record's words after the first."""


class Checker(Protocol):
    """A target's side of an analysis."""

    def thread(self, number: int) -> ClockedThread: ...

    def finish(self, finished: bool) -> None: ...


@dataclass(frozen=True)
class _Builtin:
    size: int
    replay: Callable[..., Any]


class Replay:
    def __init__(
        self,
        analysis: Analysis,
        checker: Checker,
        types: Sequence[RecordType],
        objects: list[Any],
        is_stopped: Callable[[], object],
    ) -> None:
        self._is_stopped = is_stopped
        self._gives_up_at: float | None = None
        self.analysis = analysis
        self.halted = False
        self._checker = checker
        self._thread: Any = None
        self._deadlock: Deadlock | None = None
        analysis.objects = self._objects = objects
        # In the order of their numbers in machine/log.py.
        takes_one = [self._switch, self._finding, self._garbage, self._changed]
        own = [*(_Builtin(2, each) for each in takes_one), _Builtin(1, self._stopped), _Builtin(1, self._deadlocked)]
        self._types: list[RecordType] = [*own, _Builtin(2, self._interrupted), *types]

    def read(self, chunk: array) -> None:
        words, types, at = chunk.tolist(), self._types, 0
        try:
            while at < len(words) and not self.halted:
                self._check_time()
                end = min(at + _WORDS_BETWEEN_POLLS, len(words))
                while at < end:
                    type = types[words[at]]
                    following = at + type.size
                    type.replay(self._thread, *words[at + 1 : following])
                    at = following
        except Halted:
            self.halted = True
            if not self.analysis.stopped and self._thread and self._thread.waiting and not self._is_stopped():
                self._deadlocked(self._thread, only=[self._thread])

    def _check_time(self) -> None:
        """The end of a log that was cut short says where the launch was, so it is worth a little patience."""
        if self._is_stopped():
            self._gives_up_at = self._gives_up_at or time.monotonic() + _PATIENCE
            if time.monotonic() > self._gives_up_at:
                raise Halted

    def finish(self, finished: bool) -> None:
        self.analysis.muted = False
        if self._deadlock:
            self.analysis.report(self._deadlock.finding())
        self._checker.finish(finished and not self.halted)
        self._types.clear()

    def _switch(self, _: Any, number: int) -> None:
        self._thread = self.analysis.threads.get(number) or self._checker.thread(number)

    def _finding(self, thread: ClockedThread, kept: int) -> None:
        """Execution has put it into words and counts it. Here it only gets its place among the others."""
        finding = replace(self._objects[kept], count=0)
        self.analysis.findings.add(finding)
        for listener in self.analysis.listeners:
            listener(finding, thread)

    def _garbage(self, thread: ClockedThread, kept: int) -> None:
        for listener in self.analysis.on_garbage:
            listener(self._objects[kept], thread)

    def _changed(self, thread: ClockedThread, kept: int) -> None:
        thread.changed = self._objects[kept]

    def _stopped(self, _: Any) -> None:
        self.analysis.stopped = True

    def _waiting(self) -> list[ClockedThread]:
        waiting = [thread for _, thread in sorted(self.analysis.threads.items()) if thread.waiting]
        for thread in waiting:
            assert thread.waiting
            self.analysis.stuck[thread] = thread.event, thread.waiting.site.labelled(thread.waiting.describe())
        return waiting

    def _deadlocked(self, _: Any, only: list[ClockedThread] | None = None) -> None:
        analysis, waiting = self.analysis, self._waiting()
        self._deadlock = Deadlock(only or waiting, analysis.chip_name)
        for listener in analysis.on_deadlock:
            listener()
        analysis.muted, analysis.recorder = True, None

    def _interrupted(self, thread: ClockedThread, kept: int) -> None:
        if self._deadlock:
            raise Halted
        reason, site, thread.step = self._objects[kept]
        self.analysis.halt(_timeout(reason, site, self._waiting()), thread)


def _timeout(reason: str, site: Location, waiting: Sequence[ClockedThread]) -> Finding:
    return Finding(
        kind="timeout",
        code="timeout",
        message=f"the launch {reason}",
        locations=(site.labelled("was running here"),),
        help="check the loop's bounds or condition; if it is only long, try smaller inputs or allow it more time",
        table=waiting_table(waiting) if waiting else (),
    )


class StoredLog:
    """The chunks of a log that may have to be read again."""

    def __init__(self, objects: list[Any]) -> None:
        self.objects = objects
        self._older: list[bytes] = []
        self._latest: array | None = None

    def add(self, chunk: array) -> None:
        if self._latest is not None:
            self._older.append(zlib.compress(self._latest, 1))
        self._latest = chunk

    def read_into(self, replay: Replay) -> None:
        for packed in self._older:
            replay.read(array("q", zlib.decompress(packed)))
        if self._latest:
            replay.read(self._latest)
