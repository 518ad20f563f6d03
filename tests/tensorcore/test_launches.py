import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.state.primitives import pin, unpin
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from memories import HBM, ROWS, SMEM, all_cores
from outcomes import both, like, normal, simulate

import pallasim


def square(x, **options):
    def kernel(x, out):
        out[...] = x[...] * x[...]

    return pl.pallas_call(kernel, like(*x.shape), grid=(2,), in_specs=[ROWS], out_specs=ROWS, **options)(x)


@jax.custom_vjp
def cube(x):
    return square(x) * x


cube.defvjp(lambda x: (cube(x), x), lambda x, cotangent: (3 * square(x) * cotangent,))

TRANSFORMED = {
    "eager": (square, lambda x: x**2),
    "jit": (jax.jit(square), lambda x: x**2),
    "vmap": (lambda x: jax.vmap(square)(jnp.stack([x, 2 * x]))[1], lambda x: 4 * x**2),
    "grad": (jax.grad(lambda x: cube(x).sum()), lambda x: 3 * x**2),
    "remat": (jax.grad(jax.checkpoint(lambda x: cube(x).sum())), lambda x: 3 * x**2),
    "scan": (lambda x: jax.lax.scan(lambda c, _: (square(c), None), x, length=2)[0], lambda x: x**4),
    "interpret": (lambda x: square(x, interpret=True), lambda x: x**2),
    "interpret params": (lambda x: square(x, interpret=pltpu.InterpretParams()), lambda x: x**2),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_a_launch_under_each_transformation(name):
    function, reference = TRANSFORMED[name]
    x = normal(16, 128)
    simulate(function, x).is_clean(reference(x), 1e-5)


@pytest.mark.skipif(not hasattr(pl, "core_map"), reason="this JAX has no core_map")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_core_map_inside_run_state():
    def run(refs):
        x, out = refs

        @pl.core_map(all_cores())
        def _():
            mine = pl.ds(jax.lax.axis_index("core") * 8, 8)
            pltpu.sync_copy(x.at[mine], out.at[mine])

    x = normal(16, 128)
    simulate(jax.jit(lambda x: pl.run_state(run)((x, jnp.zeros_like(x)))[1]), x, device="tpu-v4").is_clean(x)


def test_a_finding_counts_even_if_no_result_is_read():
    def kernel(out):
        out[pl.program_id(0) + 1] = 0  # !

    @jax.jit
    def launch(x):
        return pl.pallas_call(kernel, like(1, dtype=jnp.int32), grid=(1,), out_specs=SMEM)() + (x @ x)[0, 0]

    def twice(x):
        launch(x), launch(x @ x)

    outcome = simulate(twice, jnp.ones((500, 500)))
    outcome.has_fault("index-out-of-bounds")
    assert outcome.findings[0].count == 2


def test_a_refusal_is_both_jaxs_error_and_a_finding_at_its_line():
    def kernel(x, out):
        out[...] = jnp.cumsum(x[...], 0) + jnp.linalg.cholesky(x[:, :8])[0, 0]

    with pytest.raises(NotImplementedError, match="Unimplemented primitive") as caught, pallasim.simulate("tpu-v6e"):
        pl.pallas_call(kernel, like(8, 128))(normal(8, 128))
    finding = caught.value.findings[0]
    assert finding.kind == "illegal"
    assert (finding.locations[0].file, finding.locations[0].line) == (__file__, kernel.__code__.co_firstlineno + 1)


@both
def test_blocks_that_move_are_counted_twice_and_padded(bug):
    def kernel(x, out):
        out[...] = jnp.zeros_like(out)

    spec = pl.BlockSpec((8192, 3), lambda i: (i if bug else 0, 0))
    parameters = pltpu.CompilerParams(vmem_limit_bytes=6 << 20)
    call = pl.pallas_call(kernel, like(8, 128), grid=(2,), in_specs=[spec], compiler_params=parameters)
    outcome = simulate(call, np.zeros((16384, 3), np.float32))
    outcome.is_clean_unless(bug, "scoped-vmem-limit", np.zeros((8, 128)))
    assert not bug or outcome.findings[0].table[1] == ("x", "float32[8192, 3]", "[8192, 128]", "2", "8 MiB")


def test_an_output_larger_than_the_chip_is_refused_without_being_allocated():
    call = pl.pallas_call(lambda out: None, like(1 << 20, 1 << 20), out_specs=pl.BlockSpec(memory_space=pl.ANY))
    simulate(call).has_fault("hbm-capacity")


def test_a_pinned_buffer_is_updated_in_place():
    def kernel(x, _, out):
        pltpu.sync_copy(x, out.at[:8])

    @jax.jit
    def update(x, cache):
        specs = {"in_specs": [HBM, HBM], "out_specs": HBM, "input_output_aliases": {1: 0}}
        return unpin(pl.pallas_call(kernel, like(16, 128), **specs)(x, pin(cache)))

    x, cache = normal(8, 128), normal(16, 128, seed=1)
    simulate(update, x, cache).is_clean(np.vstack([x, cache[8:]]))
