"""An all-gather around a ring: at each step, every device passes on the shard that it received last.

pallasim run --device tpu-v6e --devices 8 examples/ring_all_gather.py
"""

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P


def kernel(shard, gathered, sent, received):
    me, size = jax.lax.axis_index("ring"), jax.lax.axis_size("ring")
    left, right = {"ring": (me - 1) % size}, {"ring": (me + 1) % size}

    # The device that writes here must know that this one has entered the kernel.
    barrier = pltpu.get_barrier_semaphore()
    pl.semaphore_signal(barrier, device_id=left)
    pl.semaphore_wait(barrier)

    pltpu.sync_copy(shard, gathered.at[me])

    @pl.loop(0, size - 1)
    def _(step):
        latest = gathered.at[(me - step) % size]
        # The left neighbour can run steps ahead. With a single `received`, its later copy could satisfy this wait.
        pltpu.async_remote_copy(latest, latest, sent, received.at[step], right).wait()


def all_gather(shard: jax.Array) -> jax.Array:
    size, in_hbm = jax.lax.axis_size("ring"), pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(
        kernel,
        # Typed as the same on every device, which pallasim checks.
        jax.ShapeDtypeStruct((size, *shard.shape), shard.dtype, manual_axis_type=jax.sharding.ManualAxisType()),
        in_specs=[in_hbm],
        out_specs=in_hbm,
        scratch_shapes=[pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.DMA((size,))],
        compiler_params=pltpu.CompilerParams(collective_id=0),
    )(shard)


if __name__ == "__main__":
    count = jax.device_count()
    mesh = jax.make_mesh((count,), ("ring",))
    x = np.random.default_rng(0).standard_normal((count * 8, 128), np.float32)
    sharded = jax.device_put(x, jax.NamedSharding(mesh, P("ring")))
    gathered = jax.jit(jax.shard_map(all_gather, mesh=mesh, out_specs=P()))(sharded)
    np.testing.assert_array_equal(gathered, x.reshape(count, 8, 128))
    print(f"each of {count} devices has all {count} shards")
