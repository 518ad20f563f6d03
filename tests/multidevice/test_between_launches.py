"""Copies and semaphores that outlive a launch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from outcomes import both, simulate
from rings import BLOCK, DMA, HBM, SHARD, SHIFTED, X, call, meet, neighbour, on_mesh

import pallasim

SEMAPHORE = pl.BlockSpec(memory_space=pltpu.SEMAPHORE)
VMEM = pl.BlockSpec(memory_space=pltpu.VMEM)
ONE = X[:8]


def start_kernel(x, _, out, done):
    pltpu.make_async_copy(x, out, done).start()


def wait_kernel(x, out, done, *_):
    pltpu.make_async_copy(x, out, done).wait()


def start(x, kernel=start_kernel, pinned=False):
    outputs, specs = (SHARD, BLOCK if pinned else SHARD, DMA(())), (HBM, VMEM if pinned else HBM, SEMAPHORE)
    return pl.pallas_call(kernel, outputs, in_specs=[HBM], out_specs=specs, input_output_aliases={0: 0})(x)


def finish(future, kernel=wait_kernel, pinned=False, alias=1):
    spec = VMEM if pinned else HBM
    options = {"out_specs": spec, "scratch_shapes": [BLOCK], "input_output_aliases": {alias: 0}}
    return pl.pallas_call(kernel, BLOCK if pinned else SHARD, in_specs=[HBM, spec, SEMAPHORE], **options)(*future)


@pytest.mark.parametrize("pinned", [False, True], ids=["hbm", "vmem"])
def test_copy_awaited_in_a_later_launch(pinned):
    def run(x):
        first, second = start(x, pinned=pinned), start(2 * x, pinned=pinned)
        return finish(second, pinned=pinned), finish(first, pinned=pinned)

    simulate(jax.jit(run), ONE).is_clean((2 * ONE, ONE))


def test_copy_carried_round_a_loop():
    def run(x):
        return finish(jax.lax.fori_loop(0, 5, lambda _, future: start(finish(future) + 1), start(x)))

    simulate(jax.jit(run), ONE).is_clean(ONE + 5, 1e-6)


def test_copy_never_awaited():
    simulate(jax.jit(lambda x: start(x)[1]), ONE).has_fault("copy-never-awaited")


def test_copy_awaited_twice():
    def run(x):
        x, out, done = start(x)
        return finish((x, finish((x, out, done)), done))

    simulate(jax.jit(run), ONE).has_fault("deadlock")


@both
def test_later_launch_reads_before_it_waits(bug):
    def kernel(x, out, done, _, block):
        pltpu.sync_copy(out if bug else x, block)  # !
        pltpu.make_async_copy(x, out, done).wait()
        pltpu.sync_copy(out, block)

    simulate(jax.jit(lambda x: finish(start(x), kernel)), ONE).is_clean_unless(bug, "overlapping-copies", ONE)


@both
def test_later_launch_overwrites_the_source_before_it_waits(bug):
    def kernel(x, out, done, _, block):
        copy, block[...] = pltpu.make_async_copy(x, out, done), jnp.ones_like(block)
        if not bug:
            copy.wait()
        pltpu.sync_copy(block, x)  # !
        if bug:
            copy.wait()

    outcome = simulate(jax.jit(lambda x: finish(start(x), kernel, alias=0)), ONE)
    outcome.is_clean_unless(bug, "overlapping-copies", np.ones_like(ONE))


def test_reruns_and_schedules_consume_a_copy_once():
    def kernel(x, out, done, _, block):
        pltpu.make_async_copy(x, out, done).wait()
        block[...] += 1  # reads garbage, so the launch is run again

    simulate(jax.jit(lambda x: finish(start(x), kernel)), ONE, schedules=3).is_clean(ONE)


@pytest.mark.parametrize("user", ["xla", "kernel"])
@both
def test_an_array_is_read_without_the_semaphore_of_its_copy(bug, user):
    def add_one(x, out):
        out[...] = x[...] + 1

    def run(x):
        future = start(x)
        array = future[1 if bug else 0]
        return array + 1 if user == "xla" else pl.pallas_call(add_one, SHARD)(array), finish(future)  # !

    simulate(jax.jit(run), ONE).is_clean_unless(bug, "read-before-wait", (ONE + 1, ONE))


@both
def test_a_kernel_overwrites_the_source_of_a_copy_without_its_semaphore(bug):
    def clear(_, out):
        out[...] = jnp.zeros_like(out)

    def run(x):
        x, out, done = start(x)
        cleared = pl.pallas_call(clear, SHARD, input_output_aliases={0: 0} if bug else {})(x)  # !
        return finish((cleared, out, done))

    simulate(jax.jit(run), ONE).is_clean_unless(bug, "write-before-wait", ONE)


def test_a_use_by_xla_of_a_partly_copied_array_is_not_seen():
    """A known blind spot: XLA may use only the part that is not in flight."""

    def half(x, out, done):
        return pltpu.make_async_copy(x.at[:, :128], out.at[:, :128], done)

    def run(x):
        shapes, specs = (jax.typeof(x), jax.typeof(x), DMA(())), (HBM, HBM, SEMAPHORE)
        begin = pl.pallas_call(
            lambda x, _, out, done: half(x, out, done).start(),
            shapes,
            in_specs=[HBM],
            out_specs=specs,
            input_output_aliases={0: 0},
        )
        future = begin(x)
        early = future[1][:, :128] + 1
        end = pl.pallas_call(lambda *refs: half(*refs[:3]).wait(), shapes[0], in_specs=specs, out_specs=HBM)
        return early, end(*future)

    outcome = simulate(jax.jit(run), np.tile(ONE, 2))
    assert "data-race" not in {finding.kind for finding in outcome.findings}


@both
def test_remote_copy_awaited_in_a_later_launch(bug):
    def send(x, _, out, sent, received):
        pltpu.async_remote_copy(x, out, sent, received, neighbour(1))  # !

    def wait(x, out, sent, received, _):
        copy = pltpu.make_async_remote_copy(x, out, sent, received, neighbour(1))
        copy.wait_recv()
        if not bug:
            copy.wait_send()

    def body(x):
        types, specs = (SHARD, SHARD, DMA(()), DMA(())), (HBM, HBM, SEMAPHORE, SEMAPHORE)
        future = pl.pallas_call(send, types, in_specs=[HBM], out_specs=specs, input_output_aliases={0: 0})(x)
        return pl.pallas_call(wait, SHARD, in_specs=specs, out_specs=HBM, input_output_aliases={1: 0})(*future)

    simulate(on_mesh(body), X).is_clean_unless(bug, "copy-never-awaited", SHIFTED)


@both
def test_barrier_signalled_in_one_launch_and_awaited_in_the_next(bug):
    def arrive(x, out):
        pl.semaphore_signal(pltpu.get_barrier_semaphore(), 2 if bug else 1, device_id=neighbour(1))  # !
        out[...] = x[...]

    def depart(x, out):
        pl.semaphore_wait(pltpu.get_barrier_semaphore())
        out[...] = x[...]

    outcome = simulate(on_mesh(lambda x: call(depart, collective_id=3)(call(arrive, collective_id=3)(x))), X)
    outcome.is_clean_unless(bug, "semaphore-left-nonzero", X)


def shift_along(axis, collective_id):
    def kernel(x, out, sent, received):
        meet(pltpu.get_barrier_semaphore(), -1, 1, axis=axis)
        pltpu.async_remote_copy(x, out, sent, received, neighbour(1, axis)).wait()

    return call(kernel, DMA, DMA, collective_id=collective_id)


@both
def test_two_patterns_share_a_collective_id(bug):
    outcome = simulate(on_mesh(lambda x: shift_along("b", int(not bug))(shift_along("a", 0)(x)), a=2, b=2), X)
    outcome.is_clean_unless(bug, "collective-id-shared", X.reshape(4, 8, 128)[::-1].reshape(X.shape), "warning")


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="new in JAX 0.11")
@both
def test_jax_can_give_each_kernel_an_id_of_its_own(bug):
    with jax._src.config.jax_pallas_auto_assign_collective_ids("no" if bug else "override"):
        outcome = simulate(on_mesh(lambda x: shift_along("b", 0)(shift_along("a", 0)(x)), a=2, b=2), X)
    outcome.is_clean_unless(bug, "collective-id-shared", X.reshape(4, 8, 128)[::-1].reshape(X.shape), "warning")


def test_separate_programs_can_share_a_collective_id():
    with pallasim.simulate("tpu-v6e") as run:
        for axis in "ab":
            on_mesh(shift_along(axis, 0), a=2, b=2)(X)
    assert run.findings == []


def test_waiting_for_one_copy_does_not_use_the_source_of_another():
    def run(x):
        x, first, first_done = start(x)
        x, second, second_done = start(x)
        return finish((finish((x, first, first_done), alias=0), second, second_done))

    simulate(jax.jit(run), ONE).is_clean(ONE)


def test_a_wait_in_a_later_launch_keeps_neighbours_from_running_ahead():
    def send(x, _, out, sent, received):
        meet(pltpu.get_barrier_semaphore(), -1, 1)
        for half, step in enumerate((-1, 1)):
            pltpu.async_remote_copy(x.at[half], out.at[half], sent, received, neighbour(step))

    def wait(x, out, sent, received, _):
        pltpu.make_async_remote_copy(x, out, sent, received, neighbour(1)).wait()

    def exchange(_, x):
        types, specs = (jax.typeof(x),) * 2 + (DMA(()),) * 2, (HBM, HBM, SEMAPHORE, SEMAPHORE)
        options = {"input_output_aliases": {0: 0}, "compiler_params": pltpu.CompilerParams(collective_id=0)}
        future = pl.pallas_call(send, types, in_specs=[HBM], out_specs=specs, **options)(x)
        return pl.pallas_call(wait, types[0], in_specs=specs, out_specs=HBM, input_output_aliases={1: 0})(*future)

    x = np.arange(8 * 8 * 128, dtype=np.float32).reshape(8, 8, 128)
    simulate(on_mesh(lambda x: jax.lax.fori_loop(0, 4, exchange, x)), x).is_clean(x)
