"""A launch that is split into groups, on any number of the host's threads, gives what one run in order gives."""

import os
import signal
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ir_programs import tier
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc
from outcomes import both, like, normal, simulate

import pallasim
from pallasim.launch.executable import Executable
from pallasim.machine.threads import Scheduler
from pallasim.machine.workers import Workers
from pallasim.targets.tpu import splitting

STEPS, LATE = 12, 9
X = normal(STEPS * 8, 128)
ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))
any_axis = pytest.mark.parametrize("semantics", ["parallel", "arbitrary"])


@pytest.fixture(autouse=True)
def small_grids_are_split(monkeypatch):
    monkeypatch.setattr(splitting, "_LEAST_WORK", 0)


def agreed(function, *arguments, marked, **options):
    """The outcome of a run in order, which all split runs must equal."""

    def outcome(threads):
        jax.clear_caches()  # an executable remembers that it could not be split
        return simulate(function, *arguments, marked=marked, threads=threads, **options)

    with mock.patch.object(Executable, "may_split", property(lambda _: False, lambda *_: None), create=True):
        in_order = outcome(1)
    for threads, name in [(1, "native"), (2, "python"), (2, "native"), (5, "native")]:
        with tier(name), mock.patch.object(Workers, "run", autospec=True, side_effect=Workers.run) as split:
            other = outcome(threads)
        assert split.called or threads == 1
        assert other.findings == in_order.findings
        np.testing.assert_equal(other.values, in_order.values)
    return in_order


def on_grid(kernel, semantics, *scratch, out=ROWS, x=X, device="tpu-v6e"):
    parameters = pltpu.CompilerParams(dimension_semantics=[semantics])
    specs = {"in_specs": [ROWS], "out_specs": out, "scratch_shapes": scratch, "compiler_params": parameters}
    return agreed(pl.pallas_call(kernel, like(*x.shape), grid=(STEPS,), **specs), x, marked=kernel, device=device)


def on_subcores(kernel, *scratch):
    def function(x):
        mesh = plsc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="own", num_cores=1, num_subcores=STEPS)
        return pl.kernel(kernel, out_type=like(*X.shape), mesh=mesh, scratch_types=scratch)(x)

    return agreed(function, X, marked=kernel, device="tpu-7x")


def on_blocks(kernel, *scratch):
    call = plgpu.kernel(kernel, out_type=like(*X.shape), scratch_types=scratch, grid=(STEPS,), grid_names=("own",))
    return agreed(call, X, marked=kernel, device="h100")


def rows(number):
    return pl.ds(pl.multiple_of(number * 8, 8), 8)


@any_axis
@pytest.mark.parametrize("device", ["tpu-v6e", "tpu-v5p"])
def test_a_grid_whose_last_block_is_partial(semantics, device):
    def kernel(x, out):
        out[...] = x[...] + pl.program_id(0)

    expected = X + np.float32(np.arange(STEPS * 8) // 8)[:, None]
    on_grid(kernel, semantics, x=X[:-3], device=device).is_clean(expected[:-3])


@any_axis
@both
def test_late_steps_write_out_of_range(semantics, bug):
    def kernel(x, out, scratch):
        scratch[jnp.where(pl.program_id(0) >= LATE, 1 + bug, 0)] = x[...]  # !
        out[...] = x[...]

    outcome = on_grid(kernel, semantics, pltpu.VMEM((2, 8, 128), jnp.float32))
    outcome.is_clean_unless(bug, "index-out-of-bounds", X)
    assert [each.count for each in outcome.findings] == [STEPS - LATE] * bug


@any_axis
@both
@pytest.mark.parametrize("is_used", [False, True], ids=["unused", "used"])
def test_many_steps_read_out_of_range(semantics, bug, is_used):
    """The first of them is the slowest to get there."""

    def kernel(x, out):
        step = pl.program_id(0)
        out[...] = x[...]
        pl.loop(0, jnp.where(step == 1, 20_000, 0))(lambda _: out.set(jnp.maximum(out[...], x[...])))
        read = x[pl.ds(jnp.where(step > 0, 8 * bug, 0), 8)]  # !
        out[...] = jnp.where((step == 0) | is_used, read, x[...])

    outcome = on_grid(kernel, semantics)
    outcome.is_clean_unless(bug, "load-out-of-bounds" if is_used else "discarded-load-out-of-bounds", X)


@any_axis
@both
def test_late_steps_return_garbage(semantics, bug):
    def kernel(x, out):
        def scoped(scratch):
            pl.when(pl.program_id(0) < (LATE if bug else STEPS))(lambda: scratch.set(x[...]))
            out[...] = scratch[...]  # !

        pl.run_scoped(scoped, pltpu.VMEM((8, 128), jnp.float32))

    on_grid(kernel, semantics).is_clean_unless(bug, "output-unwritten", X)


@any_axis
@both
def test_late_steps_warn(semantics, bug):
    def kernel(x, out):
        pl.debug_check(pl.program_id(0) < (LATE if bug else STEPS), "too late")  # !
        out[...] = x[...]

    outcome = on_grid(kernel, semantics)
    outcome.is_clean_unless(bug, "debug-check-failed", X, "warning")
    assert [each.count for each in outcome.findings] == [STEPS - LATE] * bug


@any_axis
def test_scratch_that_is_carried_from_step_to_step(semantics):
    def kernel(x, out, total):
        pl.when(pl.program_id(0) == 0)(lambda: total.set(jnp.zeros_like(total)))
        total[...] += x[...]
        out[...] = total[...]

    outcome = on_grid(kernel, semantics, pltpu.VMEM((8, 128), jnp.float32))
    expected = X.reshape(STEPS, 8, 128).cumsum(0).reshape(X.shape)
    outcome.is_clean_unless(semantics == "parallel", "false-parallel-axis", expected)


@both
def test_a_generator_that_only_the_first_index_seeds(bug):
    def kernel(x, out):
        pl.when(pl.program_id(0) < (1 if bug else STEPS))(lambda: pltpu.prng_seed(7))
        out[...] = x[...] + (pltpu.prng_random_bits((8, 128)) & 0xFF).astype(jnp.float32)

    assert [each.code for each in on_grid(kernel, "parallel").findings] == ["false-parallel-axis"] * bug


@both
def test_the_first_and_the_last_step_write_one_block(bug):
    def kernel(x, out):
        out[...] = x[...]

    outcome = on_grid(kernel, "parallel", out=pl.BlockSpec((8, 128), lambda i: (i % (STEPS - bug), 0)))
    if bug:
        assert "output-block-revisited" in {each.code for each in outcome.findings}
    else:
        outcome.is_clean(X)


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (None, None),
        ("no wait", "read-before-wait"),
        ("no fetch", "output-unwritten"),
        ("same rows", "overlapping-copies"),
        ("past the end", "copy-out-of-bounds"),
    ],
)
def test_a_late_subcore(fault, code):
    def kernel(x, out, tile, arrived):
        own = lax.axis_index("own")

        def has(name):
            return (own == LATE) & (fault == name)

        fetch = pltpu.make_async_copy(x.at[rows(jnp.where(has("past the end"), STEPS, own))], tile, arrived)
        pl.when(~has("no fetch"))(fetch.start)
        pl.when(~has("no fetch") & ~has("no wait"))(fetch.wait)
        pl.loop(0, 8)(lambda row: tile.at[row, pl.ds(0, 16)].set(tile[row, pl.ds(0, 16)] * 2))
        pl.when(has("no wait"))(fetch.wait)
        pltpu.sync_copy(tile, out.at[rows(jnp.where(has("same rows"), 0, own))])

    outcome = on_subcores(kernel, pltpu.VMEM((8, 128), jnp.float32), pltpu.SemaphoreType.DMA)
    if fault:
        assert code in {each.code for each in outcome.findings}
    else:
        outcome.is_clean(X * np.where(np.arange(128) < 16, 2, 1))


def test_subcores_that_all_write_the_same_bytes():
    def kernel(x, out, tile):
        pltpu.sync_copy(x, tile)
        pltpu.sync_copy(tile, out)  # !

    outcome = on_subcores(kernel, pltpu.VMEM(X.shape, jnp.float32))
    outcome.has_fault("replicated-write", "warning")
    np.testing.assert_array_equal(outcome.values, X)


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (None, None),
        ("no wait", "read-before-wait"),
        ("no commit", "missing-commit-smem"),
        ("no store", "output-unwritten"),
        ("same rows", "overlapping-copies"),
        ("no fetch", "deadlock"),
    ],
)
def test_a_late_block(fault, code):
    def kernel(x, out, tile, result, arrived):
        own = lax.axis_index("own")

        def has(name):
            return (own == LATE) & (fault == name)

        pl.when(~has("no fetch"))(lambda: plgpu.copy_gmem_to_smem(x.at[rows(own)], tile, arrived))
        pl.when(~has("no wait"))(lambda: plgpu.barrier_wait(arrived))
        pl.when(~has("no store"))(lambda: result.set(tile[...] * 2))
        pl.when(has("no wait"))(lambda: plgpu.barrier_wait(arrived))
        pl.when(~has("no commit"))(plgpu.commit_smem)
        plgpu.copy_smem_to_gmem(result, out.at[rows(jnp.where(has("same rows"), 0, own))])
        plgpu.wait_smem_to_gmem(0)

    outcome = on_blocks(kernel, *[plgpu.SMEM((8, 128), jnp.float32)] * 2, plgpu.Barrier())
    if fault:
        assert code in {each.code for each in outcome.findings}
    else:
        outcome.is_clean(2 * X)


@both
def test_a_warning_counts_every_block_that_earns_it(bug):
    def kernel(x, out, arrived):
        own = lax.axis_index("own")
        plgpu.barrier_arrive(arrived)  # !
        pl.when(own < (LATE if bug else STEPS))(lambda: plgpu.barrier_wait(arrived))
        out[rows(own)] = x[rows(own)]

    outcome = on_blocks(kernel, plgpu.Barrier())
    outcome.is_clean_unless(bug, "barrier-never-awaited", X, "warning")
    assert [each.count for each in outcome.findings] == [STEPS - LATE] * bug


def spinning(limit):
    """Every step but the first counts in twos until it meets the limit."""

    def kernel(limit, out):
        end = jnp.where(pl.program_id(0) == 0, 2, limit[0])
        last = lax.while_loop(lambda i: i != end, lambda i: i + 2, 0)  # !
        out[...] = jnp.full(out.shape, last, jnp.float32)

    specs = {"in_specs": [pl.BlockSpec(memory_space=pltpu.SMEM)], "out_specs": ROWS}
    return kernel, pl.pallas_call(kernel, like(*X.shape), grid=(STEPS,), **specs), np.int32([limit])


@both
def test_the_time_limit_stops_every_thread(bug):
    kernel, call, limit = spinning(2 - bug)
    with mock.patch.object(Workers, "run", autospec=True, side_effect=Workers.run) as split:
        outcome = simulate(call, limit, marked=kernel, threads=3, timeout=1 if bug else 600)
    outcome.is_clean_unless(bug, "timeout", np.full(X.shape, 2))
    assert split.called and len(outcome.findings) == bug


def test_ctrl_c_stops_every_thread_and_the_next_launch_runs(monkeypatch, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    (_, call, limit), started, run = spinning(1), set(), Scheduler.run

    def press_once_all_have_started(*arguments):
        is_last = len(started) == 2 and threading.get_ident() not in started
        started.add(threading.get_ident())
        if is_last:
            os.kill(os.getpid(), signal.SIGINT)
        return run(*arguments)

    monkeypatch.setattr(Scheduler, "run", press_once_all_have_started)
    with pytest.raises(pallasim.KernelError, match="was interrupted"), pallasim.simulate("tpu-v6e", threads=3):
        with pytest.raises(KeyboardInterrupt):
            call(limit)
        values = np.asarray(call(limit + 1))
    assert (values == 2).all()
