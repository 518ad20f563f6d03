"""Operations that have values to get right and no fault of their own. Several are new in JAX 0.12."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from blocks import (
    PAIR,
    TWO_THREADS,
    fetch,
    grid,
    launch,
    load,
    meet,
    on_gpus,
    only,
    operand,
    send,
    simulate,
    since_0_12,
    smem,
)
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from outcomes import like, normal

X = normal(128)
SQUARE = normal(128, 128)


def test_prints_look_like_the_gpus(capsys):
    def kernel(x, out):
        pl.debug_print("block {} has {}", lax.axis_index("block"), x[1])
        out[...] = x[...]

    x = np.arange(128, dtype=np.float32)
    simulate(launch(kernel, like(128), **grid(1)), x).is_clean(x)
    assert capsys.readouterr().out == "block 0 has 1.000000\n"


def test_run_state_gives_what_its_body_returns():
    def kernel(x, out):
        start = plgpu.ACC.init(load(x, plgpu.Layout.WGMMA))
        out[...] = pl.run_state(lambda accumulator: accumulator[...] * 2)(start)

    params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    simulate(launch(kernel, like(128, 128), compiler_params=params), SQUARE).is_clean(2 * SQUARE)


def test_vmap_adds_a_grid_axis():
    def kernel(x, out):
        out[...] = x[...] + 1

    simulate(jax.vmap(launch(kernel, like(128))), SQUARE[:3]).is_clean(SQUARE[:3] + 1)


def test_members_of_a_union_in_tmem_share_columns():
    def kernel(x, out, union):
        whole, (_, second) = union
        plgpu.async_store_tmem(whole, load(x, plgpu.Layout.TCGEN05))
        plgpu.commit_tmem()
        out[...] = plgpu.async_load_tmem(second)

    union = plgpu.RefUnion(plgpu.TMEM((128, 128), jnp.float32), [plgpu.TMEM((128, 64), jnp.float32)] * 2)
    call = launch(kernel, like(128, 64), union)
    simulate(call, SQUARE, device="b200", ignore=["union-member-mismatch"]).is_clean(SQUARE[:, 64:])


def test_members_of_a_union_keep_their_logical_shapes():
    def kernel(x, out, union, loaded):
        _, tile = union
        fetch(x, tile, loaded)
        send(tile.at[pl.ds(8, 8)], out)

    x, union = SQUARE.astype(np.float16), plgpu.RefUnion(smem(128), operand(128, 128))
    simulate(launch(kernel, like(8, 128, dtype=x.dtype), union, plgpu.Barrier()), x).is_clean(x[8:16])


def test_tmem_with_a_batch_dimension():
    def kernel(x, out, tmem):
        plgpu.async_store_tmem(tmem.at[1], load(x, plgpu.Layout.TCGEN05))
        plgpu.async_store_tmem(tmem.at[0], -load(x, plgpu.Layout.TCGEN05))
        plgpu.commit_tmem()
        out[...] = plgpu.async_load_tmem(tmem.at[1])

    call = launch(kernel, like(128, 128), plgpu.TMEM((2, 128, 128), jnp.float32))
    simulate(call, SQUARE, device="b200").is_clean(SQUARE)


def test_a_store_into_another_block():
    def kernel(x, out, tile, stored, together):
        block = lax.axis_index("block")
        value = load(x.at[block], plgpu.Layout.WGMMA)
        plgpu.async_store_smem(value, tile, stored, cluster_idx=1 - block, cluster_dim="block")
        plgpu.barrier_wait(stored)
        send(tile, out.at[block])
        meet(together)

    x, barriers = (
        normal(2, 64, 64, dtype=np.float16),
        (plgpu.Barrier(), plgpu.ClusterBarrier(collective_axes=("block",))),
    )
    simulate(launch(kernel, jax.typeof(x), operand(64, 64), *barriers, **PAIR), x).is_clean(x[::-1])


def test_all_gpus_at_once():
    def kernel(x, total, gathered, arrived):
        layout = plgpu.Layout.WG_STRIDED((512,), vec_size=4)
        plgpu.multimem_store(load(x.at[0], layout), gathered.at[lax.axis_index("gpu")], ("gpu",))
        plgpu.semaphore_signal_multicast(arrived, collective_axes="gpu")
        pl.semaphore_wait(arrived, 2)
        total[0] = plgpu.layout_cast(
            plgpu.multimem_load_reduce(x.at[0], collective_axes=("gpu",), reduction_op="add"), layout
        )

    x, call = normal(2, 512), launch(kernel, [like(1, 512), like(2, 512)], plgpu.SemaphoreType.REGULAR)
    simulate(on_gpus(call, 2), x).is_clean([np.stack([x.sum(0)] * 2), np.vstack([x, x])])


@since_0_12
def test_the_barrier_semaphore():
    def kernel(x, out):
        peer, started = 1 - lax.axis_index("gpu"), plgpu.get_barrier_semaphore().at[0]
        pl.semaphore_signal(started, device_id=peer)
        pl.semaphore_wait(started)
        out[...] = plgpu.remote_ref(x, peer)[...]

    call = launch(kernel, like(1, 128), compiler_params=plgpu.CompilerParams(collective_id=0))
    simulate(on_gpus(call, 2), SQUARE[:2]).is_clean(SQUARE[1::-1])


@since_0_12
def test_a_semaphore_that_outlives_a_launch():
    def signal(semaphore):
        pl.semaphore_signal(semaphore, 2)

    def wait(semaphore, out):
        pl.semaphore_wait(semaphore)
        out[...] = pl.semaphore_read(semaphore)

    def both():
        semaphore = plgpu.alloc_semaphore()
        plgpu.kernel(signal)(semaphore)
        return plgpu.kernel(wait, out_type=like(dtype=np.int32))(semaphore)

    simulate(jax.jit(both)).is_clean(1)


@since_0_12
def test_predicates():
    def kernel(x, out, tile, loaded, together):
        thread = lax.axis_index("thread")
        plgpu.copy_gmem_to_smem(x, tile, loaded, predicate=thread == 0)
        plgpu.barrier_arrive(loaded, predicate=thread == 1)
        plgpu.barrier_wait(loaded)
        plgpu.barrier_arrive_and_wait(together)
        only(1)(lambda: plgpu.store(out, tile[...], optimized=False))

    call = launch(kernel, like(128), smem(128), *[plgpu.Barrier(num_arrivals=2)] * 2, **TWO_THREADS)
    simulate(call, X).is_clean(X)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="this version of JAX lacks it")
def test_a_skipped_copy_arrives_in_jax_0_11_only():
    def kernel(x, out, tile, loaded):
        plgpu.copy_gmem_to_smem(x, tile, loaded, predicate=lax.axis_index("block") == 1)
        plgpu.barrier_wait(loaded)  # !
        out[...] = x[...]

    outcome = simulate(launch(kernel, like(128), smem(128), plgpu.Barrier(), **grid(1)), X)
    outcome.is_clean_unless(jax.__version_info__ >= (0, 12), "deadlock", X)


@since_0_12
def test_a_multiplication_in_registers():
    def kernel(a, b, out):
        start = plgpu.layout_cast(jnp.ones((64, 8)), plgpu.Layout.MMA_ACC(a.dtype))
        product = plgpu.mma(start, load(a, plgpu.Layout.MMA_LHS(a.dtype)), load(b.T, plgpu.Layout.MMA_RHS(a.dtype)))
        plgpu.store(out, plgpu.max(product, 1), optimized=False)

    a, b = normal(64, 16, dtype=np.float16), normal(8, 16, dtype=np.float16)
    simulate(launch(kernel, like(64)), a, b).is_clean((np.float32(a) @ np.float32(b.T) + 1).max(1), 1e-5)
