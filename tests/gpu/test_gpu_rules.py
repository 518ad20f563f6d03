"""What is found from shapes alone, and what is not modelled."""

import jax.numpy as jnp
import pytest
from blocks import launch, operand, simulate, smem
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from outcomes import like, normal

import pallasim

X = normal(128)


def copy(x, out, *unused):
    out[...] = x[...]


def checked(call, device):
    return pallasim.check(call, like(128), device=device)


@pytest.mark.parametrize(("kibibytes", "fits"), [(226, True), (228, False)])
def test_smem_capacity(kibibytes, fits):
    findings = checked(launch(copy, like(128), smem(kibibytes - 100, 256), smem(100, 256)), "h100")
    assert [finding.code for finding in findings] == ([] if fits else ["gpu-smem-capacity"])
    assert all(finding.kind == "out-of-memory" and finding.locations[0].file == __file__ for finding in findings)


@pytest.mark.parametrize("nested", [False, True])
def test_scopes_that_follow_each_other_share_smem(nested):
    def kernel(x, out):
        def scope(then):
            pl.run_scoped(lambda tile: (tile.at[0, :128].set(x[...]), then())[-1], smem(150, 256))

        scope(lambda: scope(lambda: None) if nested else None)
        scope(lambda: copy(x, out))

    findings = checked(launch(kernel, like(128)), "h100")
    assert [finding.code for finding in findings] == ["gpu-smem-capacity"] * nested


@pytest.mark.parametrize(("columns", "fits"), [(256, True), (264, False)])
def test_tmem_capacity(columns, fits):
    tmem = plgpu.TMEM((128, 512), jnp.float16, packed=True), plgpu.TMEM((128, columns), jnp.float32)
    findings = checked(launch(copy, like(128), *tmem), "b200")
    assert [finding.code for finding in findings] == ([] if fits else ["tmem-capacity"])


@pytest.mark.parametrize("device", ["h100", "b200"])
def test_each_generation_has_its_own_tensor_cores(device):
    def hopper(x, out, left, right):
        pl.run_scoped(lambda accumulator: plgpu.wgmma(accumulator, left, right), plgpu.ACC((64, 64)))

    def blackwell(x, out, left, right, accumulator):
        plgpu.tcgen05_mma(accumulator, left, right, accumulate=False)

    calls = {
        "h100": launch(hopper, like(128), *[operand(64, 64)] * 2),
        "b200": launch(blackwell, like(128), *[operand(128, 128)] * 2, plgpu.TMEM((128, 128), jnp.float32)),
    }
    for own, call in calls.items():
        assert {finding.code for finding in checked(call, device)} == (
            set() if own == device else {"wrong-gpu-generation"}
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_triton_is_unsupported_and_not_illegal():
    triton = pytest.importorskip("jax.experimental.pallas.triton")
    [finding] = simulate(pl.pallas_call(copy, like(128), compiler_params=triton.CompilerParams()), X).findings
    assert finding.kind == "unsupported"
    assert "Triton back end" in finding.message


@pytest.mark.parametrize(
    ("threads", "cluster", "grid", "fits"),
    [
        (8, (2, 8), (255, 257, 32767, 100_000), True),
        (9, (), (), False),
        (1, (4, 8), (), False),
        (1, (), (65536, 1), False),
        (1, (2, 1), (32768, 1), False),
        (1, (), (256, 256, 1, 1), False),
    ],
)
def test_launch_limits(threads, cluster, grid, fits):
    names = {"thread_name": "t", "cluster_names": tuple("xy"[: len(cluster)]), "grid_names": tuple("abcd"[: len(grid)])}
    call = launch(copy, like(128), num_threads=threads, cluster=cluster, grid=grid, **names)
    assert [finding.code for finding in checked(call, "h100")] == ([] if fits else ["gpu-launch-limit"])
