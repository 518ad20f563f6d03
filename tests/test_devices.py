"""Programs see the chip, and nothing of it outlives the block."""

import socket
import threading

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import mesh_utils, topologies
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pallasim import UsageError
from pallasim.frontend.devices import current_chip, find_chip, impersonate, known_chips
from pallasim.frontend.devices.topology import slice_shape

TPUS = [chip.name for chip in known_chips() if chip.platform == "tpu"]


def showing(name, devices=None):
    return impersonate(find_chip(name), devices)


def answers():
    device = jax.devices()[0]
    client = jax.extend.backend.get_backend()
    extras = [hasattr(device, name) for name in ("coords", "num_cores", "compute_capability")]
    return jax.default_backend(), device.device_kind, repr(device), client.platform_version, jax.device_count(), extras


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("TPU v6 lite", "tpu-v6e"),
        ("v6e", "tpu-v6e"),
        ("v7x", "tpu-7x"),
        ("TPU7x", "tpu-7x"),
        ("TPU v5", "tpu-v5p"),
        ("TPU v5 lite", "tpu-v5e"),
        ("tpu_v4", "tpu-v4"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("B200", "b200"),
    ],
)
def test_spellings(spelling, name):
    assert find_chip(spelling).name == name


@pytest.mark.parametrize("name", ["tpu-v99", "", "tpu", "a100"])
def test_unknown_device_lists_the_known_ones(name):
    with pytest.raises(UsageError, match=r"unknown device.*tpu-v6e.*h100"):
        find_chip(name)


@pytest.mark.parametrize("name", TPUS)
def test_tpu(name):
    chip = find_chip(name)
    with impersonate(chip):
        info = pltpu.get_tpu_info()
        assert (f"tpu-{info.chip_version.value}", info.num_cores) == (name, chip.cores)
        assert jax.default_backend() == jax.extend.backend.get_backend().platform == "tpu"
        assert jax.devices("tpu") == jax.local_devices(backend="tpu") == jax.devices()
        assert jnp.ones(3).device.platform == "tpu"
        with pytest.raises(RuntimeError):
            jax.devices("gpu")


@pytest.mark.parametrize(("name", "capability", "cores"), [("h100", "9.0", 132), ("b200", "10.0", 148)])
def test_gpu(name, capability, cores):
    with showing(name):
        device = jax.devices("cuda")[0]
        assert (jax.default_backend(), device.compute_capability, device.core_count) == ("gpu", capability, cores)
        assert "cuda" in device.client.platform_version
        assert jax.devices("gpu") == jax.devices()


def test_jax_test_utilities():
    from jax._src import test_util as jtu

    with showing("tpu-v6e"):
        assert jtu.test_device_matches(["tpu"]) and jtu.is_device_tpu(6, "e") and not jtu.is_device_tpu_at_least(7)
    with showing("b200"):
        assert jtu.test_device_matches(["cuda"]) and jtu.is_cuda_compute_capability_at_least("10.0")
    assert jtu.device_under_test() == "cpu"


def test_leaving_restores_jax_even_after_an_error():
    before, options = answers(), jax.config.values
    with pytest.raises(ZeroDivisionError), showing("tpu-v5e", 2):
        outer = answers()
        with showing("h100"):
            assert (current_chip().name, jax.device_count()) == ("h100", 2)
        assert answers() == outer != before
        assert jax.config.values == options
        raise ZeroDivisionError
    assert (answers(), current_chip()) == (before, None)
    with pytest.raises(RuntimeError):
        jax.devices("tpu")


def test_caches_are_keyed_by_chip_in_every_thread():
    traced = []

    @jax.jit
    def kind_length():
        traced.append(jax.devices()[0].device_kind)
        return len(traced[-1])

    for _ in range(2):
        assert kind_length() == len("cpu")
        for name in ("tpu-v6e", "tpu-7x"):
            with showing(name):
                thread = threading.Thread(target=kind_length)
                thread.start()
                thread.join()
                assert kind_length() == len(find_chip(name).device_kind)
    assert traced == ["cpu", "TPU v6 lite", "TPU7x"]


def test_persistent_cache_is_keyed_by_chip():
    from jax._src import cache_key, compiler

    module = jax.jit(jnp.sin).lower(1.0).compiler_ir()

    def key():
        device = jax.devices()[0]
        return cache_key.get(module, np.array([device]), compiler.get_compile_options(1, 1), device.client)

    keys = {key()}
    for name in ("tpu-v6e", "tpu-7x", "h100"):
        with showing(name):
            keys.add(key())
    assert len(keys) == 4


def test_a_mesh_and_its_arrays_move_between_chips():
    mesh = jax.make_mesh((8,), ("x",))
    x = jax.device_put(np.zeros(8, np.int32), NamedSharding(mesh, P("x")))
    add_generation = jax.jit(jax.shard_map(lambda x: x + pltpu.get_tpu_info().generation, mesh=mesh, out_specs=P("x")))
    for name in ("tpu-v5p", "tpu-7x"):
        with showing(name), jax.set_mesh(mesh):
            x = add_generation(x)
    np.testing.assert_array_equal(x, 5 + 7)
    assert mesh.abstract_mesh.abstract_device.device_kind == "cpu"


@pytest.mark.parametrize(("name", "factor"), [("tpu-v6e", 2), ("h100", 3)])
def test_platform_dependent(name, factor):
    def scale(x):
        return lax.platform_dependent(x, cpu=lambda x: x, tpu=lambda x: 2 * x, default=lambda x: 3 * x)

    forms = [scale, jax.jit(scale), jax.grad(scale), jax.jit(jax.grad(scale)), lambda x: jax.vmap(scale)(x[None])[0]]
    with showing(name):
        assert [form(jnp.float32(1)) for form in forms] == [factor] * 5
    assert [form(jnp.float32(1)) for form in forms] == [1] * 5


def test_platform_dependent_without_the_chips_branch():
    with showing("h100"), pytest.raises(NotImplementedError, match="cuda"):
        lax.platform_dependent(1.0, cpu=jnp.sin, tpu=jnp.cos)


def test_compiler_options():
    options = {"xla_tpu_scoped_vmem_limit_kib": 65536, "xla_gpu_enable_latency_hiding_scheduler": True}
    with showing("tpu-v6e"):
        assert jax.jit(jnp.negative, compiler_options=options)(1) == -1
        assert jax.jit(jnp.negative).lower(1).compile(options)(1) == -1
        with pytest.raises(Exception, match="nonsense"):
            jax.jit(jnp.negative, compiler_options={"nonsense": 1})(1)


@pytest.mark.parametrize("name", [*TPUS, "h100"])
@pytest.mark.parametrize("shape", [(1,), (3,), (2, 2), (2, 3), (8,), (4, 2), (2, 2, 2)])
def test_meshes(name, shape):
    count = int(np.prod(shape))
    for shown in (count, 8):
        with showing(name, shown):
            mesh = jax.make_mesh(shape, tuple("xyz"[: len(shape)]))
            assert sorted(device.id for device in mesh.devices.flat) == list(range(count))
    with showing(name, count):
        assert mesh_utils.create_device_mesh(shape).shape == shape


def test_slices_have_real_shapes():
    assert [slice_shape(n, 2) for n in (1, 4, 8, 256)] == [(1, 1, 1), (2, 2, 1), (2, 4, 1), (16, 16, 1)]
    assert [slice_shape(n, 3) for n in (4, 8, 16, 64, 256)] == [(2, 2, 1), (2, 2, 2), (2, 2, 4), (4, 4, 4), (4, 8, 8)]


def test_too_many_devices():
    with pytest.raises(UsageError, match="JAX_NUM_CPU_DEVICES=9"), showing("tpu-v6e", 9):
        pass
    assert current_chip() is None


def test_memories():
    with showing("tpu-v6e"):
        device = jax.devices()[0]
        host = jnp.ones(1).sharding.with_memory_kind("pinned_host")
        x = jax.device_put(np.ones(1024, np.float32), host)
        assert x.sharding.memory_kind == "pinned_host"
        assert jax.jit(lambda x: jax.device_put(x, jax.memory.Space.Device) + 1)(x)[0] == 2
        assert jax.jit(lambda x: x * 2, out_shardings=host)(jnp.ones(4)).sharding.memory_kind == "pinned_host"
        stats = device.memory_stats()
        assert 4096 <= stats["bytes_in_use"] < stats["bytes_limit"] == find_chip("tpu-v6e").hbm_bytes


@pytest.mark.parametrize(("name", "platform"), [("tpu-v6e", "tpu"), ("h100", "cuda")])
def test_export(name, platform):
    with showing(name):
        exported = jax.export.export(jax.jit(jnp.negative))(1.0)
        assert exported.platforms == (platform,)
        assert exported.call(1.0) == -1


def test_callbacks_still_run():
    seen = []
    with showing("tpu-v6e"):
        jax.jit(lambda x: jax.debug.callback(seen.append, x))(1)
        assert jax.pure_callback(np.negative, jax.ShapeDtypeStruct((), np.int32), 1) == -1
        jax.effects_barrier()
    assert seen == [1]


def test_topologies_and_clusters_ask_no_server(monkeypatch):
    from jax._src import cloud_tpu_init

    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("opened a connection"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: pytest.fail("looked up a host"))
    with showing("tpu-v5e"):
        jax.distributed.initialize()
        assert not cloud_tpu_init.running_in_cloud_tpu_vm
        assert topologies.get_topology_desc("v5e:2x2", "tpu").devices == jax.devices()[:4]
        with pytest.raises(UsageError, match="16 devices"):
            topologies.get_topology_desc("v5e:4x4", "tpu")
        with pytest.raises(UsageError, match="not a slice of tpu-v5e"):
            topologies.get_topology_desc("v4:2x2x1", "tpu")
