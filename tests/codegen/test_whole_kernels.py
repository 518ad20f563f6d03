"""Kernels with copies, barriers and tensor cores give the same bits and findings in every tier."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ir_programs import TIERS, bits, tier
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc
from outcomes import both, like, normal, simulate

A, B = normal(2, 128, 128, dtype=np.float16)
X = normal(32, 128)
OPERAND = plgpu.SMEM((128, 128), jnp.float16, transforms=(plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)))
ANY = pl.BlockSpec(memory_space=pl.ANY)


def in_all_tiers(function, *arguments, marked, **options):
    outcomes = []
    for name in TIERS:
        jax.clear_caches()
        with tier(name):
            outcomes.append(simulate(function, *arguments, marked=marked, **options))
    first, *others = outcomes
    for other in others:
        assert other.findings == first.findings
        np.testing.assert_equal(jax.tree.map(bits, other.values), jax.tree.map(bits, first.values))
    return first


@both
def test_a_pipeline_whose_last_block_is_partial(bug):
    def kernel(x, out):
        def step(block):
            row = 8 * pl.program_id(0) + lax.broadcasted_iota(jnp.int32, block.shape, 0)
            out[...] += jnp.where(row < 29 + bug, block[...], 0)  # !

        out[...] = jnp.zeros_like(out)
        pltpu.emit_pipeline(step, grid=(4,), in_specs=[pl.BlockSpec((8, 128), lambda i: (i, 0))])(x)

    outcome = in_all_tiers(pl.pallas_call(kernel, like(8, 128), in_specs=[ANY]), X[:29], marked=kernel)
    expected = np.pad(X[:29], [(0, 3), (0, 0)]).reshape(4, 8, 128).sum(0)
    outcome.is_clean_unless(bug, "garbage-reaches-output", expected)


@both
def test_loads_of_packed_rows(bug):
    def kernel(x, out, scratch):
        scratch[: 32 - bug] = x[: 32 - bug]
        out[...] = scratch.bitcast(jnp.uint32)[pl.ds(1, 8, 2)] >> 8  # !

    x = X.astype(jnp.bfloat16)
    call = pl.pallas_call(kernel, like(8, 128, dtype=np.uint32), scratch_shapes=[pltpu.VMEM(x.shape, x.dtype)])
    halves = np.uint32(x.view(np.uint16))
    expected = (halves[2::4] | halves[3::4] << 16) >> 8
    in_all_tiers(call, x, marked=kernel).is_clean_unless(bug, "output-unwritten", expected)


@both
def test_a_ring_of_devices(bug):
    def kernel(x, out, slots, sent, arrived):
        right = (lax.axis_index("ring") + 1) % 4
        slots[0], out[...] = x[...], x[...]

        @pl.loop(0, 3)
        def _(hop):
            ends = slots.at[hop], slots.at[hop + 1], sent.at[hop], arrived.at[hop]
            copy = pltpu.make_async_remote_copy(*ends, device_id=(right,))
            copy.start()  # !
            copy.wait_send() if bug else copy.wait()
            out[...] += slots[hop + 1]  # !
            if bug:
                copy.wait_recv()

    scratch = [pltpu.VMEM((4, 8, 128), jnp.float32), *[pltpu.SemaphoreType.DMA((3,))] * 2]

    def function(x):
        call, mesh = pl.pallas_call(kernel, like(8, 128), scratch_shapes=scratch), jax.make_mesh((4,), ("ring",))
        x = jax.device_put(x, jax.NamedSharding(mesh, rows := jax.P("ring")))
        return jax.jit(jax.shard_map(call, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False))(x)

    outcome = in_all_tiers(function, X, marked=kernel, devices=4)
    outcome.is_clean_unless(bug, "unordered-access", np.tile(X.reshape(4, 8, 128).sum(0), (4, 1)), tolerance=1e-5)


@both
@pytest.mark.parametrize("form", ["ref", "value", "constant"])
def test_a_gather_of_rows(bug, form):
    ids = np.arange(16, dtype=np.int32) * 2 + 1 + bug

    def kernel(table, given, out, own, rows):
        pltpu.sync_copy(given, own)
        indices = {"ref": own, "value": own[...], "constant": jnp.arange(16) * 2 + 1 + bug}[form]
        pltpu.sync_copy(table.at[indices], rows)  # !
        pltpu.sync_copy(rows, out)

    def function(*inputs):
        mesh = plsc.VectorSubcoreMesh(core_axis_name="c", subcore_axis_name="s", num_cores=1, num_subcores=1)
        scratch = [pltpu.VMEM((16,), jnp.int32), pltpu.VMEM((16, 128), jnp.float32)]
        return pl.kernel(kernel, out_type=like(16, 128), mesh=mesh, scratch_types=scratch)(*inputs)

    outcome = in_all_tiers(function, X, ids, marked=kernel, device="tpu-7x")
    outcome.is_clean_unless(bug, "copy-out-of-bounds", X[1::2])


@both
@pytest.mark.parametrize("transposes", [False, True])
def test_a_producer_and_a_consumer_with_wgmma(bug, transposes):
    def kernel(a, b, out, left, right, full, empty):
        @pl.when(lax.axis_index("thread") == 0)
        def _():
            @pl.loop(0, 3)
            def _(_):
                plgpu.copy_gmem_to_smem(a, left, full)  # !
                plgpu.copy_gmem_to_smem(b, right, full)
                plgpu.barrier_wait(empty)

        @pl.when(lax.axis_index("thread") == 1)
        def _():
            def multiply(accumulator):
                @pl.loop(0, 3)
                def _(_):
                    plgpu.barrier_wait(full)
                    plgpu.wgmma(accumulator, left, right.transpose((1, 0)) if transposes else right)  # !
                    plgpu.wgmma_wait(int(bug))
                    plgpu.barrier_arrive(empty)

                return accumulator[...]

            out[...] = pl.run_scoped(multiply, plgpu.ACC((128, 128)))

    scratch = OPERAND, OPERAND, plgpu.Barrier(num_arrivals=2), plgpu.Barrier()
    call = plgpu.kernel(kernel, out_type=like(128, 128), scratch_types=scratch, num_threads=2, thread_name="thread")
    expected = 3 * np.float32(A) @ np.float32(B.T if transposes else B)
    outcome = in_all_tiers(call, A, B, marked=kernel, device="h100")
    outcome.is_clean_unless(bug, "overlapping-copies", expected, tolerance=1e-4)


@both
def test_tcgen05_adds_only_to_what_was_written(bug):
    def kernel(a, b, out, left, right, total, loaded, done):
        plgpu.copy_gmem_to_smem(a, left, loaded)
        plgpu.copy_gmem_to_smem(b, right, loaded)
        plgpu.barrier_wait(loaded)

        @pl.loop(0, 2)
        def _(step):
            plgpu.tcgen05_mma(total, left, right, done, accumulate=step + bug > 0)  # !
            plgpu.barrier_wait(done)

        out[...] = plgpu.async_load_tmem(total)
        plgpu.wait_load_tmem()

    barriers = plgpu.Barrier(num_arrivals=2), plgpu.Barrier(orders_tensor_core=True)
    scratch = OPERAND, OPERAND, plgpu.TMEM((128, 128), jnp.float32), *barriers
    call = plgpu.kernel(kernel, out_type=like(128, 128), scratch_types=scratch)
    outcome = in_all_tiers(call, A, B, marked=kernel, device="b200")
    outcome.is_clean_unless(bug, "garbage-reaches-output", 2 * np.float32(A) @ np.float32(B), tolerance=1e-4)
