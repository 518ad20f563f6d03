"""No fault hides in a log that leaves out detail, is read in chunks, or is skipped since an equal one was read."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ir_programs import Sketch, run, tier
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from outcomes import both, like, normal, simulate

from pallasim.dtypes import INT32
from pallasim.ir import INDEX, constant
from pallasim.launch.watchdog import Watchdog
from pallasim.machine.log import CHUNK
from pallasim.ordering.replay import Replay

X = normal(8, 8, 128)
both_tiers = pytest.mark.parametrize("name", ["python", "native"])


def steered(kernel):
    """The kernel takes some integers, `X` in HBM, its output, a buffer like `X` and a semaphore."""
    specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec(memory_space=pl.ANY)]
    scratch = [pltpu.VMEM(X.shape, X.dtype), pltpu.SemaphoreType.DMA]
    call = jax.jit(pl.pallas_call(kernel, like(8, 128), in_specs=specs, scratch_shapes=scratch))
    return lambda *integers: call(np.int32(integers), X)


@pytest.fixture
def reads():
    with mock.patch.object(Replay, "read", autospec=True, side_effect=Replay.read) as read:
        yield read


def test_a_log_is_read_unless_an_equal_one_has_been(reads):
    def kernel(slot, x, out, buffer, arrived):
        pltpu.sync_copy(x, buffer)
        refill = pltpu.make_async_copy(x.at[7], buffer.at[7], arrived)
        refill.start()  # !
        out[...] = buffer[slot[0]]  # !
        refill.wait()

    launch = steered(kernel)
    for slot, is_read in [(0, True), (0, False), (7, True), (1, True), (7, False), (0, False)]:
        reads.reset_mock()
        simulate(launch, slot).is_clean_unless(slot == 7, "read-before-wait", X[slot])
        assert reads.called == is_read


@both_tiers
@both
@pytest.mark.parametrize("stores", [False, True], ids=["loads", "stores"])
def test_a_loop_that_steps_over_a_copy_in_flight(name, bug, stores):
    def kernel(slot, x, out, buffer, arrived):
        pltpu.sync_copy(x, buffer)
        out[...] = jnp.zeros_like(out)
        refill = pltpu.make_async_copy(x.at[slot[0]], buffer.at[slot[0]], arrived)
        refill.start()  # !

        @pl.loop(0, 4)
        def _(i):
            buffer.at[2 * i].set(out[...]) if stores else out.set(out[...] + buffer[2 * i])  # !

        refill.wait()

    with tier(name):
        outcome = simulate(steered(kernel), 4 if bug else 3)
    if bug:
        outcome.has_fault("write-before-wait" if stores else "read-before-wait")
        [finding] = outcome.findings
        assert finding.count == 1 and all("buffer[4, " in at.label for at in finding.locations)
    else:
        outcome.is_clean(X[::2].sum(0) * (not stores))


@both
@pytest.mark.parametrize("index", [lambda i: 5 - i, lambda i: i * -1 + 5, lambda i: jnp.minimum(i * i + 2, 5)])
def test_the_last_iteration_of_a_loop_reaches_a_copy_in_flight(index, bug):
    def kernel(integers, x, out, buffer, arrived):
        pltpu.sync_copy(x, buffer)
        out[...] = jnp.zeros_like(out)
        refill = pltpu.make_async_copy(x.at[integers[1]], buffer.at[integers[1]], arrived)
        refill.start()  # !
        pl.loop(0, integers[0])(lambda i: out.set(buffer[index(i)]))  # !
        refill.wait()

    outcome = simulate(steered(kernel), 2 + bug, index(2))
    outcome.is_clean_unless(bug, "read-before-wait", X[index(1)])


@both_tiers
@both
def test_an_index_that_wraps_around_before_it_is_clamped(name, bug):
    def kernel(integers, x, out, buffer, arrived):
        pltpu.sync_copy(x, buffer)
        refill = pltpu.make_async_copy(x.at[integers[1]], buffer.at[integers[1]], arrived)
        refill.start()  # !
        pl.loop(0, integers[0])(lambda i: out.set(buffer[jnp.maximum(jnp.minimum(i * 2**30, 7), 0)]))  # !
        refill.wait()

    with tier(name):
        simulate(steered(kernel), 3, 6 + bug).is_clean_unless(bug, "read-before-wait", X[0])


@both_tiers
@both
def test_a_copy_that_is_in_flight_from_the_first_chunk_to_the_last(name, bug, reads):
    def kernel(slot, x, out, buffer, arrived):
        first = pltpu.make_async_copy(x.at[0], buffer.at[0], arrived)
        first.start()  # !
        pl.loop(0, CHUNK // 2)(lambda i: pltpu.sync_copy(x.at[1 + i % 7], buffer.at[1 + i % 7]))
        out[...] = buffer[slot[0]]  # !
        first.wait()

    with tier(name):
        simulate(steered(kernel), 1 - bug).is_clean_unless(bug, "read-before-wait", X[1])
    assert reads.call_count > 2


def late_signal(stray, padding):
    """Core 0 reads what core 1 wrote, after a wait that a much later signal from core 2 could also have let pass."""
    sketch = Sketch(3)
    data, [semaphore, unused] = sketch.ref((), INT32, "hbm"), sketch.semaphores(2)
    with sketch.on_core(1):
        sketch.store(data, constant(1))
        sketch.signal(semaphore, 0)
    with sketch.on_core(0):
        sketch.wait(semaphore)
        sketch.store(sketch.ref((), INT32), sketch.load(data))
        sketch.wait(semaphore, stray)
    with sketch.on_core(2):
        for trips, step in [(100, sketch.pause), (padding, lambda each: sketch.signal(each, 2, 0))]:
            with sketch.region(INDEX) as body:
                step(unused)
            sketch.emit("for", [constant(0), constant(trips)], [], [body])
        sketch.signal(semaphore, 0, stray)
    return sketch.compile(), [np.array(0, np.int32)] * 2


@both
def test_a_late_signal_that_comes_chunks_after_its_wait(bug, reads):
    machine = run(*late_signal(int(bug), CHUNK)).machine
    assert [each.kind for each in machine.findings] == ["data-race"] * bug
    assert reads.call_count > 2


@pytest.mark.parametrize(("padding", "passes"), [(0, 1), (CHUNK, 2)])
def test_an_analysis_that_was_stopped_does_not_count_as_clean(padding, passes):
    launch, begun = late_signal(1, padding), []

    def stop_at_last(watchdog, analysis):
        begun.append(analysis)
        if len(begun) == passes:
            watchdog.stop("was interrupted")

    with mock.patch.object(Watchdog, "watch_analysis", stop_at_last):
        assert run(*launch).machine.stop
    assert [each.kind for each in run(*launch).machine.findings] == ["data-race"]
