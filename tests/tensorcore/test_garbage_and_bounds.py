import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from memories import HBM, REGULAR, ROWS, SMEM, TILE, VMEM, semantics
from outcomes import both, like, normal, simulate

import pallasim
from pallasim.launch.runs import Runner


def indexed(kernel, index, x, out=like(8, 128), **options):  # noqa: B008
    call = pl.pallas_call(kernel, out, in_specs=[SMEM, VMEM], **options)
    return simulate(call, np.array([index], np.int32), x, marked=kernel)


@pytest.mark.parametrize(
    "use",
    [lambda g: g + 1, lambda g: g * 0, lambda g: g < 0, lambda g: g > 0, lambda g: g == 0, lambda g: jnp.abs(g) > 9],
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.int32])
def test_any_use_of_garbage_in_a_result_is_an_error(use, dtype):
    def kernel(out, scratch):
        out[...] = use(scratch[...]).astype(jnp.float32) + 3  # !

    outcome = simulate(pl.pallas_call(kernel, like(8, 128), scratch_shapes=[pltpu.VMEM((8, 128), dtype)]))
    times_zero_is_zero = dtype == jnp.int32 and not use(np.array([5, -5, 0])).any() and use(np.int32(5)).dtype != bool
    outcome.is_clean_unless(not times_zero_is_zero, "garbage-reaches-output", np.full((8, 128), 3), "error")


def test_only_the_read_that_matters_is_named():
    def kernel(x, out, masked, used):
        harmless = jnp.where(x[...] > 99, masked[...], x[...])
        out[...] = harmless + used[...]

    [finding] = simulate(pl.pallas_call(kernel, like(8, 128), scratch_shapes=[TILE, TILE]), normal(8, 128)).findings
    assert [at.label for at in finding.locations] == ["reads used"]


@pytest.mark.parametrize("role", ["branch", "address", "bound", "nothing"])
def test_garbage_must_not_decide_a_branch_or_an_address(role):
    def kernel(x, out, state):
        state[0] = 1
        value = state[0 if role == "nothing" else 1]  # !
        out[...] = x[0]
        if role == "address":
            out[...] = x[value]
        elif role == "bound":
            pl.loop(0, value)(lambda _: out.set(x[1]))
        else:
            pl.when(value == 0)(lambda: out.set(x[0]))

    x = normal(2, 8, 128)
    outcome = simulate(pl.pallas_call(kernel, like(8, 128), scratch_shapes=[pltpu.SMEM((2,), jnp.int32)]), x)
    outcome.is_clean_unless(role != "nothing", "garbage-decides-control", x[0], "error")


@both
def test_a_scope_starts_with_garbage_each_time(bug):
    def kernel(x, out):
        @pl.loop(0, 2)
        def _(i):
            @pl.with_scoped(TILE)
            def use(buffer):
                pl.when((i == 0) | (not bug))(lambda: buffer.set(x[...]))
                out[...] = buffer[...] + 1  # !

            use()

    x = normal(8, 128)
    simulate(pl.pallas_call(kernel, like(8, 128)), x).is_clean_unless(bug, "garbage-reaches-output", x + 1)


@pytest.mark.parametrize("passed_through", [False, True])
def test_output_left_unwritten_is_a_warning_that_names_its_rows(passed_through):
    def kernel(x, out, scratch):
        target = scratch if passed_through else out
        target[:4] = x[:4]
        if passed_through:
            out[...] = scratch[...]

    x, call = normal(8, 128), pl.pallas_call(kernel, like(8, 128), scratch_shapes=[TILE])
    with pallasim.simulate("tpu-v6e") as run:
        result = np.asarray(call(x))
    [finding] = run.findings
    assert (finding.code, finding.severity, run.unwritten_outputs) == ("output-unwritten", "warning", 1)
    assert "`result[4:8, 0:128]`, by way of `out`" in finding.message
    np.testing.assert_array_equal(result, np.where(np.arange(8)[:, None] < 4, x, np.nan))
    simulate(jax.jit(lambda x: call(x)[:4]), x).is_clean(x[:4])


@both
def test_copying_garbage_over_an_aliased_input_is_a_warning(bug):
    def kernel(x, out, scratch):
        if not bug:
            pltpu.sync_copy(x, scratch)
        scratch[:4] = jnp.zeros((4, 128))
        pltpu.sync_copy(scratch, out)

    x = normal(8, 128)
    specs = {"in_specs": [HBM], "out_specs": HBM, "scratch_shapes": [TILE]}
    outcome = simulate(pl.pallas_call(kernel, like(8, 128), input_output_aliases={0: 0}, **specs), x)
    outcome.is_clean_unless(bug, "output-unwritten", x * (np.arange(8)[:, None] >= 4))


def test_a_launch_that_reads_padding_prints_each_step_once(capsys):
    def kernel(x, out):
        pl.debug_print("step {}", pl.program_id(0))
        out[...] = x[...] + 1

    x = normal(12, 128)
    call = pl.pallas_call(
        kernel, like(12, 128), grid=(2,), in_specs=[ROWS], out_specs=ROWS, input_output_aliases={0: 0}
    )
    simulate(call, x).is_clean(x + 1)
    assert capsys.readouterr().out == "step 0\nstep 1\n"


@pytest.mark.parametrize("index", [-1, 1, 2])
def test_a_store_out_of_range_is_an_error(index):
    def kernel(where, x, out):
        out[0] = x[...]
        out[where[0]] = x[...]  # !

    x = normal(8, 128)
    indexed(kernel, index, x, like(2, 8, 128)).is_clean_unless(index != 1, "index-out-of-bounds", np.stack([x, x]))


@both
def test_a_store_must_stay_within_the_view_that_it_indexes(bug):
    def kernel(where, x, out):
        out[...] = jnp.zeros_like(out)
        out.at[:2][where[0]] = x[...]  # !

    x = normal(8, 128)
    indexed(kernel, 1 + bug, x, like(3, 8, 128)).is_clean_unless(
        bug, "index-out-of-bounds", np.stack([0 * x, x, 0 * x])
    )


def test_a_view_may_overhang_as_long_as_its_accesses_do_not():
    def kernel(where, x, out):
        out[...] = x.at[pl.ds(where[0], 2)][0]

    x = normal(2, 8, 128)
    indexed(kernel, 1, x).is_clean(x[1])


@pytest.mark.parametrize("use", ["discarded", "computed", "stored"])
def test_a_load_out_of_range_is_an_error_only_if_its_value_is_used(use):
    def kernel(where, x, out):
        value = x[where[0]]  # !
        out[...] = {"discarded": jnp.where(where[0] < 2, value, 0), "computed": value + 1, "stored": value}[use]

    outcome = indexed(kernel, 2, normal(2, 8, 128))
    if use == "discarded":
        outcome.has_fault("discarded-load-out-of-bounds", "warning")
    else:
        outcome.has_fault("load-out-of-bounds", "error")


def test_a_masked_store_leaves_the_other_elements_alone():
    def kernel(x, out):
        out[...] = jnp.zeros_like(out)
        pltpu.store(out, x[...], mask=x[...] > 0)

    x = normal(8, 128)
    simulate(pl.pallas_call(kernel, like(8, 128)), x).is_clean(np.maximum(x, 0))


@both
def test_multiple_of_is_held_to_its_promise(bug):
    def kernel(where, x, out):
        out[...] = x[pl.ds(pl.multiple_of(where[0], 8), 8)]  # !

    x = normal(24, 128)
    indexed(kernel, 8 + bug, x).is_clean_unless(bug, "false-multiple-of", x[8:16])


@pytest.mark.parametrize("enabled", [False, True])
@both
def test_a_debug_check_is_an_error_where_the_chip_would_halt(bug, enabled):
    def kernel(where, x, out):
        pl.debug_check(where[0] == 0, "not zero")  # !
        out[...] = x[...]

    x = normal(8, 128)
    with pl.enable_debug_checks(enabled):
        outcome = indexed(kernel, bug, x)
    outcome.is_clean_unless(bug, "debug-check-failed", x, "error" if enabled else "warning")


def test_an_endless_loop_times_out_at_its_line_and_the_next_launch_is_clean():
    def kernel(where, x, out):
        last = jax.lax.while_loop(lambda i: i != where[0], lambda i: i + 2, 0)  # !
        out[...] = x[...] * (last == 4)

    x, call = normal(8, 128), pl.pallas_call(kernel, like(8, 128), in_specs=[SMEM, VMEM])
    simulate(call, np.array([1], np.int32), x, timeout=0.2).has_fault("timeout")
    simulate(call, np.array([4], np.int32), x).is_clean(x)


@pytest.mark.parametrize("use", [jnp.exp, lambda x: jnp.where(x > 0, x, 0)])
def test_a_launch_that_computes_with_padding_runs_once(use, monkeypatch):
    def kernel(x, out):
        out[...] = use(x[...])

    seen, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *arguments: seen.append(1) or run(*arguments))
    x = normal(12, 128)
    simulate(pl.pallas_call(kernel, like(12, 128), grid=(2,), in_specs=[ROWS], out_specs=ROWS), x).is_clean(
        use(x), 1e-6
    )
    assert len(seen) == 1


@pytest.mark.parametrize("route", ["memory", "carry", "branch", "bits"])
def test_a_comparison_of_garbage_is_found_however_the_garbage_reaches_it(route):
    def kernel(x, out, unwritten, relay):
        value = unwritten[...]  # !
        if route == "memory":
            relay[...] = value
            pltpu.sync_copy(relay, x)
            value = x[...]
        elif route == "carry":
            value, _ = jax.lax.fori_loop(0, 2, lambda _, pair: pair[::-1], (x[...], value))[::-1]
        elif route == "branch":
            value = jax.lax.cond(x[0, 0] < 99, lambda: value, lambda: x[...])
        else:
            value = pltpu.bitcast(pltpu.bitcast(value, jnp.uint32) >> 2, jnp.float32) - 1e-32
        out[...] = jnp.where(value > 0, 1.0, 2.0)

    call = pl.pallas_call(kernel, like(8, 128), scratch_shapes=[TILE, TILE])
    simulate(call, normal(8, 128)).has_fault("garbage-reaches-output")


@pytest.mark.parametrize("use", [jnp.subtract, jnp.greater, jnp.less])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.int32])
def test_garbage_does_not_cancel_against_other_garbage(use, dtype):
    def kernel(out, scratch):
        out[...] = jnp.where(use(scratch[0], scratch[1]) != 0, 1.0, 2.0)  # !

    call = pl.pallas_call(kernel, like(8, 128), scratch_shapes=[pltpu.VMEM((2, 8, 128), dtype)])
    simulate(call).has_fault("garbage-reaches-output")


@both
def test_a_cache_must_set_its_tag_before_comparing_it(bug):
    def kernel(wanted, x, out, tag):
        if not bug:
            tag[0] = -1
        pl.when(wanted[0] != tag[0])(lambda: out.set(x[...]))  # !

    x = normal(8, 128)
    outcome = indexed(kernel, 37, x, scratch_shapes=[pltpu.SMEM((1,), jnp.int32)])
    outcome.is_clean_unless(bug, "garbage-decides-control", x)


@pytest.mark.parametrize("convert", [lambda x: x.astype(jnp.float8_e5m2), lambda x: pltpu.bitcast(x, jnp.int32)])
def test_garbage_that_only_changes_type_on_its_way_to_an_output_is_not_computed_with(convert):
    def kernel(x, out, scratch):
        scratch[:4] = x[:4]
        out[...] = convert(scratch[...])

    x = normal(8, 128)
    outcome = simulate(pl.pallas_call(kernel, jax.eval_shape(convert, x), scratch_shapes=[TILE]), x)
    outcome.has_fault("output-unwritten", "warning")
    np.testing.assert_array_equal(outcome.values[:4], jax.jit(convert)(x)[:4])


@pytest.mark.parametrize("loop", ["for", "while"])
def test_a_loop_that_counts_up_from_garbage_is_found_without_waiting_for_it(loop):
    def kernel(x, out, counter):
        start = counter[0]  # !
        out[...] = x[...]
        if loop == "for":
            pl.loop(start, 4)(lambda _: out.set(out[...] + 1))
        else:
            out[...] += jax.lax.while_loop(lambda i: i * 2 != 8 + i, lambda i: i + 1, start)

    call = pl.pallas_call(kernel, like(8, 128), scratch_shapes=[pltpu.SMEM((1,), jnp.int32)])
    simulate(call, normal(8, 128), ignore="garbage-reaches-output").has_fault("garbage-decides-control")


def test_a_long_loop_after_a_harmless_read_of_garbage_runs_to_its_end():
    def kernel(count, x, out, scratch):
        out[...] = jnp.where(x[...] > 99, scratch[...], x[...])
        out[...] += jax.lax.fori_loop(0, count[0], lambda _, total: total + 1, 0)

    x = np.zeros((8, 128), np.float32)
    indexed(kernel, 70000, x, scratch_shapes=[TILE]).is_clean(x + 70000)


@pytest.mark.parametrize("pipeline", ["pallas_call", "emit_pipeline"])
def test_padding_is_named_by_its_rows(pipeline):
    def add_up(x, out):
        out[...] = jnp.broadcast_to(x[...].sum(0), out.shape)

    def piped(x, out):
        pltpu.emit_pipeline(add_up, grid=(4,), in_specs=[rows], out_specs=[rows])(x, out)

    rows = pl.BlockSpec((32, 128), lambda i: (i, 0))
    call = pl.pallas_call(add_up, like(128, 128), grid=(4,), in_specs=[rows], out_specs=rows)
    if pipeline == "emit_pipeline":
        call = pl.pallas_call(piped, like(128, 128), in_specs=[HBM], out_specs=HBM)
    [finding] = simulate(call, normal(104, 128)).findings
    assert "in `result[96:128, 0:128]`" in finding.message
    assert finding.message.endswith("rows 104:128 of `x` lie past the end of the array")
    assert "write" not in finding.help


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.bfloat16])
def test_zeros_cancel_garbage_only_if_it_cannot_be_a_nan(dtype):
    def kernel(weights, values, out):
        out[...] = weights[...] @ values[...].astype(jnp.float32)  # !

    weights, values = np.eye(8, 128, dtype=np.float32), np.ones((96, 128), dtype)
    specs = [pl.BlockSpec(), pl.BlockSpec((128, 128), lambda i: (0, 0))]
    outcome = simulate(pl.pallas_call(kernel, like(8, 128), grid=(1,), in_specs=specs), weights, values)
    outcome.is_clean_unless(dtype == jnp.bfloat16, "garbage-reaches-output", np.ones((8, 128)), "error")


@both
def test_a_bit_mask_clears_the_garbage_half_of_a_word(bug):
    def kernel(x, out, pairs):
        pairs[pl.ds(0, 15)] = x[pl.ds(0, 15)]
        words = pairs.bitcast(jnp.uint32)[...]  # !
        out[...] = pltpu.bitcast(words & jnp.uint32(0xFFFF0000) if bug else words << 16, jnp.float32) + 1

    x = normal(16, 128, dtype=jnp.bfloat16)
    call = pl.pallas_call(kernel, like(8, 128), scratch_shapes=[pltpu.VMEM((16, 128), jnp.bfloat16)])
    simulate(call, x).is_clean_unless(bug, "garbage-reaches-output", np.float32(x[::2]) + 1)


@both
def test_a_division_by_zero_is_garbage_like_any_other(bug):
    def kernel(x, out):
        ratio = jax.lax.div(12, x[...])  # !
        out[...] = ratio if bug else jnp.where(x[...] == 0, 0, ratio)

    x = np.resize(np.int32([0, 1, 2, 3]), (8, 128))
    outcome = simulate(pl.pallas_call(kernel, like(8, 128, dtype=jnp.int32)), x)
    outcome.is_clean_unless(bug, "garbage-reaches-output", np.resize([0, 12, 6, 4], (8, 128)), "error")


@pytest.mark.parametrize("use", ["in range", "discarded", "stored"])
def test_a_gather_of_a_value_has_no_fill(use):
    def kernel(x, at, out):
        taken = jnp.take_along_axis(x[...], at[...], 1, mode="fill", fill_value=0.0)  # !
        out[...] = jnp.where(at[...] < 128, taken, 0) if use == "discarded" else taken

    x, at = normal(8, 128), np.tile(np.arange(1, 129, dtype=np.int32), (8, 1))
    outcome = simulate(pl.pallas_call(kernel, like(8, 128)), x, at % 128 if use == "in range" else at)
    code = "discarded-load-out-of-bounds" if use == "discarded" else "load-out-of-bounds"
    outcome.is_clean_unless(use != "in range", code, np.roll(x, -1, 1))


def test_a_branch_on_garbage_hides_no_later_fault():
    def kernel(x, out, flag, sem):
        pl.when(flag[0] > 0)(lambda: out.set(x[...]))
        pl.semaphore_wait(sem)

    call = pl.pallas_call(kernel, like(8, 128), scratch_shapes=[pltpu.SMEM((1,), jnp.int32), REGULAR])
    assert [each.code for each in simulate(call, normal(8, 128)).findings] == ["garbage-decides-control", "deadlock"]


def test_an_ignored_error_hides_no_false_parallel_axis():
    def kernel(x, out, total):
        pl.when(pl.program_id(0) == 0)(lambda: total.set(jnp.zeros_like(total)))
        out[...] = total[...] + pl.multiple_of(pl.program_id(0) + 1, 8)

    options = {
        "in_specs": [ROWS],
        "out_specs": ROWS,
        "scratch_shapes": [TILE],
        "compiler_params": semantics("parallel"),
    }
    call = pl.pallas_call(kernel, like(32, 128), grid=(4,), **options)
    simulate(call, normal(32, 128), device="tpu-v4", ignore="false-multiple-of").has_fault(
        "false-parallel-axis", "error"
    )


def test_each_source_of_garbage_in_an_element_has_its_finding():
    def kernel(x, out, scratch):
        padding = x[...].sum(0, keepdims=True)  # !
        out[...] = padding + 2 * scratch[...]

    call = pl.pallas_call(kernel, like(8, 128), grid=(1,), in_specs=[ROWS], scratch_shapes=[TILE])
    outcome = simulate(call, normal(5, 128))
    outcome.has_fault("garbage-reaches-output", "error")
    assert sorted("`scratch`" in each.message for each in outcome.findings) == [False, True]


def test_ignored_garbage_hides_no_false_parallel_axis():
    def kernel(x, out, first, never):
        pl.when(pl.program_id(0) == 0)(lambda: first.set(x[...]))
        out[...] = first[...] + never[...]  # !

    options = {"scratch_shapes": [TILE] * 2, "compiler_params": pltpu.CompilerParams(dimension_semantics=["parallel"])}
    call = pl.pallas_call(kernel, like(16, 128), grid=(2,), in_specs=[ROWS], out_specs=ROWS, **options)
    outcome = simulate(call, normal(16, 128), device="tpu-v5p", ignore=["garbage-reaches-output"])
    outcome.has_fault("false-parallel-axis", "error")


@pytest.mark.parametrize("ignored", ["load-out-of-bounds", "index-out-of-bounds"])
def test_an_access_out_of_range_hides_no_accumulator_that_was_never_zeroed(ignored):
    def kernel(row, x, out):
        if ignored == "index-out-of-bounds":
            out[pl.ds(row[0], 1)] = x[:1]
        out[...] += x[pl.ds(row[0], 8)] if ignored == "load-out-of-bounds" else x[...]  # !

    call = pl.pallas_call(kernel, like(8, 128), in_specs=[SMEM, pl.BlockSpec()])
    simulate(call, np.int32([64]), normal(8, 128), ignore=[ignored]).has_fault("garbage-reaches-output", "error")


@pytest.mark.parametrize(("combine", "bits"), [(jnp.bitwise_and, 5), (jnp.bitwise_or, 0)])
def test_an_accumulator_of_bits_needs_a_start_too(combine, bits):
    def kernel(x, out):
        out[...] = combine(out[...], x[...])  # !

    call = pl.pallas_call(kernel, like(8, 128, dtype=jnp.int32))
    simulate(call, np.full((8, 128), bits, np.int32)).has_fault("garbage-reaches-output", "error")


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float32])
@pytest.mark.parametrize("mask", [jnp.add, jnp.minimum])
def test_an_extreme_mask_absorbs_garbage_only_if_it_cannot_be_a_nan(mask, dtype):
    def kernel(x, out):
        real = jax.lax.broadcasted_iota(jnp.int32, (32, 128), 0) < 20
        scores = mask(x[...].astype(jnp.float32) / 4, jnp.where(real, 0, -1e38))  # !
        out[...] = jnp.exp(scores).sum(0, keepdims=True)

    call = pl.pallas_call(kernel, like(1, 128), grid=(1,), in_specs=[pl.BlockSpec((32, 128), lambda i: (0, 0))])
    outcome = simulate(call, np.zeros((20, 128), dtype))
    outcome.is_clean_unless(dtype == jnp.float32, "garbage-reaches-output", np.full((1, 128), 20), "error")
