"""The ways in which the devices of a launch are brought together."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax import lax
from rings import SHIFTED, X, shift

import pallasim
from pallasim.frontend.gathering import Gathering


def on_ring(body):
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("ring",))
    return jax.jit(jax.shard_map(body, mesh=mesh, in_specs=jax.P("ring"), out_specs=jax.P("ring"), check_vma=False))


@pytest.mark.parametrize(
    ("body", "needs_collective"),
    [
        (shift, False),
        (jax.jit(shift), False),
        (lambda x: shift(shift(x)), True),
        (lambda x: (shift(x), x), True),
        (lambda x: shift(x) + lax.psum(x, "ring"), True),
    ],
)
def test_devices_wait_in_a_host_call_only_if_the_launch_is_the_whole_program(body, needs_collective):
    with pallasim.simulate("tpu-v6e"):
        assert ("all_gather" in on_ring(body).lower(X).as_text()) == needs_collective
        on_ring(body)(X)


def test_calls_from_several_threads_do_not_mix():
    with pallasim.simulate("tpu-v6e") as run, ThreadPoolExecutor(4) as pool:
        functions = [on_ring(shift), on_ring(lambda x: shift(x)), on_ring(lambda x: shift(x + 1) - 1)]
        results = list(pool.map(lambda n: functions[n % 3](X + n), range(120)))
    for n, result in enumerate(results):
        np.testing.assert_allclose(result, SHIFTED + n, atol=1e-4)
    assert run.launch_count == 120


def test_a_device_that_collects_late_gets_a_copy():
    def swap(devices):
        for number, (_, [output]) in devices.items():
            output[...] = devices[1 - number][0][0]

    gathering, outputs = Gathering(swap), [np.zeros(4), np.zeros(4)]
    tickets = [gathering.deposit([np.full(4, value)]) for value in (1, 2)]
    for ticket, output in zip(tickets, outputs, strict=True):
        gathering.collect(ticket, tickets, [output])
    np.testing.assert_array_equal(outputs, [[2] * 4, [1] * 4])


def test_an_error_reaches_every_device():
    gathering = Gathering(lambda devices: 1 / 0)
    tickets = [gathering.deposit([]) for _ in range(2)]
    for ticket in tickets:
        with pytest.raises(ZeroDivisionError):
            gathering.collect(ticket, tickets, [])
