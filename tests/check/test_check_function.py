"""`pallasim.check`: what it reaches, what it lists, and that it leaves nothing behind."""

import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallasim

like = jax.ShapeDtypeStruct
BLOCK = like((8, 128), jnp.float32)


def double(x, out):
    out[...] = x[...] * 2


def refused(x, out):
    out[0, 0] = 1.0  # scalar


def untraceable(x, out):
    out[...] = x[...] + jnp.ones((3, 5))  # shapes


def launch(kernel, x, **options):
    return pl.pallas_call(kernel, like(x.shape, x.dtype), **options)(x)


def comments(findings):
    """The comment on the line of each finding."""
    return [linecache.getline(f.locations[0].file, f.locations[0].line).partition("# ")[2].strip() for f in findings]


def check(function, *args, device="tpu-v6e", **options):
    return pallasim.check(function, *args, device=device, **options)


@pytest.mark.parametrize("x", [BLOCK, np.ones((8, 128), np.float32), jnp.ones((8, 128))])
def test_shapes_and_arrays(x):
    assert check(lambda x: launch(double, x), x) == []
    [finding] = check(lambda x: launch(refused, x), x)
    assert (finding.kind, finding.code, finding.severity) == ("illegal", "scalar-store-to-vmem", "error")
    assert comments([finding]) == ["scalar"]


def test_nothing_is_allocated_or_run(capfd):
    def kernel(x, out):
        pl.debug_print("ran")
        double(x, out)

    spec = pl.BlockSpec((512, 1024), lambda i: (i, 0))
    huge = like((2**22, 1024), jnp.bfloat16)
    assert check(lambda x: launch(kernel, x, grid=(2**13,), in_specs=[spec], out_specs=spec), huge) == []
    assert "ran" not in capfd.readouterr().out


def test_other_arguments_stay_static():
    def function(inputs, rows, name):
        return launch(refused, inputs["x"][:rows], name=name)

    assert comments(check(function, {"x": like((16, 128), jnp.float32)}, 8, "mine")) == ["scalar"]


def test_every_refused_line_is_listed():
    def kernel(x, out):
        a = jnp.sort(x[...])  # first
        b = jnp.sort(a)  # second
        out[...] = a + b

        @pl.loop(0, 4)
        def _(i):
            out[i, 0] = 1.0  # third
            out[i, 1] = 1.0  # fourth

    assert comments(check(lambda x: launch(kernel, x), BLOCK)) == ["first", "second", "third", "fourth"]


def test_every_refused_block_is_listed_with_the_body():
    first = pl.BlockSpec((3, 128), lambda i: (i, 0))  # input
    second = pl.BlockSpec((8, 64), lambda i: (0, i))  # output
    found = check(lambda x: launch(refused, x, grid=(2,), in_specs=[first], out_specs=second), BLOCK)
    assert comments(found) == ["input", "output", "scalar"]


def test_every_refused_line_is_listed_on_a_gpu():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def kernel(x, out):
        a = jnp.sort(x[...])  # first
        out[...] = a + jnp.sort(x[...] * 2)  # second

    found = check(lambda x: plgpu.kernel(kernel, out_type=x)(x), like((128,), jnp.float32), device="h100")
    assert comments(found) == ["first", "second"]


def on_a_core(kernel, x):
    older = jax.__version_info__ < (0, 11)
    mesh = pltpu.create_tensorcore_mesh("core") if older else pltpu.TensorCoreMesh(axis_name="core", num_cores=1)
    return pl.kernel(kernel, out_type=like(x.shape, x.dtype), mesh=mesh)(x)


@pytest.mark.parametrize("first", [launch, on_a_core])
def test_later_kernels_are_checked_after_one_cannot_be_traced(first):
    function = jax.jit(lambda x: launch(refused, first(untraceable, x)))
    for _ in range(2):  # JAX's caches must not hide it
        found = check(function, BLOCK)
        assert comments(found) == ["shapes", "scalar"]
        assert {finding.kind for finding in found} == {"illegal"}


def test_an_error_outside_any_kernel_is_raised():
    with pytest.raises(TypeError, match="broadcast"):
        check(lambda x: launch(double, x + jnp.ones((3, 5))), BLOCK)


def sharded(function):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "x")
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)


def backward(function):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (function(g),))
    return jax.grad(lambda x: identity(x).sum())


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        jax.checkpoint,
        sharded,
        backward,
        lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x])),
        lambda f: lambda x: lax.scan(lambda x, _: (f(x), None), x, length=3),
        lambda f: lambda x: lax.cond(x.sum() > 0, f, jnp.negative, x),
        lambda f: lambda x: (f(x), None)[1],
        lambda f: lambda x: jax.eval_shape(f, x).shape,
        lambda f: lambda x: jax.eval_shape(sharded(f), x).shape,
    ],
)
def test_kernels_are_reached_under_transformations(transform):
    assert check(lambda x: transform(lambda x: launch(double, x))(x), BLOCK) == []
    function = jax.jit(lambda x: transform(lambda x: launch(refused, x))(x))
    for _ in range(2):
        assert comments(check(function, BLOCK)) == ["scalar"]


def test_several_chips():
    def function(x):
        scratch = [pltpu.VMEM((20 * 2048, 128), jnp.float32)]
        return launch(refused, launch(lambda x, out, _: double(x, out), x, scratch_shapes=scratch))

    found = check(function, BLOCK, device=["tpu-v5e", "TPU v6 lite", "v6e"])
    assert {finding.code: finding.notes[-1] for finding in found} == {
        "scoped-vmem-limit": "on tpu-v5e",
        "scalar-store-to-vmem": "on tpu-v5e, tpu-v6e",
    }


def test_the_function_sees_each_chip():
    def function(x):
        return launch(refused if pltpu.get_tpu_info().generation == 7 else double, x)

    assert [finding.notes[-1] for finding in check(function, BLOCK, device=["tpu-v6e", "tpu-7x"])] == ["on tpu-7x"]


def test_what_cannot_be_modelled_is_a_warning(monkeypatch):
    from pallasim.frontend.translator import RULES

    monkeypatch.setitem(RULES, "mul", lambda *_: 1 / 0)
    [finding] = check(lambda x: launch(double, x), BLOCK)
    assert (finding.kind, finding.severity) == ("unsupported", "warning")


def test_a_kernel_that_cannot_be_lowered_alone_is_a_warning_with_the_reason(monkeypatch):
    from pallasim.frontend import survey

    monkeypatch.setattr(survey, "_lower_alone", lambda _: 1 / 0)
    [finding] = check(lambda x: jnp.zeros(jax.eval_shape(lambda x: launch(double, x), x).shape), BLOCK)
    assert (finding.kind, finding.severity) == ("unsupported", "warning")
    assert "ZeroDivisionError" in finding.notes[0]


def test_the_last_refusal_says_if_the_lowering_could_not_finish(monkeypatch):
    from pallasim.frontend import refusals

    def kernel(x, out):
        out[...] = jnp.sort(x[...])

    def says_so():
        [finding] = check(lambda x: launch(kernel, x), BLOCK)
        return any("may refuse more" in note for note in finding.notes)

    assert not says_so()
    monkeypatch.setattr(refusals, "_undefined", lambda _: 1 / 0)
    assert says_so()


def test_ignoring():
    def excused(x, out):
        out[0, 0] = 1.0  # pallasim: ignore[scalar-store-to-vmem]

    assert check(lambda x: launch(excused, x), BLOCK) == []
    assert check(lambda x: launch(refused, x), BLOCK, ignore="scalar-store-to-vmem") == []


def test_a_function_without_kernels_does_not_pass_silently():
    with pytest.warns(UserWarning, match="nothing was checked"):
        assert check(jnp.sin, BLOCK) == []


@pytest.mark.parametrize("options", [{"device": "tpu-v99"}, {"device": []}, {"device": 6}, {"ignore": "no-such-code"}])
def test_bad_options(options):
    with pytest.raises(pallasim.UsageError):
        check(lambda x: launch(double, x), BLOCK, **options)


def test_checks_and_simulations_do_not_share_results():
    function, x = jax.jit(lambda x: launch(double, x)), jnp.ones((8, 128))
    broken = jax.jit(lambda x: launch(untraceable, x))
    with pallasim.simulate("tpu-v6e") as run:
        for _ in range(2):
            assert check(function, x) == []
            assert comments(check(broken, x)) == ["shapes"]
            np.testing.assert_array_equal(function(x), 2 * x)
            with pytest.raises(TypeError):
                broken(x)
    assert run.launch_count == 2
