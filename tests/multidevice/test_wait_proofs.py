"""Holds what a semaphore wait proves to a search of every order in which a small program's signals can arrive."""

import random
from dataclasses import replace

import numpy as np
import pytest
from ir_programs import Sketch, run
from outcomes import both

from pallasim.dtypes import INT32
from pallasim.ir import constant
from pallasim.launch.watchdog import Watchdog
from pallasim.targets.tpu.ordering import launch


def random_program(rng):
    """Each thread's steps: (owner, semaphore, amount), a signal if the owner is another thread and else a wait.

    They come from one possible execution, so the program can finish.
    """
    threads = [[] for _ in range(rng.randint(2, 4))]
    counts = {}
    for _ in range(rng.randint(4, 13)):
        ready = [key for key, count in counts.items() if count]
        if ready and rng.random() < 0.5:
            key = rng.choice(ready)
            amount = rng.randint(1, counts[key])
            threads[key[0]].append((*key, amount))
            counts[key] -= amount
        else:
            sender, owner = rng.sample(range(len(threads)), 2)
            key, amount = (owner, int(rng.random() < 0.2)), rng.randint(1, 2)
            threads[sender].append((*key, amount))
            counts[key] = counts.get(key, 0) + amount
    return threads


def guaranteed(program):
    """For each wait, how many steps of each thread are done by then in every execution.

    A signal that arrives late can only hold a waiter back, so it is enough to let each arrive as it is sent.
    """
    least, seen, stack = {}, set(), [(0,) * len(program)]
    while stack:
        state = stack.pop()
        counts = {}
        for number, done in enumerate(state):
            for owner, semaphore, amount in program[number][:done]:
                counts[owner, semaphore] = counts.get((owner, semaphore), 0) + (-amount if owner == number else amount)
        for number, done in enumerate(state):
            for owner, semaphore, amount in program[number][done : done + 1]:
                if owner == number:
                    if counts.get((owner, semaphore), 0) < amount:
                        continue
                    least[number, done] = tuple(map(min, least.get((number, done), state), state))
                if (after := (*state[:number], done + 1, *state[number + 1 :])) not in seen:
                    seen.add(after)
                    stack.append(after)
    return least


def proved(program, seeds):
    """For each seed and each wait, how many signals of each thread the analysis takes to have been sent."""
    sketch, known, wait_before = Sketch(len(program)), {}, {}
    *semaphores, unused = sketch.semaphores(3)
    for number, steps in enumerate(program):
        with sketch.on_core(number):
            for position, (owner, semaphore, amount) in enumerate(steps):
                sketch.pause(unused)
                if owner == number:
                    sketch.wait(semaphores[semaphore], amount)
                    sketch.emit("probe", run=lambda thread, site: None)
                    wait_before[sketch.site] = number, position
                else:
                    sketch.signal(semaphores[semaphore], owner, amount)

    def note_clock(thread, site, run):
        known[wait_before[site]] = [thread.clock.get(slot, 0) for slot in range(len(program))]

    executable = sketch.compile()
    executable.target = replace(executable.target, checks={**executable.target.checks, "probe": note_clock})
    for seed in seeds:
        assert run(executable, [], seed=seed).machine.finished
        yield dict(known)


@pytest.mark.parametrize("wide", [False, True], ids=["dictionaries", "arrays"])
def test_waits_prove_what_every_arrival_order_shows(wide, monkeypatch):
    if wide:
        monkeypatch.setattr(launch, "_MANY_DEVICES", 0)
    rng, waits = random.Random(4), 0
    for _ in range(400):
        program = random_program(rng)
        first, *others = proved(program, range(3))
        assert all(other == first for other in others), program
        for (waiter, position), state in guaranteed(program).items():
            senders = [number for number in range(len(program)) if number != waiter]
            truth = [sum(step[0] != number for step in program[number][: state[number]]) for number in senders]
            claim = [first[waiter, position][number] for number in senders]
            assert claim == truth, program
            waits += 1
    assert waits > 500


@both
def test_each_late_signal_of_a_long_chain_uncovers_the_next(bug, monkeypatch):
    """A token goes down a line of cores, each of which also answers the one above. One stray signal at the bottom could
    start the answers without the token, and so let the top core read before the write that the token stands for.
    """
    top, writer, stray, passes = 9, 10, 11, []
    monkeypatch.setattr(Watchdog, "watch_analysis", lambda _, analysis: passes.append(analysis))
    sketch = Sketch(12)
    data, [semaphore, unused] = sketch.ref((), INT32, "hbm"), sketch.semaphores(2)
    with sketch.on_core(writer):
        sketch.store(data, constant(1))
        lines = {sketch.site.line}
        sketch.signal(semaphore, top)
    for core in range(top + 1):
        with sketch.on_core(core):
            sketch.wait(semaphore)
            if core == top:
                value = sketch.load(data)
                lines.add(sketch.site.line)
                sketch.store(sketch.ref((), INT32), value)
            for neighbour in sorted({core - 1, core + 1} & {*range(top + 1)}):
                sketch.signal(semaphore, neighbour)
            sketch.wait(semaphore, int(core > 0 or bug))
    with sketch.on_core(stray):
        for _ in range(100):  # so that its signal comes last
            sketch.pause(unused)
        sketch.signal(semaphore, 0, int(bug))
    findings = run(sketch.compile(), [np.array(0, np.int32)] * 2).machine.findings
    assert [(each.kind, {at.line for at in each.locations}) for each in findings] == [("data-race", lines)] * bug
    assert len(passes) > top if bug else len(passes) == 1
