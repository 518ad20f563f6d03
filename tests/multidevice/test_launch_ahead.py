"""A neighbour that has finished one launch, and signals the barrier semaphore from the next."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from outcomes import both, normal, simulate
from rings import DMA, REGULAR, call, meet, neighbour, on_mesh, shift

import pallasim

CODE = "neighbour-a-launch-ahead"


def shift_after(steps=(-1, 1), again=False, collective_id=0):
    def kernel(x, out, sent, received):
        meet(pltpu.get_barrier_semaphore(), *steps)
        if again:
            pl.run_scoped(lambda second: meet(second, *steps), REGULAR)
        pltpu.async_remote_copy(x, out, sent, received, neighbour(1)).wait()  # !

    return call(kernel, DMA, DMA, collective_id=collective_id)


def check(body, bug, shifts=2, size=6):
    x = normal(8 * size, 128)
    outcome = simulate(on_mesh(body, ring=size), x, marked=shift_after)
    outcome.is_clean_unless(bug, CODE, np.roll(x, 8 * shifts, 0), "warning")


@pytest.mark.parametrize("size", [4, 6])
@both
def test_a_second_barrier_separates_two_launches(bug, size):
    launch = shift_after(again=not bug)
    check(lambda x: launch(launch(x)), bug, size=size)


@both
def test_a_launch_in_a_loop_follows_itself(bug):
    launch = shift_after(again=not bug)
    check(lambda x: lax.fori_loop(0, 3, lambda _, x: launch(x), x), bug, shifts=3)


@both
def test_launches_may_alternate_between_two_ids(bug):
    first, second = shift_after(), shift_after(collective_id=0 if bug else 1)
    check(lambda x: first(second(first(x))), bug, shifts=3)


@pytest.mark.parametrize(("steps", "size"), [((-1,), 6), ((-1, 1), 3), ((1, 2, 3), 4)], ids=["one", "three", "all"])
def test_no_signal_can_stand_in_where_one_device_or_all_are_awaited(steps, size):
    launch = shift_after(steps)
    check(lambda x: launch(launch(x)), False, size=size)


@both
def test_a_collective_between_two_launches_holds_the_devices_together(bug):
    def body(x):
        x = shift_after()(x)
        return shift_after()(x + 0 * (x if bug else lax.psum(x, "ring")))

    check(body, bug)


def test_a_launch_with_the_default_barrier_holds_the_devices_together():
    check(lambda x: shift_after()(shift(shift_after()(x))), False, shifts=3)


def test_two_calls_of_one_program_are_taken_not_to_overlap():
    """A known blind spot: whether the host waits between them cannot be seen."""
    with pallasim.simulate("tpu-v6e") as run:
        mesh, spec = jax.sharding.Mesh(jax.devices()[:6], "ring"), jax.P("ring")
        program = jax.jit(jax.shard_map(shift_after(), mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
        program(program(normal(48, 128)))
    assert run.findings == []
