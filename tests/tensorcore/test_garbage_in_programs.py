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
