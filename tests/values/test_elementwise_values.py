"""Casts, subnormals and selections, where a chip differs from `jax.lax` on a CPU."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from outcomes import normal, simulate

INF, NAN = np.inf, np.nan


def on(device, function, x, semantics="Warpgroup"):
    def kernel(x, out):
        out[...] = function(x[...])

    def launch(x):
        out = jax.eval_shape(function, x)
        if device.startswith("tpu"):
            return pl.pallas_call(kernel, out)(x)
        options = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics[semantics])
        return plgpu.kernel(kernel, out_type=out, compiler_params=options)(x)

    return simulate(launch, x, device=device)


def tiled(values, dtype=np.float32):
    return np.resize(np.array(values, dtype), (8, 128))


def bits(x):
    return lax.bitcast_convert_type(x, jnp.int32)


@pytest.mark.parametrize(
    ("device", "dtype", "given", "expected"),
    [
        ("h100", jnp.float8_e4m3fn, [500, -INF, NAN, 17], [448, -448, NAN, 16]),
        ("h100", jnp.float8_e5m2, [1e6, INF, NAN, 9], [57344, 57344, NAN, 8]),
        ("b200", jnp.float4_e2m1fn, [100, -INF, NAN, 2.5], [6, -6, 6, 2]),
        ("b200", jnp.float8_e8m0fnu, [1.01, 4, 3e38, NAN, 0, 2.0**-126], [2, 4, 2.0**127, NAN, 2.0**-127, 2.0**-126]),
        ("h100", jnp.int32, [NAN, INF, -INF, -1.5], [0, 2**31, -(2**31), -1]),
        ("tpu-v4", jnp.int32, [NAN, INF, -INF, -1.5], [2**31, 2**31, -(2**31), -1]),
        ("tpu-v5e", jnp.int8, [NAN, 300, -300, -1.5], [-1, 127, -128, -1]),
    ],
)
def test_casts(device, dtype, given, expected):
    on(device, lambda x: x.astype(dtype).astype(jnp.float32), tiled(given)).is_clean(tiled(expected))


def test_xla_converts_a_nan_as_a_tpu_kernel_does():
    def both(x):
        return pl.pallas_call(lambda x, out: out.set(x[...].astype(jnp.int32)), jax.typeof(bits(x)))(x), jnp.int32(x)

    simulate(jax.jit(both), tiled([NAN, 2.5])).is_clean([tiled([2**31 - 1, 2], np.int32)] * 2)


@pytest.mark.parametrize(("semantics", "expected"), [("Warpgroup", [127, 100]), ("Lane", [44, 100])])
def test_a_gpu_clamps_to_int8_only_under_warpgroup_semantics(semantics, expected):
    on("h100", lambda x: x.astype(jnp.int8), tiled([300, 100]), semantics).is_clean(tiled(expected))


@pytest.mark.parametrize(("device", "expected"), [("tpu-v6e", 1), ("h100", 0)])
def test_a_gpu_makes_a_boolean_from_the_lowest_bit(device, expected):
    def add_flags(x):
        return x + lax.fori_loop(2, 3, lambda i, _: i.astype(bool).astype(jnp.int32), 0)

    on(device, add_flags, tiled([0], np.int32)).is_clean(tiled([expected]))


@pytest.mark.parametrize(("device", "expected"), [("tpu-v6e", 0), ("h100", -(2**31))])
def test_negating_zero(device, expected):
    on(device, lambda x: bits(-x), tiled([0]), "Lane").is_clean(tiled([expected]))


def test_the_sign_of_a_nan_is_one_on_a_gpu():
    on("h100", jnp.sign, tiled([NAN, -3, 0, 2])).is_clean(tiled([1, -1, 0, 1]))


@pytest.mark.parametrize("device", ["tpu-v6e", "h100"])
@pytest.mark.parametrize("rows", [8, 4096], ids=["on the caller's thread", "on one of XLA's"])
def test_subnormals_are_flushed_on_a_tpu_and_kept_on_a_gpu(device, rows):
    outcomes, x = [], np.full((rows, 128), 2.0**-126, np.float32)
    thread = threading.Thread(target=lambda: outcomes.append(on(device, lambda x: bits(x * 0.5), x)))
    thread.start()
    thread.join()
    outcomes[0].is_clean(np.full(x.shape, 0 if device == "tpu-v6e" else 1 << 22))


def test_a_tpu_flushes_before_it_rounds_to_bfloat16_and_leaves_the_caller_as_it_was():
    largest = tiled([0x7FFFFF], np.uint32).view(np.float32)
    on("tpu-v4", lambda x: bits(x.astype(jnp.bfloat16).astype(jnp.float32)), largest).is_clean(tiled([0]))
    assert (largest * 1).all()


@pytest.mark.parametrize(
    ("shape", "axis", "tied", "winner"),
    [
        ((8, 128), 1, [5, 70], 70),
        ((8, 256), 1, [10, 200], 200),
        ((8, 256), 1, [100, 130], 100),
        ((8, 256), 1, [3, 131], 3),
        ((16, 128), 0, [1, 6], 6),
        ((16, 128), 0, [2, 10], 2),
        ((4, 8, 128), 0, [1, 3], 1),
    ],
)
@pytest.mark.parametrize("sign", [1, -1], ids=["argmax", "argmin"])
def test_ties_go_as_mosaic_merges_registers(shape, axis, tied, winner, sign):
    x = np.zeros(shape, np.float32)
    np.moveaxis(x, axis, 0)[tied] = sign
    outcome = on("tpu-v6e", lambda x: (jnp.argmax if sign > 0 else jnp.argmin)(x, axis, keepdims=True), x)
    outcome.is_clean(np.full_like(x.max(axis, keepdims=True), winner))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_argmax_without_ties_is_numpys(axis):
    x = normal(3, 21, 300)
    on("tpu-v6e", lambda x: jnp.argmax(x, axis), x).is_clean(x.argmax(axis))


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="Mosaic has no top_k")
def test_top_k_repeats_the_last_lane_once_the_finite_values_run_out():
    x = tiled([3, 1, 2, *[-INF] * 125])
    on("tpu-v4", lambda x: lax.top_k(x, 5, is_stable=False)[1], x).is_clean(np.tile([0, 2, 1, 127, 127], (8, 1)))


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Mosaic has no approx_max_k")
def test_approx_max_k_keeps_one_element_of_each_bin():
    x = np.zeros((8, 256), np.float32)
    x[:, [5, 133, 9]] = 3, 2, 1
    on("tpu-v6e", lambda x: lax.approx_max_k(x, 2)[1], x).is_clean(np.tile([5, 9], (8, 1)))


@pytest.mark.parametrize("edge", [0, INF, NAN, -(2.0**126)])
def test_a_reciprocal_without_the_full_range_is_garbage_at_its_edges(edge):
    def reciprocal(x):
        return (pltpu if hasattr(pltpu, "reciprocal") else pl).reciprocal(x, full_range=False)

    on("tpu-v6e", reciprocal, tiled([4, -0.5])).is_clean(tiled([0.25, -2]))
    assert [each.code for each in on("tpu-v6e", reciprocal, tiled([4, edge])).findings] == ["garbage-reaches-output"]


def test_a_division_that_overflows_is_garbage():
    on("tpu-v6e", lambda x: lax.div(x, -1), tiled([1 - 2**31], np.int32)).is_clean(tiled([2**31 - 1], np.int32))
    outcome = on("tpu-v6e", lambda x: lax.div(x, -1), tiled([-(2**31)], np.int32))
    assert [each.code for each in outcome.findings] == ["garbage-reaches-output"]


@pytest.mark.parametrize(("approx_math", "expected"), [(False, np.log(2.0**-130)), (True, -INF)])
def test_an_approximate_logarithm_takes_a_subnormal_for_zero(approx_math, expected):
    def kernel(x, out):
        out[...] = jnp.log(x[...])

    x = np.full(128, 1 << 19, np.int32).view(np.float32)
    call = plgpu.kernel(kernel, out_type=jax.typeof(x), compiler_params=plgpu.CompilerParams(approx_math=approx_math))
    simulate(call, x, device="h100").is_clean(np.full(128, expected), 1e-6)
