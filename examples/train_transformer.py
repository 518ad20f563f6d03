"""Trains a small transformer with splash attention, its batch split over all devices.

The program knows nothing of pallasim:

    pallasim run --device tpu-v5p --devices 4 examples/train_transformer.py
"""

import jax
import jax.numpy as jnp
from jax.experimental import mesh_utils
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

VOCABULARY, LENGTH, HEADS, HEAD_SIZE, LAYERS = 32, 128, 2, 128, 2
WIDTH = HEADS * HEAD_SIZE

assert jax.default_backend() == "tpu"
mesh = Mesh(mesh_utils.create_device_mesh((jax.device_count(),)), ("batch",))
causal = splash.make_splash_mha_single_device(splash.MultiHeadMask([splash.CausalMask((LENGTH, LENGTH))] * HEADS))
attend = jax.shard_map(jax.vmap(causal), mesh=mesh, in_specs=P("batch"), out_specs=P("batch"), check_vma=False)


def normalize(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


@jax.checkpoint
def layer(x, weights):
    q, k, v = jnp.einsum("bld,ndhe->nbhle", normalize(x), weights["qkv"]).astype(jnp.bfloat16)
    x += jnp.einsum("bhle,hed->bld", attend(q * HEAD_SIZE**-0.5, k, v), weights["mix"])
    return x + jax.nn.gelu(normalize(x) @ weights["up"]) @ weights["down"], None


def loss_of(weights, tokens):
    x, _ = jax.lax.scan(layer, weights["embedding"][tokens[:, :-1]], weights["layers"])
    log_probabilities = jax.nn.log_softmax(normalize(x) @ weights["embedding"].T)
    return -jnp.take_along_axis(log_probabilities, tokens[:, 1:, None], -1).mean()


def train_step(weights, tokens):
    loss, gradients = jax.value_and_grad(loss_of)(weights, tokens)
    return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, weights, gradients), loss


def main():
    keys = iter(jax.random.split(jax.random.key(0), 5))

    def initial(*shape):
        return 0.03 * jax.random.normal(next(keys), shape)

    layers = {
        "qkv": initial(LAYERS, 3, WIDTH, HEADS, HEAD_SIZE),
        "mix": initial(LAYERS, HEADS, HEAD_SIZE, WIDTH),
        "up": initial(LAYERS, WIDTH, 2 * WIDTH),
        "down": initial(LAYERS, 2 * WIDTH, WIDTH),
    }
    weights = jax.device_put({"embedding": initial(VOCABULARY, WIDTH), "layers": layers}, NamedSharding(mesh, P()))
    counting = (jnp.arange(LENGTH + 1) + jnp.arange(jax.device_count())[:, None]) % VOCABULARY
    tokens = jax.device_put(counting, NamedSharding(mesh, P("batch")))

    step = jax.jit(train_step, donate_argnums=0, compiler_options={"xla_tpu_scoped_vmem_limit_kib": 65536})
    losses = []
    for number in range(4):
        weights, loss = step(weights, tokens)
        losses.append(float(loss))
        print(f"step {number}: loss {losses[-1]:.3f}")
    assert losses[-1] < losses[0]


if __name__ == "__main__":
    main()
