"""Holds the race detector to a brute-force happens-before oracle, on random small programs.

The oracle is a graph with a node for each event and two for each asynchronous access. Two accesses race if they
conflict and the end of neither reaches the start of the other.
"""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest
from ir_programs import Sketch, run

from pallasim.dtypes import INT32
from pallasim.ir import constant
from pallasim.ordering.shadow import ATOMIC, READ, WRITE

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
    late = [Event(len(events) + n, events[each].thread, "wait", source=each) for n, each in enumerate(unawaited)]
    return events + late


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


def position(part):
    if isinstance(part, slice):
        return constant(part.start), constant(len(range(6)[part])), part.step or 1
    return constant(part)


def detect(events, threads, seed):
    sketch, event_at, sized = Sketch(threads), {}, {}
    root, waiters = sketch.ref(SHAPE, INT32, "hbm"), {e.source: e.thread for e in events if e.action == "wait"}
    copies, [*signals, unused] = sketch.semaphores(len(events), "dma"), sketch.semaphores(len(events) + 1)
    for event in events:
        if event.action in ("access", "start"):
            view = sketch.index(root, [*map(position, event.key[:-1])])
            sized[event.number] = view, sketch.scratch(view.type.shape, INT32)
    for event in events:
        number, first_line = event.number, sketch.site.line + 1
        view, own = sized.get(number, (None, None))
        with sketch.on_core(event.thread):
            if event.action == "signal":
                sketch.signal(signals[number], waiters[number])
            elif event.action == "wait" and event.source in sized:
                sketch.emit("dma_wait", [sized[event.source][1], copies[event.source]])
            elif event.action == "wait":
                sketch.wait(signals[event.source])
            elif event.action == "start":
                ends, peer = (view, own) if event.kind == READ else (own, view), sketch.peer(waiters[number])
                sketch.emit("dma_start", [*ends, copies[number], None, peer], add=event.kind == ATOMIC)
            elif event.kind == READ:
                sketch.store(own, sketch.load(view))
            else:
                sketch.emit("store" if event.kind == WRITE else "store_add", [view, constant(np.ones(view.type.shape))])
            sketch.pause(unused)
        event_at |= dict.fromkeys(range(first_line, sketch.site.line + 1), number)
    machine = run(sketch.compile(), [np.zeros(SHAPE, np.int32)], seed=seed).machine
    assert machine.finished
    return {frozenset(event_at[at.line] for at in finding.locations) for finding in machine.findings}


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_every_report_is_a_race_and_every_racy_element_is_reported(threads):
    racy = 0
    for seed in range(100):
        events = random_program(random.Random(seed), threads)
        expected, found = oracle(events), detect(events, threads, seed)
        racy += bool(expected)

        def elements(pairs, events=events):
            return {each for pair in pairs for each in set.intersection(*(events[n].elements() for n in pair))}

        assert found <= expected, seed
        assert elements(found) == elements(expected), seed
    assert 16 < racy < 92
