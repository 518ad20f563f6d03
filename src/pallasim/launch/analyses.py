"""Analyses the logs of one run: each distinct one once, and again for as long as more late signals turn up."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pallasim.findings import Finding, Location
from pallasim.launch.executable import Compiled
from pallasim.machine.log import Log
from pallasim.machine.machine import Halted, Machine
from pallasim.ordering.replay import Replay, StoredLog
from pallasim.ordering.threads import Analysis
from pallasim.targets.target import Job, Operands, Target

_VERDICTS_KEPT = 4096
LateSignals = dict[Any, list[Any]]


@dataclass
class Verdict:
    """On the log of the first group that had it."""

    group: int
    findings: list[Finding]
    needs_exact: set[Location]
    raced: set[str]
    halted: bool
    is_complete: bool  # false if the launch was stopped meanwhile

    @property
    def says_something(self) -> bool:
        return bool(self.findings or self.needs_exact or self.halted)


@dataclass(frozen=True)
class Reader:
    target: Target
    compiled: Compiled
    job: Job
    watch: Callable[[Analysis], None] | None = None
    is_stopped: Callable[[], object] = bool

    def replay(self, group: int, objects: list[Any], late_signals: LateSignals) -> Replay:
        analysis, variant = Analysis(self.job.chip.name, late_signals), self.job.variant
        analysis.isolate, analysis.exact = variant.isolate, variant.exact
        if self.watch:
            self.watch(analysis)
        return Replay(
            analysis, self.target.checker(analysis, self.job, group), self.compiled.records, objects, self.is_stopped
        )

    def findings_with(self, log: StoredLog, known: LateSignals, more: LateSignals) -> list[Finding]:
        replay = self.replay(0, log.objects, _joined(known, more))
        log.read_into(replay)
        replay.finish(True)
        return list(replay.analysis.findings)


class GroupLog(Log):
    """The log of one group, which is analysed as it grows once it is too long to be compared as a whole."""

    def __init__(self, reader: Reader, machine: Machine, group: int) -> None:
        super().__init__()
        self.group = group
        self._reader = reader
        self._machine = machine
        self._replay: Replay | None = None
        self._stored = StoredLog(self.objects)

    def consume(self) -> None:
        if self._read().halted:
            raise Halted

    def _read(self) -> Replay:
        self._replay = self._replay or self._reader.replay(self.group, self.objects, {})
        chunk = self.take()
        if not self._reader.job.variant.split and self._reader.job.layout.has_signals:
            self._stored.add(chunk)
        self._replay.read(chunk)
        return self._replay

    def digest(self) -> bytes | None:
        """Equal for logs with the same findings, if that can be told."""
        job = self._reader.job
        if self._replay or self.objects or job.variant.observed or not job.layout.is_self_contained:
            return None
        return hashlib.sha256(self.words).digest() + bytes(str([*job.devices]), "ascii")

    def verdict(self, finished: bool) -> Verdict:
        replay, reader, job = self._read(), self._reader, self._reader.job
        while replay.analysis.new_late_signals and not self._machine.stop:
            late_signals = _joined(replay.analysis.late_signals, replay.analysis.new_late_signals)
            replay.finish(False)
            replay = reader.replay(self.group, self.objects, late_signals)
            self._stored.read_into(replay)
        analysis = replay.analysis
        if not job.layout.is_self_contained:
            # It may be kept for the next launch, so it holds none of XLA's buffers.
            later = replace(job, devices=dict.fromkeys(job.devices, Operands((), ())), left={}, analyse_again=None)
            later.inherited = {key: each for key, each in job.inherited.items() if not each.is_transient}
            job.analyse_again = partial(
                replace(reader, job=later, watch=None, is_stopped=bool).findings_with,
                self._stored,
                analysis.late_signals,
            )
        replay.finish(finished)
        found, is_complete = list(analysis.findings), not self._machine.stop
        return Verdict(self.group, found, analysis.needs_exact, analysis.raced, replay.halted, is_complete)


class Verdicts:
    def __init__(self, compiled: Compiled) -> None:
        self._known: dict[bytes, Verdict] = compiled.verdicts
        self._found: dict[object, tuple[Verdict, int]] = {}  # in this run, with the number of groups

    def judge(self, log: GroupLog, finished: bool) -> Verdict | None:
        """None if there is nothing to say."""
        digest = log.digest() if finished else None
        verdict, times = self._found.get(digest or log.group, (None, 0))
        # Findings name the first thread that met them, whichever group has happened to end first.
        if not verdict or verdict.group > log.group:
            verdict = self._known.get(digest) if digest else None
            if not verdict or (verdict.says_something and verdict.group != log.group):
                verdict = log.verdict(finished)
                if len(self._known) >= _VERDICTS_KEPT:
                    self._known.clear()
                if digest and verdict.is_complete:
                    self._known[digest] = verdict
        if not verdict.says_something:
            return None
        self._found[digest or log.group] = verdict, times + 1
        return verdict

    def in_order(self) -> list[tuple[Verdict, int]]:
        return sorted(self._found.values(), key=lambda each: each[0].group)


def _joined(first: LateSignals, second: LateSignals) -> LateSignals:
    return first | {key: [*first.get(key, ()), *signals] for key, signals in second.items()}
