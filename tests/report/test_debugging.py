"""Prints, NaNs, the debugger, the progress bar and the time limit."""

import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import shown
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu_sc as plsc
from outcomes import both, like, normal, simulate

import pallasim
from pallasim.events import Progress
from pallasim.report.progress import ProgressBar


def on_a_grid():
    def kernel(out_ref):
        pl.debug_print("at {}", pl.program_id(0))
        out_ref[...] = jnp.zeros_like(out_ref)

    pl.pallas_call(kernel, like(8, 128), grid=(2,))()


def on_subcores():
    mesh = plsc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="subcore", num_cores=1, num_subcores=2)
    pl.kernel(lambda _: pl.debug_print("at", lax.axis_index("subcore")), out_type=like(8, 128), mesh=mesh)()


def on_blocks():
    plgpu.kernel(
        lambda _: pl.debug_print("at {}", lax.axis_index("x")), out_type=like(128), grid=(2,), grid_names=("x",)
    )()


@pytest.mark.parametrize(
    ("device", "function", "tag"),
    [
        ("tpu-v6e", on_a_grid, "device 0, core 0, grid step ({0},)"),
        ("tpu-7x", on_subcores, "device 0, SparseCore 0, subcore {0}"),
        ("h100", on_blocks, "block {0}, grid step ({0},)"),
    ],
)
def test_prints_are_tagged_on_request_and_stand_on_the_timeline(record, capsys, device, function, tag):
    [launch] = record(function, device, tag_prints=True, schedules=2).launches
    assert sorted(capsys.readouterr().out.splitlines()) == [f"[{tag.format(n)}] at {n}" for n in range(2)]
    assert sorted(event.detail for event in launch.timelines[0].events if event.kind == "print") == ["at 0", "at 1"]
    simulate(function, device=device)
    assert sorted(capsys.readouterr().out.splitlines()) == ["at 0", "at 1"]


@both
def test_the_line_that_makes_a_nan_is_named_and_not_those_that_pass_it_on(bug):
    def kernel(x_ref, out_ref):
        scores = jnp.where(x_ref[...] > 9, x_ref[...], -jnp.inf if bug else -1e30)
        shifted = scores - scores.max(1, keepdims=True)  # !
        out_ref[...] = jnp.exp(shifted) / 2

    outcome = simulate(pl.pallas_call(kernel, like(8, 128)), normal(8, 128), nans=True)
    outcome.is_clean_unless(bug, "nan-produced", np.full((8, 128), 0.5), "error")
    assert [each.locations[0].label for each in outcome.findings] == ["sub(-inf, -inf) is NaN at [0, 0]"] * bug


def test_a_masked_nan_is_a_warning_and_needs_the_option():
    def kernel(x_ref, out_ref):
        logs = jnp.log(x_ref[...])  # !
        out_ref[...] = jnp.where(x_ref[...] > 0, logs, 0)

    call = pl.pallas_call(kernel, like(8, 128))
    simulate(call, normal(8, 128), nans=True).has_fault("nan-produced", "warning")
    assert simulate(call, normal(8, 128)).findings == []


def test_nans_in_inputs_and_padding_are_not_made():
    x = np.abs(normal(12, 128))
    x[0, 0] = np.nan
    spec = pl.BlockSpec((8, 128), lambda i: (i, 0))
    call = pl.pallas_call(lambda x, out: out.set(x[...] * 2), like(12, 128), grid=(2,), in_specs=[spec], out_specs=spec)
    simulate(call, x, nans=True).is_clean(x * 2)


@both
def test_a_nan_from_a_matrix_unit(bug):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] @ jnp.zeros((128, 128))  # !

    x = np.full((8, 128), np.inf if bug else 1, np.float32)
    simulate(pl.pallas_call(kernel, like(8, 128)), x, nans=True).is_clean_unless(
        bug, "nan-produced", np.zeros((8, 128))
    )


@both
@pytest.mark.parametrize("combine", [lambda x: x.sum(1, keepdims=True), lambda x: x @ jnp.ones((128, 128))])
def test_a_nan_in_one_row_hides_none_made_in_another(bug, combine):
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.broadcast_to(combine(x_ref[...]), out_ref.shape)

    x = np.zeros((8, 128), np.float32)
    x[0, 0], x[1, :2] = np.nan, (np.inf, -np.inf if bug else 0)
    outcome = simulate(pl.pallas_call(kernel, like(8, 128)), x, nans=True)
    assert [finding.code for finding in outcome.findings] == ["nan-produced"] * bug


@both
@pytest.mark.parametrize("rows", [8, 6], ids=["whole", "clipped"])
def test_a_nan_made_by_a_copy_that_adds(bug, rows):
    def kernel(out, tile):
        start = jax.lax.axis_index("block") * 8
        for value, reduction in ((np.inf, None), (-np.inf if bug else 1, "add")):
            tile[...] = jnp.full(tile.shape, value, jnp.float32)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(tile, out.at[pl.ds(start, 8)], reduction_op=reduction)  # !
            plgpu.wait_smem_to_gmem(0)

    scratch = [plgpu.SMEM((8, 128), jnp.float32)]
    call = plgpu.kernel(kernel, out_type=like(rows, 128), scratch_types=scratch, grid=(1,), grid_names=("block",))
    outcome = simulate(call, device="h100", nans=True)
    outcome.is_clean_unless(bug, "nan-produced", np.full((rows, 128), np.inf))


@pytest.fixture
def debug(monkeypatch, capsys):
    """Types the commands into the debugger, and gives what it answered."""

    def debug(function, *commands, device="tpu-v6e", **options):
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{command}\n" for command in (*commands, "c"))))
        simulate(function, device=device, pdb=True, **options)
        return [answer.strip() for answer in capsys.readouterr().out.split("(Pdb)")[:-1]]

    return debug


def test_the_debugger_has_the_buffers_as_they_were_at_the_error(debug):
    def twice():
        return [shown.double_buffered_sum(wrong_from=2) for _ in range(2)]

    commands = ["p type(buffer).__name__, buffer.shape", "p float(out_ref[0, 0])", "p sems.tolist()", "p finding.code"]
    stop, *answers = debug(twice, *commands)
    assert "sum_rows()" in stop and "out_ref[...] += buffer[slot % 2]" in stop
    assert answers == ["('ndarray', (2, 5, 128))", "2.0", "[0, 2560]", "'read-before-wait'"]


def test_the_debugger_has_blocks_rather_than_whole_arrays(debug):
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.sqrt(x_ref[...])

    x, spec = np.repeat(np.float32([4, -1, 9]), 8 * 128).reshape(24, 128), pl.BlockSpec((8, 128), lambda i: (i, 0))
    call = pl.pallas_call(kernel, like(24, 128), grid=(3,), in_specs=[spec], out_specs=spec)
    answers = debug(lambda: call(x), "p grid_step, x_ref.shape, float(x_ref.max())", nans=True)
    assert answers[1] == "((1,), (8, 128), -1.0)"


def test_the_debugger_in_a_deadlock_and_on_a_gpu(debug):
    assert debug(lambda: shown.ring(deadlocks=True), "p int(done), out_ref.shape")[1] == "(0, (8, 128))"
    racy = lambda: shown.warp_specialised_matmul(releases_early=True)  # noqa: E731
    assert debug(racy, "p x_smem.shape, x_smem.dtype.name", device="h100")[1] == "((2, 64, 64), 'float16')"


@pytest.mark.parametrize("function", [programs.clean, programs.warned, programs.racy_but_silenced])
def test_the_debugger_stops_only_at_errors(debug, function):
    assert debug(function) == []


def endless_grid():
    return pl.pallas_call(lambda out_ref: out_ref.set(jnp.zeros_like(out_ref)), like(8, 128), grid=(2**30,))()


def test_a_long_launch_shows_progress_and_says_where_it_was_stopped(monkeypatch):
    shown_progress = []
    monkeypatch.setattr(ProgressBar, "on_terminal", lambda: shown_progress.append)
    simulate(programs.clean)
    with pytest.raises(pallasim.KernelError, match=r"(?s)time limit.*grid step \(\d+,\)"):
        pallasim.simulate("tpu-v6e", timeout=1.5)(endless_grid)()
    *running, last = shown_progress
    assert last is None and running
    assert all(each.seconds > 1 and 0 < each.steps_begun < each.steps_in_all == 2**30 for each in running)


def test_the_bar_is_for_terminals_only(monkeypatch, capsys):
    assert ProgressBar.on_terminal() is None
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    bar = ProgressBar()
    bar(Progress("[bold]kernel", 1200, 4800, 2.0, is_rerun=False))
    bar(None)
    drawn = capsys.readouterr().err
    assert "[bold]kernel" in drawn and "step 1,200 of 4,800" in drawn


def test_devices_that_run_in_turn_share_one_time_limit(record):
    function = shown.on_devices(lambda _: endless_grid(), 4)
    [launch] = record(lambda: function(np.ones(4)), timeout=0.2).launches
    assert len({event.thread for event in launch.timelines[0].events if event.kind == "work"}) == 1
