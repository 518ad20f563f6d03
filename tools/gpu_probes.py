"""Compares pallasim with a real Hopper GPU, on kernels whose results depend on how the hardware behaves.

python tools/gpu_probes.py record results.npz     # on the GPU; needs only JAX
python tools/gpu_probes.py compare results.npz    # anywhere, with the same version of JAX
"""

import argparse
import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

PROBES = {}
GROUPS = np.array([100, 0, 156, 256], np.int32)


def probe(*variants, tolerance=0.0):
    """The tolerance is relative to the largest element. Without one, the values must be equal."""

    def register(function):
        for variant in variants or [()]:
            arguments = variant if isinstance(variant, tuple) else (variant,)
            name = "-".join([function.__name__, *map(str, arguments)])
            PROBES[name] = functools.partial(function, *arguments), tolerance

    return register


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def small(*shape, dtype=np.int32, seed=0):
    return np.random.default_rng(seed).integers(0, 8, shape).astype(dtype)


def launch(kernel, shape, dtype, *scratch, **mesh):
    return plgpu.kernel(kernel, out_type=jax.ShapeDtypeStruct(shape, dtype), scratch_types=scratch, **mesh)


def swizzled(shape, dtype):
    tiling = plgpu.TilingTransform((8, 128 // np.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(128)))


def send(tile, out, **options):
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(tile, out, **options)
    plgpu.wait_smem_to_gmem(0)


@probe((12, 0), (-3, 0), (4, 96), (40, 0), (-2, -32))
def clipped_load(row, column):
    def kernel(start, x, out, tile, loaded):
        plgpu.copy_gmem_to_smem(x.at[pl.ds(start[0], 8), pl.ds(start[1], 64)], tile, loaded)
        plgpu.barrier_wait(loaded)
        send(tile, out)

    call = launch(kernel, (8, 64), jnp.float32, plgpu.SMEM((8, 64), jnp.float32), plgpu.Barrier())
    return call(np.int32([row, column]), normal(16, 128))


@probe()
def load_beyond_a_view():
    def kernel(start, x, out, tile, loaded):
        plgpu.copy_gmem_to_smem(x.at[pl.ds(2, 10)].at[pl.ds(start[0], 8)], tile, loaded)
        plgpu.barrier_wait(loaded)
        send(tile, out)

    call = launch(kernel, (8, 64), jnp.float32, plgpu.SMEM((8, 64), jnp.float32), plgpu.Barrier())
    return call(np.int32([8]), normal(16, 64))


@probe((12, 0), (4, 96), (40, 0))
def clipped_store(row, column):
    def kernel(start, x, out, whole, tile):
        whole[...] = jnp.zeros(whole.shape)
        send(whole, out)
        tile[...] = x[...]
        send(tile, out.at[pl.ds(start[0], 8), pl.ds(start[1], 64)])

    call = launch(kernel, (16, 128), jnp.float32, *(plgpu.SMEM(each, jnp.float32) for each in [(16, 128), (8, 64)]))
    return call(np.int32([row, column]), normal(8, 64))


@probe(*[(op, "uint32") for op in ("add", "umin", "umax", "and", "or", "xor", "inc", "dec")], ("add", "float16"))
def reducing_store(op, dtype):
    def kernel(x, out, tile):
        for step in range(3):
            tile[...] = x[step]
            send(tile, out, reduction_op=op if step else None)

    return launch(kernel, (256,), dtype, plgpu.SMEM((256,), dtype))(small(3, 256, dtype=dtype))


@probe(*[(op, "int32") for op in ("add", "min", "max", "and", "or", "xor")], ("add", "float32"))
def atomic(op, dtype):
    def kernel(x, out, tile, done):
        thread = lax.axis_index("thread")

        def row(number):
            return plgpu.layout_cast(x[number], plgpu.Layout.WG_STRIDED((256,), vec_size=2))

        @pl.when(thread == 0)
        def _():
            tile[...] = row(2)

        plgpu.barrier_arrive(done)
        plgpu.barrier_wait(done)
        getattr(plgpu, f"atomic_{op}")(tile, row(thread))
        plgpu.barrier_arrive(done)
        plgpu.barrier_wait(done)
        out[thread] = tile[...]

    scratch = plgpu.SMEM((256,), dtype), plgpu.Barrier(num_arrivals=2)
    return launch(kernel, (2, 256), dtype, *scratch, num_threads=2, thread_name="thread")(
        small(3, 256, dtype=dtype) - 3
    )


@probe()
def barrier_indexing():
    def kernel(which, x, out, tile, barriers):
        plgpu.copy_gmem_to_smem(x, tile, barriers.at[pl.ds(1, 2)].at[which[0]].at[pl.ds(1, 3)].at[which[1]])
        plgpu.barrier_wait(barriers.at[2, 3])
        out[...] = tile[...]

    scratch = plgpu.SMEM((128,), jnp.float32), plgpu.Barrier(num_barriers=(3, 4))
    return launch(kernel, (128,), jnp.float32, *scratch)(np.int32([1, 2]), normal(128))


@probe()
def multicast():
    def kernel(x, out, tile, loaded, consumed):
        for step in range(2):
            plgpu.copy_gmem_to_smem(x.at[step], tile, loaded, collective_axes="c")
            plgpu.barrier_wait(loaded)
            send(tile, out.at[lax.axis_index("c"), step])
            plgpu.barrier_arrive(consumed)
            plgpu.barrier_wait(consumed)

    scratch = plgpu.SMEM((8, 64), jnp.float32), plgpu.Barrier(), plgpu.ClusterBarrier(collective_axes=("c",))
    return launch(kernel, (4, 2, 8, 64), jnp.float32, *scratch, cluster=(4,), cluster_names=("c",))(normal(2, 8, 64))


@probe()
def blocks_that_wait_for_each_other():
    def kernel(x, out, between):
        block, arrived = lax.axis_index("block"), pl.get_global(plgpu.SemaphoreType.REGULAR)
        between[block] = x[block] + 1
        pl.semaphore_signal(arrived)
        pl.semaphore_wait(arrived, 132, decrement=False)
        out[block] = between[131 - block]

    like = jax.ShapeDtypeStruct((132, 128), jnp.float32)
    return plgpu.kernel(kernel, out_type=[like, like], grid=(132,), grid_names=("block",))(normal(132, 128))[0]


@probe()
def union():
    def kernel(x, out, both):
        words, (_, halves) = both
        words[...] = x[...]
        out[...] = halves[...]

    members = plgpu.SMEM((512,), jnp.int32), [plgpu.SMEM((128,), jnp.int16), plgpu.SMEM((512,), jnp.int16)]
    return launch(kernel, (512,), jnp.int16, plgpu.RefUnion(*members))(np.arange(512, dtype=np.int32) * 70001)


@probe(
    ("float16", "float32"),
    ("bfloat16", "float32"),
    ("float16", "float16"),
    ("float32", "float32"),
    ("float8_e4m3fn", "float32"),
    ("int8", "int32"),
    tolerance=3e-3,
)
def wgmma(operands, result):
    def kernel(a, b, out, a_tile, b_tile, loaded):
        plgpu.copy_gmem_to_smem(a, a_tile, loaded)
        plgpu.copy_gmem_to_smem(b, b_tile, loaded)
        plgpu.barrier_wait(loaded)

        def multiply(accumulator):
            plgpu.wgmma(accumulator, a_tile, b_tile.transpose((1, 0)))
            return accumulator[...]

        out[...] = pl.run_scoped(multiply, plgpu.ACC((64, 64), result))

    dtype = jnp.dtype(operands)
    a, b = ((normal(64, 128, seed=seed) * 4).astype(dtype) for seed in range(2))
    return launch(kernel, (64, 64), result, *[swizzled((64, 128), dtype)] * 2, plgpu.Barrier(num_arrivals=2))(a, b)


@probe(tolerance=1e-3)
def example():
    matmul = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "hopper_matmul.py"))["matmul"]
    return matmul(*normal(2, 512, 512, dtype=np.float16))


@probe(None, "M", tolerance=1e-3)
def hopper_matmul(cluster):
    from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as ops

    config = ops.TuningConfig(64, 64, 64, 2, cluster_dimension=cluster and ops.MatmulDimension[cluster])
    return ops.matmul(*normal(2, 512, 512, dtype=np.float16), None, config)


@probe("forward", "causal", "backward", tolerance=3e-3)
def attention(mode):
    from jax.experimental.pallas.ops.gpu import attention_mgpu as ops

    blocks = dict.fromkeys(["block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"], 64)
    attend = functools.partial(ops.attention, config=ops.TuningConfig(64, 64, 2, causal=mode == "causal", **blocks))
    q, k, v, cotangent = normal(4, 1, 256, 2, 64, dtype=np.float16)
    return jnp.stack(jax.vjp(attend, q, k, v)[1](cotangent)) if mode == "backward" else attend(q, k, v)


@probe(tolerance=1e-3)
def ragged_dot():
    from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu as ops

    a, b = normal(512, 128, dtype=np.float16), normal(4, 128, 128, dtype=np.float16)
    blocks = dict.fromkeys(["block_m", "block_n", "block_k"], 64)
    return ops.ragged_dot(a, b, group_sizes=GROUPS, max_concurrent_steps=2, grid_block_n=1, **blocks)


def record(path):
    print(jax.devices()[0].device_kind, "with JAX", jax.__version__)
    results = {}
    for name, (run, _) in PROBES.items():
        print(name, flush=True)
        results[name] = np.asarray(jax.jit(run)())
        np.savez_compressed(path, **results)
    return 0


def compare(path):
    import pallasim

    recorded, differing = np.load(path), 0
    for name, (run, tolerance) in PROBES.items():
        with pallasim.simulate("h100"):
            simulated = np.asarray(jax.jit(run)(), np.float64)
        error = np.abs(simulated - recorded[name]).max() / (np.abs(simulated).max() or 1)
        differing += not error <= tolerance
        print(f"{name:40} {'equal' if error == 0 else f'{error:.1e}'}{'' if error <= tolerance else '  DIFFERS'}")
    print(f"{len(PROBES) - differing} of {len(PROBES)} agree")
    return bool(differing)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("path")
    options = parser.parse_args()
    raise SystemExit((record if options.action == "record" else compare)(options.path))
