"""The kernels that the benchmark times. Each does work in proportion to `scale`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
IN_SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)
LANES = 16  # of a vector subcore on tpu-7x

random = np.random.default_rng(0)


@dataclass
class Workload:
    function: Callable[..., jax.Array]
    arguments: tuple[np.ndarray, ...]
    expected: np.ndarray


def floats(*shape: int, dtype: type = np.float32) -> np.ndarray:
    return random.standard_normal(shape, np.float32).astype(dtype)


def shaped_like(array: np.ndarray) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def subcores(**counts: int) -> plsc.VectorSubcoreMesh:
    return plsc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="subcore", **counts)


def matmul(scale: int) -> Workload:
    """bfloat16 blocks of 128 x 128, summed in a float32 scratch buffer."""
    x, y = floats(768 * scale, 1024, dtype=jnp.bfloat16), floats(1024, 1280, dtype=jnp.bfloat16)
    expected = (x.astype(np.float32) @ y.astype(np.float32)).astype(jnp.bfloat16)

    def kernel(x_ref, y_ref, out_ref, total_ref):
        step = pl.program_id(2)
        pl.when(step == 0)(lambda: total_ref.set(jnp.zeros_like(total_ref)))
        total_ref[...] += jnp.dot(x_ref[...], y_ref[...], preferred_element_type=jnp.float32)
        pl.when(step == pl.num_programs(2) - 1)(lambda: out_ref.set(total_ref[...].astype(out_ref.dtype)))

    block = (128, 128)
    call = pl.pallas_call(
        kernel,
        shaped_like(expected),
        grid=(6 * scale, 10, 8),
        in_specs=[pl.BlockSpec(block, lambda m, n, k: (m, k)), pl.BlockSpec(block, lambda m, n, k: (k, n))],
        out_specs=pl.BlockSpec(block, lambda m, n, k: (m, n)),
        scratch_shapes=[pltpu.VMEM(block, jnp.float32)],
    )
    return Workload(call, (x, y), expected)


def attention(scale: int) -> Workload:
    """JAX's flash attention, causal, on 1,536 tokens."""
    q, k, v = floats(3, scale, 3, 1536, 128, dtype=jnp.bfloat16)
    expected = np.empty(q.shape, q.dtype)
    for head in np.ndindex(q.shape[:2]):
        weights = np.tril(np.exp(q[head].astype(np.float32) @ k[head].astype(np.float32).T / 16))
        expected[head] = weights @ v[head].astype(np.float32) / weights.sum(1, keepdims=True)
    return Workload(lambda q, k, v: flash_attention(q, k, v, causal=True, sm_scale=1 / 16), (q, k, v), expected)


def row_copies(scale: int) -> Workload:
    """Shuffles rows through two buffers, fetching one while it stores the other."""
    count = 500 * scale
    rows, order = floats(count, 8, 128), random.permutation(count).astype(np.int32)

    def kernel(order_ref, rows_ref, out_ref, buffers, arrivals):
        def fetch(i):
            return pltpu.make_async_copy(rows_ref.at[order_ref[i]], buffers.at[i % 2], arrivals.at[i % 2])

        fetch(0).start()

        @pl.loop(0, count)
        def _(i):
            pl.when(i + 1 < count)(lambda: fetch(i + 1).start())
            fetch(i).wait()
            pltpu.sync_copy(buffers.at[i % 2], out_ref.at[i])

    scratch = [pltpu.VMEM((2, 8, 128), jnp.float32), pltpu.SemaphoreType.DMA((2,))]
    call = pl.pallas_call(
        kernel, shaped_like(rows), in_specs=[IN_SMEM, IN_HBM], out_specs=IN_HBM, scratch_shapes=scratch
    )
    return Workload(call, (order, rows), rows[order])


def scalar_loop(scale: int) -> Workload:
    """A histogram in SMEM."""
    keys = random.integers(0, 32, 1000 * scale, np.int32)
    expected = np.bincount(keys, minlength=32).astype(np.int32)

    def kernel(keys_ref, counts_ref):
        @pl.loop(0, 32)
        def _(key):
            counts_ref[key] = 0

        @pl.loop(0, keys.size)
        def _(i):
            counts_ref[keys_ref[i]] += 1

    call = pl.pallas_call(kernel, shaped_like(expected), in_specs=[IN_SMEM], out_specs=IN_SMEM)
    return Workload(call, (keys,), expected)


def sweeps_on_a_subcore(x: np.ndarray, sweeps: int) -> Workload:
    def kernel(x_ref, out_ref, local):
        pltpu.sync_copy(x_ref, local)

        @pl.loop(0, sweeps * (x.size // LANES))
        def _(step):
            lanes = pl.ds(lax.rem(step, x.size // LANES) * LANES, LANES)
            local[lanes] = local[lanes] * 5 + 1

        pltpu.sync_copy(local, out_ref)

    expected = x
    for _ in range(sweeps):
        expected = expected * 5 + 1
    mesh, scratch = subcores(num_cores=1, num_subcores=1), [pltpu.VMEM(x.shape, x.dtype)]
    return Workload(pl.kernel(kernel, out_type=shaped_like(x), mesh=mesh, scratch_types=scratch), (x,), expected)


def sparsecore_loop(scale: int) -> Workload:
    """A thousand updates of one vector each."""
    return sweeps_on_a_subcore(random.integers(0, 100, 1000 * LANES, np.int32), scale)


def hot_loop(scale: int) -> Workload:
    """Two million of the same."""
    return sweeps_on_a_subcore(random.integers(0, 100, 1000 * LANES, np.int32), 2000 * scale)


def gather_rows(table: jax.Array, ids: jax.Array, batch: int) -> jax.Array:
    """Every subcore of the chip takes a share of `ids`, and gathers `batch` rows at a time."""
    mesh = subcores()
    share = ids.size // (mesh.num_cores * mesh.num_subcores)

    def kernel(table_ref, ids_ref, out_ref, local_ids, rows):
        first = (lax.axis_index("core") * mesh.num_subcores + lax.axis_index("subcore")) * share

        @pl.loop(0, share, step=batch)
        def _(done):
            pltpu.sync_copy(ids_ref.at[pl.ds(first + done, batch)], local_ids)
            pltpu.sync_copy(table_ref.at[local_ids], rows)
            pltpu.sync_copy(rows, out_ref.at[pl.ds(first + done, batch)])

    scratch = [pltpu.VMEM((batch,), jnp.int32), pltpu.VMEM((batch, table.shape[1]), table.dtype)]
    gathered = jax.ShapeDtypeStruct((ids.size, table.shape[1]), table.dtype)
    return pl.kernel(kernel, out_type=gathered, mesh=mesh, scratch_types=scratch)(table, ids)


def embedding_lookup(scale: int) -> Workload:
    """10,240 rows of a table, 32 at a time."""
    table, ids = floats(50_000, 128), random.integers(0, 50_000, 10_240 * scale, np.int32)
    return Workload(partial(gather_rows, batch=32), (table, ids), table[ids])


def passing_on(devices: int, messages: int) -> Workload:
    x = floats(devices * messages, 8, 128)

    def kernel(x_ref, out_ref, departures, arrivals):
        left = lax.rem(lax.axis_index("x") + devices - 1, devices)

        @pl.loop(0, messages)
        def _(i):
            copy = pltpu.make_async_remote_copy(x_ref.at[i], out_ref.at[i], departures, arrivals.at[i], (left,))
            copy.start()
            copy.wait()

    scratch = [pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.DMA((messages,))]
    call = pl.pallas_call(
        kernel, shaped_like(x[:messages]), in_specs=[IN_HBM], out_specs=IN_HBM, scratch_shapes=scratch
    )
    mesh, split = jax.sharding.Mesh(jax.devices()[:devices], ("x",)), jax.P("x")
    function = jax.shard_map(call, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    return Workload(function, (x,), np.roll(x, -messages, 0))


def ring(scale: int) -> Workload:
    """Eight devices, each sending 30 messages to its neighbour."""
    return passing_on(8, 30 * scale)


def neighbour_exchange(scale: int) -> Workload:
    """The same with 32 devices and 8 messages. It grows in devices."""
    return passing_on(32 * scale, 8)


def hopper_matmul(scale: int) -> Workload:
    """TMA into shared memory and `wgmma`, on tiles of 64 x 64."""
    x, y = floats(384 * scale, 512, dtype=np.float16), floats(512, 640, dtype=np.float16)
    expected = x.astype(np.float32) @ y.astype(np.float32)

    def tile(position):
        return pl.ds(position * 64, 64)

    def kernel(x_ref, y_ref, out_ref, x_smem, y_smem, barriers):
        m, n = tile(lax.axis_index("m")), tile(lax.axis_index("n"))

        def accumulate(total_ref):
            @pl.loop(0, 8)
            def _(k):
                plgpu.copy_gmem_to_smem(x_ref.at[m, tile(k)], x_smem, barriers.at[0])
                plgpu.copy_gmem_to_smem(y_ref.at[tile(k), n], y_smem, barriers.at[1])
                plgpu.barrier_wait(barriers.at[0])
                plgpu.barrier_wait(barriers.at[1])
                plgpu.wgmma(total_ref, x_smem, y_smem)
                plgpu.wgmma_wait(0)

            out_ref[m, n] = total_ref[...]

        pl.run_scoped(accumulate, plgpu.ACC((64, 64), jnp.float32))

    operand = plgpu.SMEM(
        (64, 64), jnp.float16, transforms=(plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    )
    scratch = [operand, operand, plgpu.Barrier(num_barriers=2)]
    call = plgpu.kernel(
        kernel, out_type=shaped_like(expected), scratch_types=scratch, grid=(6 * scale, 10), grid_names=("m", "n")
    )
    return Workload(call, (x, y), expected)


def hopper_grid(scale: int) -> Workload:
    """A thousand blocks, each doubling a row."""
    x = floats(1000 * scale, 256)

    def kernel(x_ref, out_ref):
        row = lax.axis_index("row")
        out_ref[row] = x_ref[row] * 2

    return Workload(plgpu.kernel(kernel, out_type=shaped_like(x), grid=(len(x),), grid_names=("row",)), (x,), x * 2)
