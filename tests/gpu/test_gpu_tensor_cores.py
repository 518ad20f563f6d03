"""`wgmma`, `tcgen05` and TMEM."""

import jax.numpy as jnp
import numpy as np
import pytest
from blocks import PAIR, TWO_THREADS, fetch, launch, load, only, operand, simulate
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from outcomes import both, like, normal

A, B = normal(2, 128, 128, dtype=np.float16)
PRODUCT = np.float32(A) @ np.float32(B)
X = normal(128, 128)
OPERANDS = operand(128, 128), operand(128, 128), plgpu.Barrier()
TMEM = plgpu.TMEM((128, 128), jnp.float32)
DONE = plgpu.Barrier(orders_tensor_core=True)


@both
def test_an_operand_is_refilled_while_wgmma_reads_it(bug):
    def kernel(a, b, out, left, right, loaded):
        def multiply(accumulator):
            fetch(b, right, loaded)
            for _ in range(2):
                plgpu.copy_gmem_to_smem(a, left, loaded)  # !
                plgpu.barrier_wait(loaded)
                plgpu.wgmma(accumulator, left, right)  # !
                plgpu.wgmma_wait(int(bug))
            return accumulator[...]

        out[...] = pl.run_scoped(multiply, plgpu.ACC((128, 128)))

    outcome = simulate(launch(kernel, like(128, 128), *OPERANDS), A, B)
    outcome.is_clean_unless(bug, "overlapping-copies", 2 * PRODUCT, tolerance=1e-4)


@both
@pytest.mark.parametrize("refiller", [0, 1], ids=["same thread", "another thread"])
def test_a_wgmma_does_not_wait_for_the_one_before(refiller, bug):
    def kernel(a, b, out, left, right, loaded, next_left, refilled, released):
        def refill():
            plgpu.barrier_wait(released)
            fetch(a, left, refilled)

        @only(0)
        def _():
            def multiply(accumulator):
                fetch(a, left, loaded)
                fetch(a, next_left, loaded)
                fetch(b, right, loaded)
                plgpu.wgmma(accumulator, left, right)  # !
                plgpu.wgmma(accumulator, next_left, right)
                if not bug:
                    plgpu.wgmma_wait(1)
                plgpu.barrier_arrive(released)
                if not refiller:
                    refill()
                return accumulator[...]

            out[...] = pl.run_scoped(multiply, plgpu.ACC((128, 128)))

        if refiller:
            only(1)(refill)

    call = launch(kernel, like(128, 128), *OPERANDS, OPERANDS[0], plgpu.Barrier(), plgpu.Barrier(), **TWO_THREADS)
    simulate(call, A, B).is_clean_unless(bug, "missing-wgmma-wait", 2 * PRODUCT, "warning", 1e-4)


@both
def test_a_wgmma_does_not_finish_another_accumulator(bug):
    def kernel(a, b, out, left, right, loaded):
        def multiply(first, second):
            plgpu.wgmma(first, left, right)  # !
            plgpu.wgmma(second, left, right)
            return plgpu.wgmma_accumulator_load(first, wait_n=None if bug else 1) + second[...]  # !

        fetch(a, left, loaded)
        fetch(b, right, loaded)
        out[...] = pl.run_scoped(multiply, *[plgpu.ACC((128, 128))] * 2)

    outcome = simulate(launch(kernel, like(128, 128), *OPERANDS), A, B)
    outcome.is_clean_unless(bug, "missing-wgmma-wait", 2 * PRODUCT, "warning", 1e-4)


@both
def test_wgmma_needs_the_fence_after_a_store(bug):
    def kernel(a, b, out, left, right, loaded):
        fetch(b, right, loaded)
        fetch(a, left, loaded)
        left[...] = left[...] * 2  # !
        if not bug:
            plgpu.commit_smem()

        def multiply(accumulator):
            plgpu.wgmma(accumulator, left, right.transpose((1, 0)))  # !

        out[...] = pl.run_state(multiply)(plgpu.ACC.init(plgpu.layout_cast(jnp.ones((128, 128)), plgpu.Layout.WGMMA)))

    outcome = simulate(launch(kernel, like(128, 128), *OPERANDS), A, B)
    outcome.is_clean_unless(bug, "missing-commit-smem", 2 * np.float32(A) @ np.float32(B.T) + 1, tolerance=1e-4)


@both
def test_an_accumulator_is_read_while_wgmma_runs(bug):
    def kernel(a, b, out, left, right, loaded):
        def multiply(accumulator):
            plgpu.wgmma(accumulator, left, right)  # !
            product = plgpu.wgmma_accumulator_load(accumulator, wait_n=int(bug))  # !
            plgpu.wgmma_wait(0)
            return product

        fetch(a, left, loaded)
        fetch(b, right, loaded)
        out[...] = pl.run_scoped(multiply, plgpu.ACC((128, 128)))

    outcome = simulate(launch(kernel, like(128, 128), *OPERANDS), A, B)
    outcome.is_clean_unless(bug, "read-before-wait", PRODUCT, tolerance=1e-4)


@pytest.mark.parametrize(
    ("fault", "code"), [(None, None), ("accumulates", "garbage-reaches-output"), ("commits early", "read-before-wait")]
)
def test_tcgen05_operations_follow_each_other(fault, code):
    def kernel(a, b, out, left, right, loaded, accumulator, done):
        fetch(a, left, loaded)
        fetch(b, right, loaded)
        plgpu.tcgen05_mma(accumulator, left, right, accumulate=fault == "accumulates")
        if fault == "commits early":
            plgpu.tcgen05_commit_arrive(done)
        plgpu.tcgen05_mma(accumulator, left, right, None if fault == "commits early" else done)
        plgpu.barrier_wait(done)
        out[...] = plgpu.async_load_tmem(accumulator)

    call = launch(kernel, like(128, 128), *OPERANDS, TMEM, DONE)
    simulate(call, A, B, device="b200", ignore=["copy-never-awaited"]).is_clean_unless(
        fault, code, 2 * PRODUCT, tolerance=1e-4
    )


@both
def test_a_tmem_store_needs_its_commit(bug):
    def kernel(x, out, tmem):
        plgpu.async_store_tmem(tmem, load(x, plgpu.Layout.TCGEN05))  # !
        if not bug:
            plgpu.commit_tmem()
        out[...] = plgpu.async_load_tmem(tmem)  # !

    simulate(launch(kernel, like(128, 128), TMEM), X, device="b200").is_clean_unless(bug, "missing-commit-tmem", X)


@both
@pytest.mark.parametrize("fenced", [False, True])
def test_a_tmem_load_is_awaited_before_an_overwrite(fenced, bug):
    def kernel(a, b, out, left, right, loaded, accumulator, done):
        fetch(a, left, loaded)
        fetch(b, right, loaded)
        for step in range(2):
            plgpu.tcgen05_mma(accumulator, left, right, done, accumulate=False)  # !
            plgpu.barrier_wait(done)
            out[step] = plgpu.async_load_tmem(accumulator)  # !
            if fenced:
                plgpu.commit_smem()
            if not bug:
                plgpu.wait_load_tmem()

    outcome = simulate(launch(kernel, like(2, 128, 128), *OPERANDS, TMEM, DONE), A, B, device="b200")
    outcome.is_clean_unless(
        bug, "missing-wait-load-tmem", np.stack([PRODUCT] * 2), "warning" if fenced else "error", 1e-4
    )


OVERWRITES = {
    "from the value": (lambda value, other: (..., 2 * value), False),
    "through a branch": (lambda value, other: (..., lax.cond(other, lambda: value, lambda: 2 * value)), False),
    "through a loop": (lambda value, other: (..., lax.fori_loop(0, 2, lambda _, each: each + 1, value)), False),
    "a part from that part": (lambda value, other: (np.s_[:, :64], 2 * value[:, :64]), False),
    "a part from another part": (lambda value, other: (np.s_[:, 64:], 2 * value[:, :64]), True),
    "from nothing": (lambda value, other: (..., plgpu.layout_cast(jnp.ones((128, 128)), plgpu.Layout.TCGEN05)), True),
}


@pytest.mark.parametrize("how", OVERWRITES)
def test_a_store_that_is_computed_from_a_tmem_load_waits_for_it(how):
    overwrite, bug = OVERWRITES[how]

    def kernel(x, out, tmem):
        plgpu.async_store_tmem(tmem, load(x, plgpu.Layout.TCGEN05))
        plgpu.commit_tmem()
        value = plgpu.async_load_tmem(tmem, layout=plgpu.Layout.TCGEN05)  # !
        where, new = overwrite(value, x[0, 0] > 0)
        plgpu.async_store_tmem(tmem.at[where], new)  # !
        plgpu.commit_tmem()
        out[...] = value

    outcome = simulate(launch(kernel, like(128, 128), TMEM), X, device="b200")
    outcome.is_clean_unless(bug, "missing-wait-load-tmem", X, "error")


@both
def test_a_tmem_load_whose_value_is_not_used_needs_no_wait(bug):
    def kernel(x, used, out, tmem):
        out[...] = start = load(x, plgpu.Layout.TCGEN05)
        plgpu.async_store_tmem(tmem, start)
        plgpu.commit_tmem()
        value = plgpu.async_load_tmem(tmem)  # !
        plgpu.async_store_tmem(tmem, -start)  # !
        plgpu.commit_tmem()
        pl.when(used[0] > 0)(lambda: out.set(value))

    outcome = simulate(launch(kernel, like(128, 128), TMEM), X, np.int32([bug]), device="b200")
    outcome.is_clean_unless(bug, "missing-wait-load-tmem", X, "error")


@both
def test_threads_hand_over_tmem_by_a_barrier_that_orders_it(bug):
    def kernel(x, out, tmem, stored):
        @only(0)
        def _():
            plgpu.async_store_tmem(tmem, load(x, plgpu.Layout.TCGEN05))  # !
            plgpu.commit_tmem()
            plgpu.barrier_arrive(stored)

        @only(1)
        def _():
            plgpu.barrier_wait(stored)
            out[...] = plgpu.async_load_tmem(tmem)  # !

    call = launch(kernel, like(128, 128), TMEM, plgpu.Barrier(orders_tensor_core=not bug), **TWO_THREADS)
    simulate(call, X, device="b200").is_clean_unless(bug, "barrier-does-not-order-tensor-core", X)


@both
def test_a_collective_mma_waits_for_the_operands_of_both_blocks(bug):
    def kernel(a, b, out, left, right, loaded, accumulator, done):
        block = lax.axis_index("block")
        for axis, source, tile in [(0, a, left), (1, b, right)]:
            if bug:
                half = pl.ds(block * 128, 128)
                plgpu.copy_gmem_to_smem(source.at[:, half] if axis else source.at[half], tile, loaded)
            else:
                partition = plgpu.CopyPartition.PARTITIONED(axis)
                plgpu.copy_gmem_to_smem(source, tile, loaded, collective_axes="block", leader_tracked=partition)
        pl.when((block == 0) | bug)(lambda: plgpu.barrier_wait(loaded))
        plgpu.tcgen05_mma(accumulator, left, right, done, accumulate=False, collective_axis="block")  # !
        plgpu.barrier_wait(done)
        out[pl.ds(block * 128, 128)] = plgpu.async_load_tmem(accumulator)

    a, b = np.vstack([A, B]), np.hstack([B, A])
    scratch = *OPERANDS[:2], plgpu.Barrier(num_arrivals=2), plgpu.TMEM((128, 256), jnp.float32, collective=True), DONE
    call = launch(kernel, like(256, 256), *scratch, **PAIR)
    outcome = simulate(call, a, b, device="b200", ignore=["garbage-reaches-output"])
    outcome.is_clean_unless(bug, "overlapping-copies", np.float32(a) @ np.float32(b), tolerance=1e-4)


def test_scales_and_sparsity():
    fp8, power = jnp.float8_e5m2, jnp.float8_e8m0fnu
    random = np.random.default_rng(0)
    kept, right = random.integers(-3, 4, (128, 128)).astype(fp8), random.integers(-3, 4, (128, 256)).astype(fp8)
    places = np.sort(random.random((128, 64, 4)).argsort()[..., :2])
    scales = 2.0 ** random.integers(-2, 3, (2, 128, 4))
    tiled = scales.reshape(2, 1, 4, 32, 1, 4).transpose(0, 1, 4, 3, 2, 5).reshape(2, 1, 1, 32, 16).astype(power)
    metadata = plgpu.format_tcgen05_sparse_metadata(jnp.asarray(places, jnp.uint2), fp8)
    given = kept, right, *tiled, metadata

    def kernel(*refs):
        *sources, out = refs[:6]
        tiles, (*extras, accumulator, loaded, done) = refs[6:11], refs[11:]
        for source, tile in zip(sources, tiles, strict=True):
            fetch(source, tile, loaded)
        plgpu.async_copy_scales_to_tmem(tiles[2], extras[0])
        plgpu.async_copy_scales_to_tmem(tiles[3], extras[1])
        plgpu.async_copy_sparse_metadata_to_tmem(tiles[4], extras[2])
        named = dict(zip(["a_scale", "b_scale", "a_sparse_metadata"], extras, strict=True))
        plgpu.tcgen05_mma(accumulator, tiles[0], tiles[1].transpose((1, 0)), done, accumulate=False, **named)
        plgpu.barrier_wait(done)
        out[...] = plgpu.async_load_tmem(accumulator)

    swizzled = plgpu.TilingTransform((8, 128)), plgpu.SwizzleTransform(128)
    scratch = [plgpu.SMEM(each.shape, each.dtype, transforms=swizzled * (each.dtype == fp8)) for each in given]
    scratch += [plgpu.TMEM((128, 4), power, layout=plgpu.TMEMLayout.SCALES_LAYOUT)] * 2
    scratch += [plgpu.TMEM((128, 128), jnp.uint2, layout=plgpu.TMEMLayout.SPARSE_METADATA_LAYOUT)]
    dense = np.zeros((128, 64, 4))
    np.put_along_axis(dense, places, np.float64(kept).reshape(places.shape), axis=2)
    factors = np.repeat(scales, 64, axis=2)
    expected = (dense.reshape(128, 256) * factors[0]) @ (np.float64(right) * factors[1]).T
    call = launch(kernel, like(128, 128), *scratch, TMEM, plgpu.Barrier(), DONE)
    simulate(call, *given, device="b200").is_clean(expected)


@both
def test_the_end_of_an_mma_is_passed_on_by_a_barrier_that_orders_it(bug):
    def kernel(a, b, out, left, right, loaded, accumulator, done, passed_on):
        @only(0)
        def _():
            fetch(a, left, loaded)
            fetch(b, right, loaded)
            plgpu.tcgen05_mma(accumulator, left, right, done, accumulate=False)  # !
            plgpu.barrier_wait(done)
            plgpu.barrier_arrive(passed_on)

        @only(1)
        def _():
            plgpu.barrier_wait(passed_on)
            out[...] = plgpu.async_load_tmem(accumulator)  # !

    scratch = *OPERANDS, TMEM, DONE, plgpu.Barrier(orders_tensor_core=not bug)
    outcome = simulate(launch(kernel, like(128, 128), *scratch, **TWO_THREADS), A, B, device="b200")
    outcome.is_clean_unless(bug, "barrier-does-not-order-tensor-core", PRODUCT, "warning", 1e-4)
