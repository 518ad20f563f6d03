"""The barrier, `fetch_and_add`, and signals between kinds of core."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc
from subcores import LANES, Result, both, needs_jax_12, run, shared, smem, subcore, vmem

import pallasim

X = np.arange(64, dtype=np.int32).reshape(4, 16)
seeds = pytest.mark.parametrize("seed", range(3))


@both
def test_shared_vmem_is_reused_only_after_a_second_barrier(bug):
    def kernel(x, out, everyones, v):
        me = subcore()
        pltpu.sync_copy(x.at[me], v)

        @pl.loop(0, 2)
        def _(_):
            pltpu.sync_copy(v, everyones.at[me])  # !
            plsc.subcore_barrier()
            pltpu.sync_copy(everyones.at[(me + 1) % 4], v)  # !
            if not bug:
                plsc.subcore_barrier()

        pltpu.sync_copy(v, out.at[me])

    result = run(kernel, [X], X, shared(4, 16), vmem(16), subcores=4)
    result.is_clean_unless(bug, "overlapping-copies", np.roll(X, -2, 0))


@both
def test_the_barrier_does_not_wait_for_copies(bug):
    def kernel(x, out, everyones, sem):
        me = subcore()
        copy = pltpu.async_copy(x.at[me], everyones.at[me], sem)  # !
        steps = [copy.wait, plsc.subcore_barrier]
        for step in reversed(steps) if bug else steps:
            step()
        pltpu.sync_copy(everyones.at[3 - me], out.at[me])  # !

    result = run(kernel, [X], X, shared(4, 16), pltpu.SemaphoreType.DMA, subcores=4)
    result.is_clean_unless(bug, "overlapping-copies", X[::-1])


@both
def test_the_barrier_orders_only_one_sparsecore(bug):
    def kernel(x, out, v):
        me = 2 * jax.lax.axis_index("core") + subcore()
        pltpu.sync_copy(x.at[me], v)
        pltpu.sync_copy(v, out.at[0, me])  # !
        plsc.subcore_barrier()
        pltpu.sync_copy(out.at[0, me ^ (2 if bug else 1)], v)  # !
        pltpu.sync_copy(v, out.at[1, me])

    expected = np.stack([X, X[[1, 0, 3, 2]]])
    result = run(kernel, [X], expected, vmem(16), subcores=2, cores=2)
    result.is_clean_unless(bug, "overlapping-copies", expected)


def test_scoped_shared_vmem_lasts_while_any_subcore_uses_it():
    def kernel(x, out):
        def exchange(everyones):
            pltpu.sync_copy(x.at[subcore()], everyones.at[subcore()])
            plsc.subcore_barrier()
            pltpu.sync_copy(everyones.at[3 - subcore()], out.at[subcore()])

        pl.run_scoped(exchange, shared(4, 16))

    run(kernel, [X], X, subcores=4).is_clean(X[::-1])


@both
def test_every_subcore_must_reach_the_barrier(bug):
    def kernel(x, out):
        pltpu.sync_copy(x.at[subcore()], out.at[subcore()])

        @pl.when(subcore() < 4 - bug)
        def _():
            plsc.subcore_barrier()  # !

    result = run(kernel, [X], X, subcores=4)
    result.is_clean_unless(bug, "deadlock", X)
    assert not bug or "for subcore 3" in result.findings[0].locations[0].label


@seeds
@pytest.mark.parametrize("missing", [None, "first", "second"])
def test_fetch_and_add_races_plain_accesses_but_not_itself(missing, seed):
    def kernel(out, count, v):
        count[0] = 100
        if missing != "first":
            plsc.subcore_barrier()
        plsc.fetch_and_add(count.at[0], subcore(), subcore_id=0)  # !
        if missing != "second":
            plsc.subcore_barrier()
        v[...] = jnp.full(16, count[0])
        pl.when(subcore() == 0)(lambda: pltpu.sync_copy(v, out))

    result = run(kernel, [], LANES, smem(1), vmem(16), subcores=4, seed=seed, ignore="garbage-decides-control")
    result.is_clean_unless(missing, "unordered-access", np.full(16, 106))


@seeds
@both
def test_the_last_to_count_may_read_what_the_others_wrote(bug, seed):
    def kernel(x, out, everyones, count):
        count[0] = 0
        plsc.subcore_barrier()
        pltpu.sync_copy(x.at[subcore()], everyones.at[subcore()])  # !

        @pl.when(plsc.fetch_and_add(count.at[0], 1, subcore_id=2) == (0 if bug else 3))
        def _():
            pltpu.sync_copy(everyones, out)  # !

    result = run(kernel, [X], X, shared(4, 16), smem(1), subcores=4, seed=seed)
    result.is_clean_unless(bug, "overlapping-copies", X)


@both
def test_fetch_and_add_needs_a_subcore_that_runs(bug):
    def kernel(x, out, count):
        count[0] = 0
        plsc.subcore_barrier()
        plsc.fetch_and_add(count.at[0], 1, subcore_id=subcore() + 1 if bug else (subcore() + 1) % 4)  # !
        pltpu.sync_copy(x.at[subcore()], out.at[subcore()])

    run(kernel, [X], X, smem(1), subcores=4).is_clean_unless(bug, "no-such-device", X)


@needs_jax_12
@both
def test_a_tensorcore_signals_a_sparsecore(bug):
    x = np.arange(1024, dtype=np.int32).reshape(8, 128)

    def produce(x, middle, out, ready):
        pltpu.sync_copy(x, middle)
        pl.semaphore_signal(ready, device_id={"core": 0})

    def consume(x, middle, out, ready):
        if not bug:
            pl.semaphore_wait(ready)
        pltpu.sync_copy(middle, out)  # !
        if bug:
            pl.semaphore_wait(ready)

    try:
        with pallasim.simulate("tpu-7x") as simulation:
            dense = pltpu.TensorCoreMesh(axis_name="tensorcore", num_cores=1)
            sparse = plsc.ScalarSubcoreMesh(axis_name="core", num_cores=1)
            # JAX allows no scratch in a kernel for both kinds of core, so the semaphore is an output.
            outputs = [jax.typeof(x), jax.typeof(x), pltpu.SemaphoreType.REGULAR(()) @ sparse]
            call = pl.kernel([consume, produce], mesh=[sparse, dense], out_type=outputs)
            result = Result(consume, np.asarray(jax.jit(lambda x: call(x)[1])(x)), simulation.findings)
    except pallasim.KernelError as error:
        result = Result(consume, None, error.findings)
    result.is_clean_unless(bug, "overlapping-copies", x)


@both
def test_the_barrier_is_only_for_vector_subcores(bug):
    def kernel(x, out):
        plsc.subcore_barrier()  # !
        pltpu.sync_copy(x, out)

    run(kernel, [LANES], LANES, subcores=0 if bug else 1).is_clean_unless(bug, "sc-needs-vector-subcore", LANES)
