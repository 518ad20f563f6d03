"""Garbage is judged by what the program around a launch does with it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from memories import ROWS, SMEM
from outcomes import both, like, normal, simulate

X = normal(8, 128)
PADDED = np.concatenate([X, 0 * X])
IS_REAL = np.arange(16)[:, None] < 8


def pad(x):
    """Its last 8 rows are never written."""

    def kernel(x, out):
        out[...] = x[...]

    return pl.pallas_call(kernel, like(16, 128), grid=(1,), in_specs=[ROWS], out_specs=ROWS)(x)


def fold(x):
    def kernel(x, out):
        out[...] = x[:8] + x[8:]

    return pl.pallas_call(kernel, like(8, 128))(x)


def verdict(outcome):
    return {(finding.code, finding.severity) for finding in outcome.findings}


def test_unwritten_rows_of_a_result_are_named():
    def program(x):
        return {"rows": pad(x)[4:].T}

    [finding] = simulate(jax.jit(program), X).findings
    assert (finding.code, finding.severity) == ("output-unwritten", "warning")
    assert "`program` returns garbage in `result['rows'][0:128, 4:12]`, by way of `out`" in finding.message


def scanned(y):
    return lax.scan(lambda total, row: (total + row, total), jnp.zeros(128), y)[1]


DROPS = {
    "slice": lambda y, n: y[:8] * 2,
    "where": lambda y, n: jnp.where(jnp.arange(16)[:, None] < n, y, 0).sum(0),
    "dynamic slice": lambda y, n: jnp.exp(lax.dynamic_slice_in_dim(y, n - 8, 8)),
    "gather": lambda y, n: y[jnp.arange(4) + n - 4].sum(),
    "overwrite": lambda y, n: lax.dynamic_update_slice_in_dim(y, jnp.zeros((8, 128)), 16 - n, 0).sum(),
    "scatter": lambda y, n: y.at[jnp.arange(8) + n].set(1.0, mode="drop").sum(),
    "segment sum": lambda y, n: jax.ops.segment_sum(y, jnp.arange(16) // n, 2)[0],
    "product": lambda y, n: (y @ jnp.ones((128, 4)))[:8],
    "cumsum": lambda y, n: jnp.cumsum(y, 0)[n - 1],
    "sort": lambda y, n: jnp.sort(y, 1)[n - 1],
    "argmax": lambda y, n: jnp.argmax(y, 1)[n - 1],
    "erf": lambda y, n: lax.erf(y)[n - 1],
    "pad": lambda y, n: jnp.pad(y, ((1, 1), (0, 0)))[n] + 1,
    "convolution": lambda y, n: lax.conv(y.T[None], jnp.ones((2, 128, 3)), (1,), "VALID")[..., n - 3],
    "pooling": lambda y, n: lax.reduce_window(y, -jnp.inf, lax.max, (2, 1), (1, 1), "VALID")[n - 2],
    "ragged dot": lambda y, n: lax.ragged_dot(y, jnp.ones((2, 128, 4)), jnp.stack([3, n - 3])).sum(),
    "complex": lambda y, n: (lax.complex(y, y) * 1j).real[n - 1],
    "composite": lambda y, n: lax.composite(jnp.sin, "my.sine")(y)[n - 1],
    "one hot": lambda y, n: jax.vmap(lambda row: jnp.zeros(128).at[row.argmax()].set(1))(y)[n - 1],
    "histogram": lambda y, n: jnp.zeros(128).at[y.argmax(1)].add(1.0 * (jnp.arange(16) < n)),
    "scan": lambda y, n: scanned(y)[n],
    "while": lambda y, n: lax.fori_loop(0, n, lambda i, total: total + y[i], jnp.zeros(128)),
    "cond": lambda y, n: lax.cond(n == 8, lambda: y[:8].sum(), lambda: y.sum()),
    "gradient": lambda y, n: jax.grad(lambda w: jnp.sin(lax.stop_gradient(y)[n - 1] * w).sum())(1.0),
    "launch": lambda y, n: fold(jnp.where(jnp.arange(16)[:, None] < n, y, 0)),
}


@pytest.mark.parametrize("use", DROPS)
def test_rows_that_the_program_drops_are_no_fault_and_one_more_is(use):
    program = jax.jit(lambda x, n: DROPS[use](pad(x), n))
    simulate(program, X, 8, precision="full").is_clean(
        DROPS[use](jnp.asarray(PADDED), 8) if use != "launch" else X, 1e-5
    )
    if use not in ("slice", "product"):
        assert verdict(simulate(program, X, 9, precision="full")) == {("garbage-reaches-output", "error")}


def test_multiplying_by_zero_does_not_mask():
    def program(x):
        return pad(x) * IS_REAL  # !

    simulate(jax.jit(program), X).has_fault("garbage-reaches-output", "error")


@both
def test_garbage_decides_an_address_in_the_next_launch(bug):
    def count(out):
        out[0] = 0
        if not bug:
            out[1] = 1

    def pick(at, x, out):
        out[...] = x[at[1]]  # !

    def program(x):
        at = pl.pallas_call(count, like(2, dtype=jnp.int32), out_specs=SMEM)()
        return pl.pallas_call(pick, like(8, 128), in_specs=[SMEM, pl.BlockSpec()])(at % 2, x)

    simulate(jax.jit(program), np.stack([0 * X, X])).is_clean_unless(bug, "garbage-decides-control", X, "error")


def test_garbage_lasts_from_one_call_to_the_next():
    assert verdict(simulate(lambda x: fold(pad(x)), X)) == {
        ("output-unwritten", "warning"),
        ("garbage-reaches-output", "error"),
    }


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jitted", "eager"])
def test_an_empty_array_is_garbage_only_once_it_is_used(wrap):
    simulate(wrap(lambda: fold(lax.empty((16, 128), jnp.float32)))).has_fault("garbage-reaches-output", "error")
    simulate(wrap(lambda: fold(lax.empty((16, 128), jnp.float32).at[:].set(PADDED)))).is_clean(X)


def test_a_kernel_that_is_launched_twice_is_followed_each_time():
    def program(xs, n):
        return lax.map(pad, xs)[1, n] + 1

    simulate(jax.jit(program), np.stack([0 * X, X]), 7).is_clean(X[7] + 1)
    assert verdict(simulate(jax.jit(program), np.stack([0 * X, X]), 8)) == {("garbage-reaches-output", "error")}


def test_a_donated_mask_is_still_known():
    def program(x, weights):
        return jnp.where(weights > 0, pad(x), weights)

    weights = np.broadcast_to(IS_REAL, PADDED.shape).astype(np.float32)
    simulate(lambda: jax.jit(program, donate_argnums=1)(X, jnp.asarray(weights))).is_clean(PADDED)


def test_garbage_in_a_ref_is_a_result():
    def program():
        total = jax.new_ref(jnp.zeros((16, 128)))
        jax.jit(lambda total, x: jax.ref.addupdate(total, ..., pad(x)))(total, X)

    simulate(program).has_fault("garbage-reaches-output", "error")


COLLECTIVES = {
    "psum": lambda y: lax.psum(y, "x"),
    "ppermute": lambda y: lax.ppermute(y, "x", [(0, 1), (1, 0)]) + 1,
    "all_gather": lambda y: lax.all_gather(y, "x").sum(0),
    "all_to_all": lambda y: lax.all_to_all(y, "x", 1, 1, tiled=True) + 1,
    "psum_scatter": lambda y: lax.psum_scatter(y, "x", scatter_dimension=1, tiled=True),
}


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("rows", [8, 9])
def test_collectives_hand_garbage_on(collective, rows):
    def program(x):
        mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices()[:2])
        specs = {"in_specs": P("x"), "out_specs": P(None, "x"), "check_vma": False}
        return jax.shard_map(lambda x: COLLECTIVES[collective](pad(x)), mesh=mesh, **specs)(x)[:rows]

    outcome = simulate(jax.jit(program), PADDED)
    assert verdict(outcome) == (set() if rows == 8 else {("garbage-reaches-output", "error")})


def test_an_operation_that_cannot_be_followed_makes_a_warning():
    [finding] = simulate(jax.jit(lambda x: jnp.fft.fft(pad(x)).real[:8]), X).findings
    assert (finding.code, finding.severity) == ("garbage-reaches-output", "warning")
    assert "cannot follow exactly" in finding.notes[-1]


def test_a_mask_that_only_xla_can_compute_makes_a_warning():
    def program(x):
        mask = jax.experimental.io_callback(lambda: IS_REAL, jax.typeof(IS_REAL))
        return jnp.where(mask, pad(x), 0)

    [finding] = simulate(jax.jit(program), X).findings
    assert finding.severity == "warning"
    assert "could not follow" in finding.notes[-1]


def test_a_print_is_not_repeated(capsys):
    def program(x):
        jax.debug.print("once")
        return fold(jnp.where(IS_REAL, pad(x), 0))

    simulate(jax.jit(program), X).is_clean(X)
    assert capsys.readouterr().out == "once\n"


def through_a_ref(y):
    ref = jax.new_ref(jnp.zeros_like(y))
    ref[...] = y
    return ref[...]


HANDS_ON = {
    "reshape": lambda y: y.reshape(-1).reshape(16, 128),
    "arithmetic": lambda y: y * 2,
    "update": lambda y: y.at[:8].set(1),
    "device_put": lambda y: jax.device_put(y, jax.devices()[1]),
    "closure": lambda y: jax.jit(lambda: y[::-1][::-1])(),
    "new ref": lambda y: jax.new_ref(y)[...],
    "store to a ref": through_a_ref,
}


@both
@pytest.mark.parametrize("step", HANDS_ON)
def test_garbage_keeps_its_marks_between_calls(step, bug):
    def program():
        for _ in range(2):  # JAX dispatches a second call in another way
            HANDS_ON[step](jnp.zeros((16, 128)))
        y = HANDS_ON[step](lax.empty((16, 128), np.float32))
        return fold(y if bug else y.at[:].set(0))

    assert verdict(simulate(program)) == ({("garbage-reaches-output", "error")} if bug else set())


def test_a_jitted_function_without_a_launch_is_judged_too():
    def total(y):
        return y.sum()

    assert ("garbage-reaches-output", "error") in verdict(simulate(lambda: jax.jit(total)(pad(X))))


@both
def test_what_grad_saves_for_the_backward_pass_is_no_result(bug):
    def loss(scale):
        rows = jnp.sin(pad(X))
        return (scale * rows)[:8].sum() if bug else (scale[:8] * jnp.cos(rows)[:8]).sum()

    def sines(scale):
        return jnp.sin(scale + pad(X))[:8].sum()

    outcome = simulate(jax.grad(jax.jit(loss)), np.ones((16, 128), np.float32))
    assert verdict(outcome) == ({("garbage-reaches-output", "error")} if bug else set())
    assert simulate(lambda scale: jax.vjp(jax.jit(sines), scale)[0], PADDED).findings == []


def test_a_program_without_a_launch_can_still_be_exported():
    def program(x):
        return jax.export.export(jax.jit(lambda x: x + lax.empty(x.shape, x.dtype)))(x).in_avals[0].shape, fold(x)

    simulate(program, PADDED).is_clean(((16, 128), X))


@both
def test_constants_that_a_program_closes_over_do_not_shift_its_arguments(bug):
    weights = jnp.ones((16, 128))

    def program(total, n):
        total[...] = jnp.where(jnp.arange(16)[:, None] < n, pad(X) * weights, 0).sum(0)  # !

    def call():
        jax.jit(program)(total := jax.new_ref(jnp.zeros(128)), 8 + bug)
        return total[...]

    simulate(call).is_clean_unless(bug, "garbage-reaches-output", X.sum(0), "error", 1e-5)
