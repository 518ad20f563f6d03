import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.interpreters import mlir
from jax._src.pallas.mosaic import core as tpu_core
from jax._src.pallas.mosaic import lowering
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from memories import SMEM
from outcomes import like, normal, simulate

from pallasim.frontend import primitives
from pallasim.frontend.translator import RULES


def test_every_primitive_that_the_tensorcore_lowering_accepts_has_a_meaning():
    def known(primitive):
        evaluated_by_xla = primitive in mlir._lowerings or primitive in mlir._platform_specific_lowerings["cpu"]
        return primitive in RULES or primitive.name in RULES or evaluated_by_xla

    assert primitives.tpu
    table = lowering.lowering_rules[tpu_core.CoreType.TC]
    assert len(table) > 100
    assert [primitive.name for primitive in table if not known(primitive)] == []


def in_kernel(function, *arrays, **options):
    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    def launch(*arrays):
        return pl.pallas_call(kernel, jax.eval_shape(function, *arrays))(*arrays)

    return simulate(launch, *arrays, **options)


SAME_AS_XLA = {
    "argmax": lambda x: jnp.argmax(x, 1, keepdims=True),
    "clip": lambda x: jnp.clip(x, -0.5, 0.5),
    "concatenate": lambda x: jnp.concatenate([x[8:], x[:8]]),
    "dot": lambda x: lax.dot_general(x, x, (((1,), (1,)), ((), ())), precision="highest"),
    "erf": lax.erf,
    "gather": lambda x: jnp.take_along_axis(x[:8], 127 - lax.broadcasted_iota(jnp.int32, (8, 128), 1), 1),
    "integer power": lambda x: x**5 + x**0 + (x * x + 1) ** -2,
    "iota": lambda x: x * (lax.broadcasted_iota(jnp.int32, x.shape, 0) >= lax.broadcasted_iota(jnp.int32, x.shape, 1)),
    "pad": lambda x: jnp.pad(x, [(8, 0), (0, 128)]),
    "softmax": jax.nn.softmax,
    "split and stack": lambda x: jnp.stack(jnp.split(x, 2)[::-1]),
    "switch": lambda x: lax.switch((x[0, 0] > 0) + 7, [jnp.sin, jnp.cos, jnp.tanh], x),
    "threefry": lambda x: jax.random.uniform(jax.random.fold_in(jax.random.key(1), 2), x.shape),
    "tile": lambda x: jnp.tile(x, (2, 2)),
    "transpose": lambda x: x.T,
    "loops": lambda x: lax.while_loop(lambda c: c[0] != 6, lambda c: (c[0] + 2, c[1] * 2), (0, x))[1],
    "bitcast": lambda x: pltpu.bitcast(pltpu.bitcast(x, jnp.int8)[32:], jnp.int16),
    "roll": lambda x: pltpu.roll(x, 3, 1) + pltpu.roll(x, 1, 1, stride=2, stride_axis=0),
}


@pytest.mark.parametrize("name", SAME_AS_XLA)
def test_values_are_those_of_xla(name):
    x = normal(16, 128)
    in_kernel(SAME_AS_XLA[name], x).is_clean(jax.jit(SAME_AS_XLA[name])(x), 1e-5)


@pytest.mark.parametrize(
    "dtype", [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8, jnp.int4, jnp.uint4, jnp.bool_]
)
def test_narrow_types_cross_the_launch_in_both_directions(dtype):
    def reverse(x):
        wide = x.astype(jnp.float32)
        return jnp.concatenate([wide[64:], wide[:64]]).astype(dtype)

    x = jnp.asarray(np.abs(normal(128, 128)) * 2 // 1).astype(dtype)
    in_kernel(reverse, x, device="tpu-7x").is_clean(np.roll(x, 64, 0))


def test_scalars_wrap_and_divide_as_int32_does():
    def compute(x, y, large):
        return [
            large + 1,
            large * 2,
            lax.div(x, y),
            lax.rem(x, y),
            x // y,
            x % y,
            x >> 1,
            lax.shift_right_logical(x, 1),
        ]

    def kernel(given, out):
        for position, value in enumerate(compute(given[0], given[1], given[2])):
            out[position] = value

    given = np.array([-7, 2, 2**31 - 1], np.int32)
    call = pl.pallas_call(kernel, like(8, dtype=jnp.int32), in_specs=[SMEM], out_specs=SMEM)
    simulate(call, given).is_clean(np.array([-(2**31), -2, -3, -1, -4, 1, -4, 2**31 - 4]))


def test_packing_elementwise_and_back():
    def round_trip(low, high):
        packed = pltpu.pack_elementwise([low, high], packed_dtype=jnp.bfloat16)
        return pltpu.unpack_elementwise(packed, index=1, packed_dtype=jnp.bfloat16, unpacked_dtype=jnp.float32)

    x = normal(8, 128)
    in_kernel(round_trip, -x, x).is_clean(x.astype(jnp.bfloat16))


def test_stochastic_rounding_is_unbiased():
    x, bits = (
        np.full((64, 128), 1 + 2**-9, np.float32),
        np.random.default_rng(0).integers(0, 2**32, (64, 128), np.uint32),
    )
    values = in_kernel(lambda *xs: pltpu.stochastic_round(*xs, target_dtype=jnp.bfloat16), x, bits).values
    assert set(np.unique(values).tolist()) == {1, 1 + 2**-7}
    assert np.mean(values > 1) == pytest.approx(0.25, abs=0.02)


def test_random_bits_follow_the_seed_and_need_one():
    def draw(seed):
        def kernel(out):
            if seed is not None:
                pltpu.prng_seed(seed)
            out[...] = pltpu.prng_random_bits(out.shape)  # !

        return simulate(pl.pallas_call(kernel, like(8, 128, dtype=jnp.int32)))

    first = draw(1).values
    draw(1).is_clean(first)
    assert np.mean(draw(2).values != first) > 0.99
    draw(None).has_fault("prng-not-seeded", "warning")


def test_a_pallas_key_gives_other_bits_when_data_is_folded_in():
    def kernel(key, out):
        for row in range(2):
            out[row] = jax.random.uniform(jax.random.fold_in(key[...], row), (8, 128))

    def launch():
        return pl.pallas_call(kernel, like(2, 8, 128), in_specs=[SMEM])(pltpu.to_pallas_key(jax.random.key(0)))

    outcome = simulate(launch)
    assert outcome.findings == []
    assert outcome.values.mean() == pytest.approx(0.5, abs=0.05)
    assert np.mean(outcome.values[0] != outcome.values[1]) > 0.99


def test_a_stride_of_zero_repeats_a_row():
    def kernel(x, out):
        out[...] = x[1, pl.ds(3, 8, stride=0)]

    x = normal(2, 8, 128)
    simulate(pl.pallas_call(kernel, like(8, 128)), x).is_clean(np.tile(x[1, 3], (8, 1)))
