"""Holds the race detector to a brute-force happens-before oracle, on random small programs.

The oracle is a graph with a node for each event and two for each asynchronous access. Two accesses race if they
conflict and the end of neither reaches the start of the other.
"""

import itertools
import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from pallasim.machine.semaphores import Semaphore
from pallasim.machine.shadow import ATOMIC, READ, WRITE, Access

from pallasim.findings import Location
from pallasim.machine import access
from pallasim.machine.buffers import Buffer
from pallasim.machine.machine import Machine, Settings
from pallasim.machine.threads import Thread

SHAPE = (6, 6)


@dataclass
class Event:
    number: int
    thread: int
    action: str  # access, start, signal or wait
    key: tuple = ()
    kind: str = READ
    source: int = 0  # of a wait: the start or the signal that it waits for

    def elements(self):
        return set(np.arange(36).reshape(SHAPE)[self.key].ravel())


def random_program(rng, threads):
    """Events in an order in which they could run, so that no program deadlocks."""
    events, unawaited = [], []
    reads = rng.choice([0.5, 0.9])
    for number in range(rng.randint(4, 45)):
        thread, choice = rng.randrange(threads), rng.random()
        row, column = rng.randrange(6), rng.randrange(6)
        key = rng.choice(
            [
                (row, column, ...),
                (row, slice(column, 6, 2), ...),
                (slice(row, 6), column, ...),
                (np.array([row, column]), row, ...),
            ]
        )
        kind = READ if rng.random() < reads else rng.choice([WRITE, WRITE, ATOMIC])
        if unawaited and choice < 0.35:
            events.append(Event(number, thread, "wait", source=unawaited.pop(rng.randrange(len(unawaited)))))
        elif choice < 0.75:
            events.append(Event(number, thread, rng.choice(["start", "signal"]), key, kind))
            unawaited.append(number)
        else:
            events.append(Event(number, thread, "access", key, kind))
    return events


def oracle(events):
    count = len(events)
    ordered = np.eye(2 * count, dtype=bool)  # node n + count is the end of the access that event n starts
    for first, second in itertools.combinations(events, 2):
        ordered[first.number, second.number] |= first.thread == second.thread
    for event in events:
        ordered[event.number, event.number + count] = True
        if event.action == "wait":
            ordered[event.source + count, event.number] = True
    for middle in range(2 * count):
        ordered |= ordered[:, [middle]] & ordered[[middle]]

    def before(first, second):
        return ordered[first.number + count * (first.action == "start"), second.number]

    return {
        frozenset([first.number, second.number])
        for first, second in itertools.combinations([e for e in events if e.action in ("access", "start")], 2)
        if (first.kind != second.kind or first.kind == WRITE)
        and first.elements() & second.elements()
        and not before(first, second)
        and not before(second, first)
    }


def detect(events, threads, seed):
    machine = Machine(Settings(seed=seed))
    root = Buffer("b", np.zeros(SHAPE, np.int32), initialized=True, shared=threads > 1).view()
    semaphores = [Semaphore(f"s{event.number}", event.number, counts_bytes=False) for event in events]

    def run(thread, number):
        for event in (event for event in events if event.thread == number):
            site = Location("program", event.number)
            if event.action == "access":
                access.check(Access(thread, site, root.checked(event.key), event.kind))
            elif event.action == "wait":
                semaphores[event.source].wait(thread, site, 1)
            elif event.action == "signal":
                semaphores[event.number].signal(thread, site, 1)
            else:
                started = access.begin(thread, site, root.checked(event.key), event.kind, "copy", None)
                semaphores[event.number].signal(thread, site, 1, [started])
            machine.scheduler.pause(thread)

    for number in range(threads):
        thread = Thread(machine, f"thread {number}")
        machine.scheduler.spawn(thread, partial(run, thread, number))
    machine.run()
    assert machine.finished
    return {frozenset(at.line for at in finding.locations) for finding in machine.findings}


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_every_report_is_a_race_and_every_racy_element_is_reported(threads):
    racy = 0
    for seed in range(250):
        events = random_program(random.Random(seed), threads)
        expected, found = oracle(events), detect(events, threads, seed)
        racy += bool(expected)

        def elements(pairs, events=events):
            return {each for pair in pairs for each in set.intersection(*(events[n].elements() for n in pair))}

        assert found <= expected, seed
        assert elements(found) == elements(expected), seed
    assert 40 < racy < 230
