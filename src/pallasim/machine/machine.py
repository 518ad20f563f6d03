"""One run of one launch: its threads and its findings."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from pallasim.findings import Finding, FindingSet, Location
from pallasim.garbage.trails import Trails
from pallasim.machine.deadlocks import deadlock, waiting_table
from pallasim.machine.garbage import Garbage
from pallasim.machine.threads import Scheduler, Thread


class Halted(Exception):
    """The run cannot go on. The reason is among the findings."""


@dataclass
class Settings:
    """Runs with equal settings and inputs are identical."""

    chip_name: str = ""
    seed: int = 0
    trails: Trails = field(default_factory=Trails)
    visible: bool = True  # of all the runs of one launch, only the first prints
    isolate: bool = False  # whether each index of a parallel axis gets a core of its own
    rivals: dict[Any, list[Any]] = field(default_factory=dict)  # see `Semaphore`


class Machine:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.garbage = Garbage(settings.trails)
        self.scheduler = Scheduler(settings.seed)
        self.findings = FindingSet()
        self.new_slot = itertools.count().__next__
        self.new_rivals: dict[Any, list[Any]] = {}
        self.stop: str | None = None  # another thread sets the reason; loops look at it
        self.finished = False
        self.steps_begun = self.steps_in_all = 0  # of the grids that have started, for a progress bar
        self.parallel_indices = 1  # how many cores the grid keeps busy, if each index has its own
        self.tags_prints = False
        self.recorder: Any = None  # if a timeline is wanted: see recorder.py
        self.racing: tuple[Any, ...] = ()  # the accesses of the latest race, in the order of its locations
        self.stuck: dict[Thread, tuple[Any, Location]] = {}  # each waiting thread's event and state, if it ends early
        self.listeners: list[Callable[[Finding, Thread | None], None]] = []
        self.on_deadlock: list[Callable[[], None]] = []  # called before the search for a cycle spoils the state

    def run(self) -> None:
        try:
            self.scheduler.run()
            if self.scheduler.alive:
                self._report_deadlock()
            else:
                self.finished = True
        except Halted:
            pass
        finally:
            self.scheduler.abandon()

    def _report_deadlock(self) -> None:
        self._note_stuck()
        for listener in self.on_deadlock:
            listener()
        # Describing it lets the threads run on, which nobody must see.
        listeners, self.listeners, self.recorder, self.scheduler.on_wake = self.listeners, [], None, None
        finding = deadlock(list(self.scheduler.alive), self.settings.chip_name)
        self.listeners = listeners
        self.report(finding)

    def _note_stuck(self) -> None:
        for thread in self.scheduler.alive:
            if wait := thread.waiting:
                self.stuck[thread] = thread.event, wait.site.labelled(wait.describe())

    def where(self, thread: Thread, step: tuple[int, ...] | None = None) -> str:
        step = step or thread.step
        return f"on {self.settings.chip_name}, {thread.name}" + (f", grid step {step}" if step else "")

    def print(self, thread: Thread, text: str) -> None:
        if self.tags_prints:
            tag = thread.name + (f", grid step {thread.step}" if thread.step else "")
            text = "\n".join(f"[{tag}] {line}" for line in text.split("\n"))
        with suppress(OSError, ValueError):  # a closed standard output must not cost the launch its findings
            print(text)

    def report(self, finding: Finding, thread: Thread | None = None) -> None:
        self.findings.add(replace(finding, notes=(self.where(thread), *finding.notes)) if thread else finding)
        for listener in self.listeners:
            listener(finding, thread)

    def halt(self, finding: Finding, thread: Thread | None = None) -> NoReturn:
        self.report(finding, thread)
        raise Halted

    def interrupt(self, thread: Thread, site: Location) -> NoReturn:
        self._note_stuck()
        waiting = list(self.stuck)
        finding = Finding(
            kind="timeout",
            code="timeout",
            message=f"the launch {self.stop}",
            locations=(site.labelled("was running here"),),
            help="check the loop's bounds or condition; if it is only long, try smaller inputs or allow it more time",
            table=waiting_table(waiting) if waiting else (),
        )
        self.halt(finding, thread)

    def unsupported(self, thread: Thread, site: Location, what: str, help: str = "") -> NoReturn:
        self.halt(unsupported(site, what, help), thread)


def unsupported(site: Location, what: str, help: str = "") -> Finding:
    return Finding(
        kind="unsupported",
        code="unsupported",
        message=f"pallasim cannot model {what}",
        locations=(site.labelled("the launch stops here"),),
        help=help or "this is a gap in pallasim and not a fault of the kernel; test this kernel on the chip",
    )
