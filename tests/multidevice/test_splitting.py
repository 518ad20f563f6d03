"""An array that is split among devices in a simulation is what JAX would have made."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallasim


def split(whole, spec):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"))
    return jax.device_put(whole, jax.NamedSharding(mesh, spec))


@pytest.mark.parametrize("spec", [jax.P(), jax.P("a"), jax.P(None, "b"), jax.P("b", "a"), jax.P(("a", "b"))])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64, jnp.bfloat16, jnp.int4, jnp.bool_])
def test_shards_are_those_of_jax(spec, dtype):
    def describe(array):
        shards = [(each.device.id, each.index, np.asarray(each.data).tolist()) for each in array.addressable_shards]
        return array.dtype, array.committed, array.sharding, shards

    with jax.enable_x64():
        whole = jnp.asarray((np.arange(64).reshape(8, 8) % 7).astype(dtype))
    expected = describe(split(whole, spec))
    with pallasim.simulate("tpu-v6e"):
        assert describe(split(whole, spec)) == expected


def test_the_whole_and_the_split_array_can_be_donated():
    double = jax.jit(lambda x: 2 * x, donate_argnums=0)
    with pallasim.simulate("tpu-v6e"):
        whole = jnp.ones((8, 128))
        shards = split(whole, jax.P("a"))
        np.testing.assert_array_equal(double(whole), double(shards))
    assert whole.is_deleted() and shards.is_deleted()


def test_a_transfer_guard_sees_no_transfer_from_the_host():
    with pallasim.simulate("tpu-v6e"):
        whole = jnp.ones((8, 128))
        with jax.transfer_guard_host_to_device("disallow_explicit"):
            shards = split(whole, jax.P("a"))
    np.testing.assert_array_equal(shards, whole)
