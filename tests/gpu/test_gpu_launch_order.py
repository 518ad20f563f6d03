"""What orders a launch after the one before, on one GPU and on several."""

import jax
import numpy as np
import pytest
from blocks import (
    codes,
    launch,
    on_gpus,
    simulate,
    since_0_12,
)
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from outcomes import both, like, normal

X = normal(128)
ROWS = normal(4, 128)
SEMAPHORE = plgpu.SemaphoreType.REGULAR


def neighbour(step):
    return (lax.axis_index("gpu") + step) % lax.axis_size("gpu")


def collective(kernel, *scratch, **params):
    return launch(kernel, like(1, 128), *scratch, compiler_params=plgpu.CompilerParams(**params))


def greet(*steps, slots=False):
    semaphores = plgpu.get_barrier_semaphore()
    for slot, step in enumerate(steps):
        pl.semaphore_signal(semaphores.at[slot * slots], device_id=neighbour(step))
    for slot in range(len(steps)):
        pl.semaphore_wait(semaphores.at[slot * slots])


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="this version of JAX lacks it")
@both
def test_without_the_device_barrier_a_peer_may_not_have_started(bug):
    def kernel(x, out, done):
        plgpu.remote_ref(out, neighbour(1))[...] = x[...]  # !
        pl.semaphore_signal(done, device_id=neighbour(1))  # !
        pl.semaphore_wait(done)

    outcome = simulate(on_gpus(collective(kernel, SEMAPHORE, skip_device_barrier=bug), 4), ROWS)
    outcome.is_clean_unless(bug, "access-outside-lifetime", np.roll(ROWS, 1, 0))


@since_0_12
@both
def test_a_barrier_semaphore_shows_that_its_sender_has_started(bug):
    def kernel(x, out):
        greet(1 if bug else -1)
        out[...] = plgpu.remote_ref(x, neighbour(1))[...]  # !

    outcome = simulate(on_gpus(collective(kernel, skip_device_barrier=True, collective_id=0), 4), ROWS)
    outcome.is_clean_unless(bug, "access-outside-lifetime", np.roll(ROWS, -1, 0))


@since_0_12
@both
def test_the_first_launch_on_an_allocated_semaphore_needs_the_device_barrier(bug):
    def kernel(semaphore, x, out):
        out[...] = x[...]
        pl.semaphore_signal(semaphore, device_id=neighbour(1))  # !
        pl.semaphore_wait(semaphore)

    def run(x):
        semaphore = plgpu.alloc_semaphore()
        for skip in (bug, True):
            params = plgpu.CompilerParams(skip_device_barrier=skip)
            x = plgpu.kernel(kernel, out_type=like(1, 128), compiler_params=params)(semaphore, x)
        return x

    simulate(on_gpus(run, 4), ROWS).is_clean_unless(bug, "access-outside-lifetime", ROWS)


@since_0_12
@pytest.mark.parametrize(
    ("ids", "programs", "found"),
    [
        ((0, 0), 1, set()),
        ((0, 1), 1, {"deadlock", "semaphore-left-nonzero"}),
        ((0, 0), 2, {"deadlock", "semaphore-left-nonzero"}),
        ((0,), 1, {"semaphore-left-nonzero"}),
    ],
    ids=["one id", "two ids", "two programs", "no wait"],
)
def test_barrier_semaphores_last_for_a_program(ids, programs, found):
    def signal(x, out):
        out[...] = x[...]
        pl.semaphore_signal(plgpu.get_barrier_semaphore().at[3], device_id=neighbour(1))

    def wait(x, out):
        pl.semaphore_wait(plgpu.get_barrier_semaphore().at[3])
        out[...] = x[...]

    calls = [on_gpus(collective(each, collective_id=id), 2) for each, id in zip((signal, wait), ids, strict=False)]

    def run(x):
        for call in calls:
            x = call(x)
        return x

    assert codes(simulate(jax.jit(run) if programs == 1 else run, ROWS[:2])) == found


@since_0_12
@both
def test_a_count_stays_for_the_next_launch_and_not_for_the_next_call(bug):
    def kernel(x, out, inbox):
        arrived = plgpu.get_barrier_semaphore().at[0]
        plgpu.remote_ref(inbox, neighbour(1))[...] = x[...]  # !
        pl.semaphore_signal(arrived, device_id=neighbour(1))
        pl.semaphore_wait(arrived, decrement=False)
        out[...] = inbox[...]  # !

    call = launch(kernel, [like(1, 128)] * 2, compiler_params=plgpu.CompilerParams(collective_id=0))
    swap = on_gpus(lambda x: call(x)[0], 2)

    def twice(x):
        return swap(swap(x))

    outcome = simulate(jax.jit(twice) if bug else twice, ROWS[:2], ignore=["garbage-reaches-output"])
    outcome.is_clean_unless(bug, "unordered-access", ROWS[:2])


@since_0_12
@both
def test_launches_that_meet_different_devices_need_different_ids(bug):
    def meeting(step, collective_id):
        def kernel(x, out):
            greet(step)
            out[...] = x[...]

        return collective(kernel, collective_id=collective_id)

    outcome = simulate(on_gpus(lambda x: meeting(2, 0 if bug else 1)(meeting(1, 0)(x)), 4), ROWS)
    outcome.is_clean_unless(bug, "collective-id-shared", ROWS)


@since_0_12
@pytest.mark.parametrize("how", ["one semaphore", "a semaphore each", "all devices", "device barrier"])
def test_a_neighbour_can_be_a_launch_ahead(how):
    def kernel(x, out):
        greet(1, -1, *[2] * (how == "all devices"), slots=how == "a semaphore each")
        out[...] = plgpu.remote_ref(x, neighbour(1))[...]

    shift = collective(kernel, skip_device_barrier=how != "device barrier", collective_id=0)
    outcome = simulate(on_gpus(lambda x: shift(shift(x)), 4), ROWS)
    outcome.is_clean_unless(how == "one semaphore", "collective-id-shared", np.roll(ROWS, 2, 0))


@pytest.mark.parametrize("scope", ["sys", "gpu"])
@pytest.mark.parametrize("step", [0, 1], ids=["own signal", "another GPU's"])
def test_a_wait_needs_a_scope_that_holds_the_sender(step, scope):
    def kernel(x, out, done):
        out[...] = x[...]
        pl.semaphore_signal(done, device_id=neighbour(step))  # !
        plgpu.semaphore_wait(done, memory_scope=scope)  # !

    outcome = simulate(on_gpus(collective(kernel, SEMAPHORE), 4), ROWS)
    outcome.is_clean_unless(step and scope == "gpu", "semaphore-scope-too-narrow", ROWS)


@pytest.mark.parametrize("early", ["weights", "made", "made by a launch that lets none start"])
@pytest.mark.parametrize("offset", [0, 1], ids=["equal inputs", "different inputs"])
def test_a_dependent_launch_waits_before_it_reads_the_last_one_s_output(offset, early):
    def producer(x, out):
        if early != "made by a launch that lets none start":
            plgpu.griddepcontrol_launch_dependents()
        out[...] = x[...] + offset

    def consumer(made, weights, out):
        first, second = (weights, made) if early == "weights" else (made, weights)
        value = first[...]  # !
        plgpu.griddepcontrol_wait()
        out[...] = value * second[...]

    run = jax.jit(lambda x: launch(consumer, like(128))(launch(producer, like(128))(x), x))
    simulate(run, X).is_clean_unless(early == "made", "missing-griddepcontrol-wait", X * (X + offset))
