"""Holds what a semaphore wait proves to a search of every order in which a small program's signals can arrive."""

import random
from dataclasses import replace
from functools import partial

import pytest
from pallasim.machine.clocks import widen
from pallasim.machine.semaphores import Semaphore

from pallasim.findings import Location
from pallasim.machine.machine import Machine, Settings
from pallasim.machine.threads import Thread

SITE = Location("program", 1)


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


def proved(program, seed, wide):
    """For each wait, how many signals of each thread the machine takes to have been sent."""
    settings = Settings(seed=seed)
    while True:
        machine, known = Machine(settings), {}
        threads = [Thread(machine, str(number)) for number in range(len(program))]
        if wide:
            for thread, clock in zip(threads, widen([thread.clock for thread in threads]), strict=True):
                thread.clock = clock
        semaphores = {(n, k): Semaphore("", (n, k), False, thread) for n, thread in enumerate(threads) for k in (0, 1)}

        def run(number, thread, semaphores=semaphores, known=known):
            for position, (owner, semaphore, amount) in enumerate(program[number]):
                thread.machine.scheduler.pause(thread)
                if owner == number:
                    semaphores[owner, semaphore].wait(thread, SITE, amount)
                    known[number, position] = [thread.clock.get(slot, 0) for slot in range(len(program))]
                else:
                    semaphores[owner, semaphore].signal(thread, SITE, amount)

        for number, thread in enumerate(threads):
            machine.scheduler.spawn(thread, partial(run, number, thread))
        machine.run()
        assert machine.finished
        if not machine.new_rivals:
            return known
        added = {key: [*settings.rivals.get(key, ()), *signals] for key, signals in machine.new_rivals.items()}
        settings = replace(settings, rivals=settings.rivals | added)


@pytest.mark.parametrize("wide", [False, True], ids=["dictionaries", "arrays"])
def test_waits_prove_what_every_arrival_order_shows(wide):
    rng, waits = random.Random(4), 0
    for _ in range(400):
        program = random_program(rng)
        first, *others = (proved(program, seed, wide) for seed in range(3))
        assert all(other == first for other in others), program
        for (waiter, position), state in guaranteed(program).items():
            senders = [number for number in range(len(program)) if number != waiter]
            truth = [sum(step[0] != number for step in program[number][: state[number]]) for number in senders]
            claim = [first[waiter, position][number] for number in senders]
            assert claim == truth, program
            waits += 1
    assert waits > 500
