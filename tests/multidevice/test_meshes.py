"""Meshes, device ids and types."""

import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc
from jax.sharding import AxisType, ManualAxisType
from jax.sharding import PartitionSpec as P
from outcomes import both, normal, simulate
from rings import DMA, HBM, SHARD, SHIFTED, X, call, me, meet, neighbour, on_mesh, shift

import pallasim

EXAMPLE = Path(__file__).parents[2] / "examples" / "ring_all_gather.py"


def copy_kernel(x, out):
    out[...] = x[...]


def typed(**axes):
    return jax.ShapeDtypeStruct((8, 128), np.float32, manual_axis_type=ManualAxisType(**axes))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # JAX 0.12 is retiring logical ids
@pytest.mark.parametrize("form", ["logical", "tuple", "dictionary", "joint", "wrapped"])
def test_every_form_of_device_id(form):
    def kernel(x, out, sent, received):
        a, b, c = map(lax.axis_index, "abc")
        device = {
            "logical": 4 * a + 2 * (1 - b) + c,
            "tuple": (a, 1 - b, c),
            "dictionary": {"b": 1 - b},
            "joint": {("b", "a"): 2 * (1 - b) + a},
            "wrapped": {("b", "a"): 2 * b + a - 2},
        }[form]
        kind = [pl.DeviceIdType.LOGICAL] if form == "logical" else []
        pltpu.async_remote_copy(x, out, sent, received, device, *kind).wait()

    x = normal(64, 128)
    expected = x.reshape(2, 2, 16, 128)[:, ::-1].reshape(x.shape)
    outcome = simulate(on_mesh(call(kernel, DMA, DMA), a=2, b=2, c=2), x)
    outcome.is_clean_unless(form == "wrapped", "no-such-device", expected, "warning")
    np.testing.assert_array_equal(outcome.values, expected)


@pytest.mark.parametrize("device", ["tpu-v5p", "tpu-7x"], ids=["tensorcores", "sparsecores"])
def test_copy_to_another_core_of_another_device(device):
    def body(x):
        def kernel(x, out, sent, received):
            core = lax.axis_index("core")
            pltpu.async_remote_copy(
                x.at[core], out.at[1 - core], sent, received, neighbour(1) | {"core": 1 - core}
            ).wait()

        if device == "tpu-7x":
            mesh = plsc.ScalarSubcoreMesh(axis_name="core", num_cores=2)
        elif jax.__version_info__ >= (0, 11):
            mesh = pltpu.TensorCoreMesh(axis_name="core")
        else:
            mesh = pltpu.create_tensorcore_mesh("core")
        return pl.kernel(kernel, out_type=jax.typeof(x), mesh=mesh, scratch_types=[DMA, DMA])(x)

    x = normal(8, 8, 128)
    expected = np.roll(x.reshape(4, 2, 8, 128), 1, 0)[:, ::-1].reshape(x.shape)
    simulate(on_mesh(body), x, device=device).is_clean(expected)


def test_nested_shard_maps_over_explicit_axes():
    def run(x):
        mesh = jax.make_mesh((2, 4), ("other", "ring"), (AxisType.Explicit,) * 2)
        inner = jax.shard_map(shift, in_specs=P("ring"), out_specs=P("ring"), axis_names={"ring"}, check_vma=False)
        spec = P(None, "other")
        outer = jax.shard_map(inner, in_specs=spec, out_specs=spec, axis_names={"other"}, check_vma=False)
        with jax.set_mesh(mesh):
            return jax.jit(outer)(jax.device_put(x, P("ring", "other")))

    x = normal(32, 256)
    simulate(run, x).is_clean(np.roll(x, 8, 0))


def test_an_axis_left_automatic_is_refused_as_on_the_chip():
    def run(x):
        mesh = jax.make_mesh((2, 4), ("other", "ring"), (AxisType.Auto,) * 2)
        options = {"in_specs": P("ring"), "out_specs": P("ring"), "axis_names": {"ring"}, "check_vma": False}
        return jax.jit(jax.shard_map(call(copy_kernel), mesh=mesh, **options))(x)

    assert [finding.kind for finding in simulate(run, X).findings] == ["illegal"]


@pytest.mark.parametrize("loop", ["scan", "while"])
def test_launches_in_a_loop_beside_independent_ones(loop):
    def body(x):
        steps = 3 if loop == "scan" else lax.psum(jnp.int32(me() > 0), "ring")
        return lax.fori_loop(0, steps, lambda _, y: shift(y), x), shift(2 * x), lax.psum(shift(3 * x), "ring")

    total = np.tile(3 * X.reshape(4, 8, 128).sum(0), (4, 1))
    simulate(on_mesh(body), X).is_clean((np.roll(X, 24, 0), 2 * SHIFTED, total), 1e-5)


@both
def test_a_device_skips_the_launch(bug):
    def body(x):
        return lax.psum(lax.cond(me() >= int(bug), shift, lambda x: x, x), "ring")

    outcome = simulate(on_mesh(body), X)
    outcome.is_clean_unless(bug, "deadlock", np.tile(X.reshape(4, 8, 128).sum(0), (4, 1)), tolerance=1e-5)


def test_a_group_with_its_own_barrier_can_launch_alone():
    def kernel(x, out, sent, received):
        meet(pltpu.get_barrier_semaphore(), 1)
        pltpu.async_remote_copy(x, out, sent, received, neighbour(1)).wait()

    def body(x):
        return lax.cond(lax.axis_index("group") == 1, call(kernel, DMA, DMA, collective_id=0), lambda x: x, x)

    simulate(on_mesh(body, group=2, ring=2), X).is_clean(np.concatenate([X[:16], X[24:], X[16:24]]))


def test_xla_evaluates_a_primitive_while_every_device_is_held():
    def kernel(x, out, sent, received):
        pltpu.async_remote_copy(x, out, sent, received, neighbour(1)).wait()
        out[...] = pltpu.roll(out[...], 1, 1, stride=1, stride_axis=0)

    x = normal(64, 128)
    expected = np.stack([np.roll(row, 1 + n % 8) for n, row in enumerate(np.roll(x, 8, 0))])
    simulate(on_mesh(call(kernel, DMA, DMA), ring=8), x).is_clean(expected)


def test_metadata_stays_in_the_program():
    def body(x):
        return pl.pallas_call(copy_kernel, SHARD, metadata={"Owner": "Attention"})(x)

    with pallasim.simulate("tpu-v6e"):
        assert '"Owner":"Attention"' in jax.jit(body).lower(SHARD).compile().as_text()


@both
def test_output_typed_as_replicated_along_one_axis(bug):
    def body(x):
        return pl.pallas_call(copy_kernel, typed(varying={"a"}))(x if bug else lax.psum(x, "b"))

    outcome = simulate(on_mesh(body, out_specs=P("a"), check_vma=True, a=2, b=2), X)
    outcome.is_clean_unless(bug, "false-replication", X.reshape(2, 2, 8, 128).sum(1).reshape(16, 128))
    if bug:
        assert "along 'b'" in outcome.findings[0].message


@both
def test_a_reduced_output_is_replicated_and_an_unreduced_one_is_not(bug):
    def body(x):
        if bug:
            return lax.psum(
                lax.pcast(pl.pallas_call(copy_kernel, typed(reduced={"ring"}))(x), "ring", to="varying"), "ring"
            )
        return lax.psum(pl.pallas_call(copy_kernel, typed(unreduced={"ring"}))(x), "ring")

    outcome = simulate(on_mesh(body, out_specs=P(), check_vma=True), X)
    outcome.is_clean_unless(bug, "false-replication", X.reshape(4, 8, 128).sum(0), tolerance=1e-5)


@both
def test_collective_of_a_reduced_value(bug):
    def body(x):
        whole = lax.all_gather(call(copy_kernel, out=typed(varying={"ring"}))(x), "ring", tiled=True, to="reduced")
        return lax.psum(whole if bug else lax.pcast(whole, "ring", to="varying"), "ring")  # !

    run = on_mesh(body, out_specs=P(), check_vma=True)
    simulate(run, X).is_clean_unless(bug, "reduced-collective-argument", 4 * X, tolerance=1e-6)
    if bug:
        with pytest.raises(ValueError, match="cannot accept args which are reduced") as raised:  # noqa: SIM117
            with pallasim.simulate("tpu-v6e"):
                run(X)
        assert "pcast(value, 'ring', to=\"varying\")" in raised.value.findings[0].help


@both
def test_collective_of_an_unreduced_value(bug):
    def body(x):
        parts = call(copy_kernel, out=typed(unreduced={"ring"}))(x)
        return lax.ppermute(parts if bug else lax.psum(parts, "ring"), "ring", [(0, 1), (1, 0)])  # !

    outcome = simulate(on_mesh(body, check_vma=True, ring=2), X[:16])
    outcome.is_clean_unless(bug, "unreduced-collective-argument", np.tile(X[:8] + X[8:16], (2, 1)))


def test_two_hundred_failures_leave_the_next_launch_working():
    def kernel(fault, x, out, sent, received):
        meet(pltpu.get_barrier_semaphore(), -1)
        mode = jnp.where(me() == fault[1], fault[0], 0)
        pl.when(mode == 3)(lambda: pl.semaphore_signal(pltpu.get_barrier_semaphore(), device_id=neighbour(1)))
        copy = pltpu.make_async_remote_copy(x, out, sent, received, (jnp.where(mode == 1, 9, (me() + 1) % 4),))
        pl.when(mode < 2)(copy.start)
        copy.wait()

    def body(fault, x):
        specs, parameters = [pl.BlockSpec(memory_space=pltpu.SMEM), HBM], pltpu.CompilerParams(collective_id=0)
        launch = pl.pallas_call(kernel, SHARD, in_specs=specs, scratch_shapes=[DMA, DMA], compiler_params=parameters)
        out = launch(fault, x)
        return out, lax.psum(out, "ring")

    with pytest.raises(pallasim.KernelError) as raised, pallasim.simulate("tpu-v6e"):
        mesh = jax.sharding.Mesh(jax.devices()[:4], ("ring",))
        run = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=(P(), P("ring")), out_specs=P("ring"), check_vma=False))
        right = 0
        for attempt in range(200):
            run(np.int32([1 + attempt % 3, attempt % 4]), X)
            right += np.array_equal(run(np.int32([0, 0]), X)[0], SHIFTED)
    assert right == 200
    stops = [finding for finding in raised.value.findings if finding.code in ("no-such-device", "deadlock")]
    assert sum(finding.count for finding in stops) == 200


def test_the_example():
    with pallasim.simulate("tpu-v6e") as run:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert (run.findings, run.launch_count) == ([], 1)


def test_the_example_on_many_devices():
    command = [sys.executable, "-m", "pallasim", "run", "--device", "tpu-v5e", "--devices", "32", EXAMPLE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "each of 32 devices has all 32 shards\n"), done.stderr
