"""Blocks, clusters and GPUs, and what orders them."""

import jax
import numpy as np
import pytest
from blocks import PAIR, fetch, grid, launch, meet, only, operand, simulate, smem
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from outcomes import both, like, normal

X = normal(128)
ROWS = normal(4, 128)


@both
def test_nothing_orders_blocks(bug):
    def kernel(x, out):
        block = lax.axis_index("block")
        out[block] = x[block]  # !
        out[block] = out[(block + bug) % 4]  # !

    outcome = simulate(launch(kernel, like(4, 128), **grid(4)), ROWS, ignore=["garbage-reaches-output"])
    outcome.is_clean_unless(bug, "unordered-access", ROWS)


def test_blocks_that_write_the_same_bytes_get_a_warning():
    def kernel(x, out):
        out[...] = x[...]  # !

    simulate(launch(kernel, like(128), **grid(2)), X).has_fault("replicated-write", "warning")


def test_each_block_that_races_is_reported_against_one_other():
    def kernel(x, out):
        out[...] = x[...] + lax.axis_index("block").astype(X.dtype)

    [finding] = simulate(launch(kernel, like(128), **grid(50)), X).findings
    assert (finding.code, finding.count) == ("unordered-access", 49)


@both
def test_smem_does_not_outlive_its_block(bug):
    def kernel(x, out, tile):
        block = lax.axis_index("block")
        pl.when((block == 0) | (not bug))(lambda: tile.set(x[...]))
        out[block] = tile[...] + 1  # !

    call = launch(kernel, like(2, 128), smem(128), **grid(2))
    simulate(call, X).is_clean_unless(bug, "garbage-reaches-output", np.stack([X + 1] * 2))


@both
def test_the_first_block_waits_for_the_last(bug):
    def kernel(x, out):
        ready = pl.get_global(plgpu.SemaphoreType.REGULAR)

        @only(3, "block")
        def _():
            if bug:
                pl.semaphore_signal(ready)
            out[...] = x[...]  # !
            if not bug:
                pl.semaphore_signal(ready)

        @only(0, "block")
        def _():
            pl.semaphore_wait(ready)
            out[...] += 1  # !

    simulate(launch(kernel, like(128), **grid(4)), X).is_clean_unless(bug, "unordered-access", X + 1)


@both
def test_more_blocks_wait_than_the_chip_holds(bug):
    blocks = 132 + bug

    def kernel(x, out, most_of_the_smem):
        arrived = pl.get_global(plgpu.SemaphoreType.REGULAR)
        pl.semaphore_signal(arrived)
        pl.semaphore_wait(arrived, blocks, decrement=False)  # !
        only(0, "block")(lambda: out.set(x[...]))

    simulate(launch(kernel, like(128), smem(256, 128), **grid(blocks)), X).is_clean_unless(bug, "deadlock", X)


@both
def test_a_chain_of_blocks_is_ordered_from_end_to_end(bug):
    blocks = 300

    def kernel(x, out, most_of_the_smem):
        block, done = lax.axis_index("block"), pl.get_global(plgpu.SemaphoreType.REGULAR((blocks,)))
        pl.when(block > 0)(lambda: pl.semaphore_wait(done.at[block - 1]))
        only(0, "block")(lambda: out.set(x[...]) if not bug else None)
        pl.when(block < blocks - 1)(lambda: pl.semaphore_signal(done.at[block]))
        only(0, "block")(lambda: out.set(x[...]) if bug else None)
        only(blocks - 1, "block")(lambda: out.set(out[...] + 1))  # !

    call = launch(kernel, like(128), smem(256, 128), **grid(blocks))
    simulate(call, X).is_clean_unless(bug, "unordered-access", X + 1)


@both
def test_a_signal_that_nothing_waits_for(bug):
    def kernel(x, out, semaphore):
        pl.semaphore_signal(semaphore, 1 + bug)  # !
        pl.semaphore_wait(semaphore)
        out[...] = x[...]

    call = launch(kernel, like(128), plgpu.SemaphoreType.REGULAR)
    simulate(call, X).is_clean_unless(bug, "semaphore-left-nonzero", X)


@both
def test_multicast_reuse_needs_a_cluster_barrier(bug):
    def kernel(x, out, tile, loaded, consumed):
        for row in range(2):
            fetch(x.at[row], tile, loaded.at[row], collective_axes="block")
            out[lax.axis_index("block"), row] = tile[...]  # !
            plgpu.commit_smem() if bug else meet(consumed)

    x, barriers = normal(2, 256), (plgpu.Barrier(num_barriers=2), plgpu.ClusterBarrier(collective_axes=("block",)))
    outcome = simulate(launch(kernel, like(2, 2, 256), smem(256), *barriers, **PAIR), x)
    if bug:
        assert {finding.kind for finding in outcome.findings} == {"data-race"}
    else:
        outcome.is_clean(np.stack([x, x]))


@pytest.mark.parametrize(
    ("fault", "code"), [(None, None), ("alone", "deadlock"), ("other", "collective-copy-mismatch")]
)
def test_every_block_issues_the_same_collective_copy(fault, code):
    def kernel(x, out, tile, loaded):
        block = lax.axis_index("block")

        @pl.when((block == 0) | (fault != "alone"))
        def _():
            fetch(x.at[block if fault == "other" else 0], tile, loaded, collective_axes="block")
            out[block] = tile[...]

    x = normal(2, 256)
    outcome = simulate(launch(kernel, like(2, 256), smem(256), plgpu.Barrier(), **PAIR), x)
    outcome.is_clean_unless(fault, code, x[[0, 0]])


@both
def test_a_block_ends_while_another_reads_its_smem(bug):
    def kernel(x, out, tile, together):
        block = lax.axis_index("block")
        tile[...] = x[block]
        meet(together)
        out[block] = plgpu.cluster_ref(tile, {"block": 1 - block})[...]  # !
        if not bug:
            meet(together)

    call = launch(kernel, like(2, 128), smem(128), plgpu.ClusterBarrier(collective_axes=("block",)), **PAIR)
    simulate(call, ROWS).is_clean_unless(bug, "access-outside-lifetime", ROWS[1::-1])


@pytest.mark.parametrize(("seed", "workers"), [(0, 6), (1, 2)])
def test_dynamic_scheduling_runs_every_block_once(seed, workers):
    def kernel(out):
        worker = lax.axis_index("block")

        @plgpu.dynamic_scheduling_loop(("block",))
        def _(loop):
            out[loop.index[0]] = worker

    outcome = simulate(launch(kernel, like(6, dtype=np.int32), **grid(6)), device="b200", seed=seed)
    assert outcome.findings == []
    assert set(outcome.values) == set(range(workers))


def test_one_block_takes_over_all_that_have_no_room_while_the_others_wait():
    cores, spare = 148, 5  # a B200 has room for one such block on each core

    def kernel(out, _):
        done = pl.get_global(plgpu.SemaphoreType.REGULAR)

        @pl.when(lax.axis_index("block") == 0)
        def _():
            out[0] = plgpu.dynamic_scheduling_loop(("block",), init_carry=np.int32(0))(lambda _, carry: carry + 1)
            pl.semaphore_signal(done, cores)

        pl.semaphore_wait(done)

    call = launch(kernel, like(1, dtype=np.int32), smem(50_000), **grid(cores + spare))
    simulate(call, device="b200").is_clean(np.array([1 + spare]))


def test_nd_loop_covers_its_grid():
    def kernel(x, out):
        @plgpu.nd_loop((2, 2), collective_axes="block")
        def _(loop):
            row = 2 * loop.index[0] + loop.index[1]
            out[row] = x[row]

    simulate(launch(kernel, like(4, 128), **grid(3)), ROWS).is_clean(ROWS)


@both
def test_a_gpu_signals_after_its_copy_to_a_peer_has_landed(bug):
    def kernel(x, out, inbox, tile, arrived):
        peer = (lax.axis_index("gpu") + 1) % 4
        tile[...] = x[...]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(tile, plgpu.remote_ref(inbox, {"gpu": peer}))  # !
        plgpu.wait_smem_to_gmem(0, wait_read_only=bug)
        pl.semaphore_signal(arrived, device_id=peer)
        pl.semaphore_wait(arrived)
        out[...] = inbox[...]  # !

    def shifted(x):
        call = launch(kernel, [like(1, 128)] * 2, smem(1, 128), plgpu.SemaphoreType.REGULAR)
        mesh, rows = jax.sharding.Mesh(jax.devices()[:4], ("gpu",)), jax.P("gpu")
        return jax.jit(jax.shard_map(lambda x: call(x)[0], mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False))(
            x
        )

    simulate(shifted, ROWS).is_clean_unless(bug, "read-before-wait", np.roll(ROWS, 1, 0))


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="later versions lower `pallas_call` for Triton only")
@pytest.mark.filterwarnings("ignore:Using ``pl.pallas_call``")
def test_pallas_call_is_pipelined_as_jax_does_it():
    def kernel(x, out):
        out[...] = x[...] + (2 * pl.program_id(0) + pl.program_id(1)).astype(x.dtype)

    spec = plgpu.BlockSpec((64, 64), lambda i, j: (i, j), transforms=operand(64, 64).transforms)
    params = plgpu.CompilerParams(dimension_semantics=["sequential", "parallel"])
    x = np.ones((128, 128), np.float16)
    call = pl.pallas_call(kernel, jax.typeof(x), grid=(2, 2), in_specs=[spec], out_specs=spec, compiler_params=params)
    simulate(call, x).is_clean(x + np.kron([[0, 1], [2, 3]], np.ones((64, 64))))


@both
def test_a_collective_copy_has_one_target(bug):
    def kernel(x, out, tiles, loaded):
        block = lax.axis_index("block")
        for row in range(2):  # in an order of each block's own, which a shared phase allows
            slot = (row + block) % 2
            target = tiles.at[slot + 2 * block * bug]
            plgpu.copy_gmem_to_smem(x.at[slot], target, loaded, collective_axes="block")  # !
        plgpu.barrier_wait(loaded)
        out[block] = tiles[pl.ds(2 * block * bug, 2)]

    x = normal(2, 256)
    call = launch(kernel, like(2, 2, 256), smem(4, 256), plgpu.Barrier(num_arrivals=2), **PAIR)
    outcome = simulate(call, x, ignore="output-unwritten")
    outcome.is_clean_unless(bug, "collective-copy-mismatch", np.stack([x, x]))
