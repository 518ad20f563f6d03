"""The kernels that JAX ships run unmodified, match their references and raise no alarm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu import megablox, paged_attention, ragged_paged_attention
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from outcomes import normal, simulate

DEVICES = pytest.mark.parametrize("device", ["tpu-v6e", "tpu-v5p"])


def attention(q, k, v, visible):
    scores = jnp.where(visible, q @ k.swapaxes(-1, -2), -jnp.inf)
    return jax.nn.softmax(scores) @ v


def with_gradients(function):
    return jax.jit(lambda *qkv: (function(*qkv), jax.grad(lambda *xs: jnp.sin(function(*xs)).sum(), (0, 1, 2))(*qkv)))


def causal_reference(*qkv):
    return with_gradients(lambda *xs: attention(*xs, np.tri(256, dtype=bool)))(*qkv)


@DEVICES
def test_flash_attention_forward_and_backward(device):
    qkv = [normal(1, 2, 256, 128, seed=seed) * 0.3 for seed in range(3)]
    function = with_gradients(lambda *xs: flash.flash_attention(*xs, causal=True))
    simulate(function, *qkv, device=device, precision="full").is_clean(causal_reference(*qkv), 1e-4)


@DEVICES
def test_splash_attention_forward_and_backward(device):
    def function(*qkv):
        mask = splash.MultiHeadMask([splash.CausalMask((256, 256))] * 2)
        return with_gradients(splash.make_splash_mha_single_device(mask))(*qkv)

    qkv = [normal(2, 256, 128, seed=seed) * 0.3 for seed in range(3)]
    simulate(function, *qkv, device=device, precision="full").is_clean(causal_reference(*qkv), 1e-4)


@pytest.mark.parametrize(("device", "megacore"), [("tpu-v6e", None), ("tpu-v5p", "batch"), ("tpu-v5p", "kv_head")])
def test_paged_attention(device, megacore):
    q, (k, v) = normal(2, 16, 128) * 0.3, (normal(2, 8, 32, 128, seed=seed) * 0.3 for seed in (1, 2))
    lengths, pages = np.array([37, 128], np.int32), np.array([[5, 1, 7, 0], [2, 6, 3, 4]], np.int32)
    keys, values = (each[:, pages].reshape(2, 2, 128, 128).swapaxes(0, 1) for each in (k, v))
    expected = attention(q.reshape(2, 2, 8, 128), keys, values, np.arange(128) < lengths[:, None, None, None])

    def function(*arrays):
        return paged_attention.paged_attention(*arrays, pages_per_compute_block=4, megacore_mode=megacore)

    # The kernel rounds keys and values to bfloat16.
    simulate(function, q, k, v, lengths, pages, device=device).is_clean(expected.reshape(2, 16, 128), 2e-3)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_ragged_paged_attention(dtype):
    q, cache = normal(32, 8, 128, dtype=dtype), normal(8, 16, 4, 128, dtype=dtype, seed=1)
    tables = [[40, 21], [[3, 0, 6, 1], [7, 2, 4, 5]], [0, 20, 25], [2]]
    arrays = [jnp.asarray(each) for each in (q, cache, *(np.array(table, np.int32) for table in tables))]

    def function(*arrays):
        blocks = {"num_kv_pages_per_block": 2, "num_queries_per_block": 16}
        return ragged_paged_attention.ragged_paged_attention(*arrays, sm_scale=0.1, **blocks)[:25]

    simulate(function, *arrays).is_clean(ragged_paged_attention.ref_ragged_paged_attention(*arrays, sm_scale=0.1), 0.03)


@DEVICES
def test_grouped_matmul_forward_and_backward(device):
    left, right, sizes = normal(256, 200) * 0.1, normal(3, 200, 256, seed=1), np.array([100, 0, 156], np.int32)

    def with_gradient(multiply):
        return jax.jit(jax.value_and_grad(lambda *xs: jnp.sin(multiply(*xs, sizes)).mean(), (0, 1)))

    expected = with_gradient(jax.lax.ragged_dot)(left, right)
    simulate(with_gradient(megablox.gmm), left, right, device=device).is_clean(expected, 1e-5)
