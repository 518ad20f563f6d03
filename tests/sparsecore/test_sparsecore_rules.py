"""The loads and stores that JAX's lowering refuses, and buffers that do not fit."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc
from subcores import LANES, both, in_vmem, run, shared, smem, subcore, vmem

SCRATCH = (vmem(32), vmem(16, 16), vmem(64, dtype=jnp.bfloat16), smem(16), shared(16))


def test_every_offending_line_is_reported_at_once():
    def kernel(x, out, v, square, halves, s, everyones):
        lanes = jnp.arange(16)
        v[pl.ds(0, 16)] = lanes + s[0]
        s[0] = v[3]  # sc-scalar-load
        v[3] = 1  # sc-scalar-store
        square[0] = s[...]  # sc-array-load-from-smem
        s[...] = lanes  # sc-array-store-to-smem
        square[0] = v[pl.ds(0, 16, 2)]  # sc-strided-access
        square[:, 3] = lanes  # sc-index-after-slice
        plsc.store_compressed(s.at[1], s[0], mask=s[2] > 0)  # sc-masked-scalar
        plsc.addupdate(s.at[1], s[0])  # sc-atomic-scalar-add
        v[...] = jnp.zeros(32, jnp.int32)  # sc-vector-shape
        halves[pl.ds(0, 16)] = jnp.zeros(16, jnp.bfloat16)  # sc-vector-shape
        halves[pl.ds(0, 32)] = jnp.zeros(32, jnp.bfloat16)
        square[1] = x[...]  # sc-no-direct-access
        everyones[...] = lanes  # sc-no-direct-access
        square[2] = plsc.load_gather(x, [lanes])  # sc-gather-from-hbm

    pairs = run(kernel, [LANES], LANES, *SCRATCH).codes_by_comment()
    assert len(pairs) == 13
    assert all(code == comment for code, comment in pairs), pairs


ACCESSES = [
    "v[3]",
    "v[pl.ds(3, 1)]",
    "v[pl.ds(s[0], 16)]",
    "v[...]",
    "v[::2]",
    "v.at[pl.ds(16, 16)][...]",
    "square.bitcast(jnp.float32)[1]",
    "square[3]",
    "square[3:4]",
    "square[3:4, 5]",
    "square[:, 3]",
    "square[:, 3:4]",
    "square.at[:, 3][...]",
    "square.at[:, 3][pl.ds(0, 16)]",
    "square.at[2][7]",
    "halves[pl.ds(0, 32)]",
    "halves[pl.ds(0, 16)]",
    "s[s[0]]",
    "s[0:1]",
    "x[0]",
    "everyones[...]",
    "plsc.load_expanded(v.at[pl.ds(0, 16)], mask=jnp.arange(16) > 3)",
    "plsc.load_gather(s, [jnp.arange(16)])",
]


@pytest.mark.parametrize(("subcores", "layout_passes"), [(1, False), (1, True), (0, True)])
def test_the_rules_name_a_load_exactly_when_jax_refuses_it(subcores, layout_passes):
    def findings(*accesses):
        lines = ["def kernel(x, out, v, square, halves, s, everyones):", *(f"    {each}" for each in accesses)]
        names = {"pl": pl, "plsc": plsc, "jnp": jnp}
        exec(compile("\n".join(lines), "accesses.py", "exec"), names)
        return run(names["kernel"], [LANES], LANES, *SCRATCH, subcores=subcores, needs_layout_passes=layout_passes)

    accesses = [each for each in ACCESSES if subcores or "jnp" not in each]
    together = findings(*accesses).findings
    assert all(finding.code.startswith("sc-") for finding in together)
    named = {accesses[finding.locations[0].line - 2] for finding in together}
    assert not [each for each in findings(*set(accesses) - named).findings if each.kind == "illegal"]
    assert all(any(each.kind == "illegal" for each in findings(access).findings) for access in named)


def test_a_finding_gives_the_real_shape_and_memory_space_and_the_kernels_own_words():
    def body(x, out):
        column = out[...][0]
        out[...] = jnp.full(16, x[1, column + 1])

    [finding] = in_vmem(body, [np.zeros((2, 32), np.int32)], LANES).findings
    assert "`plsc.load_gather(x, [jnp.full(16, 1), jnp.full(16, column + 1)])[0]`" in finding.help
    assert "one int32" in finding.locations[0].label
    assert "of shape (2, 32), in VMEM" in finding.locations[0].label


@pytest.mark.parametrize(
    "subscript", [(1, 3), (0, 37), (1, "i"), ("i", 20), (slice(None), 5), (2, slice(1, 33, 2))], ids=str
)
@pytest.mark.parametrize("stores", [False, True], ids=["load", "store"])
def test_the_suggested_fix_is_legal_and_keeps_the_meaning(subscript, stores):
    x = np.arange(16 * 40, dtype=np.int32).reshape(16, 40)
    known = tuple(13 if each == "i" else each for each in subscript)
    scalar = not x[known].shape

    def attempt(fix):
        def kernel(x, out, v, s):
            pltpu.sync_copy(x, v)
            s[0] = 13
            i, value = s[0], -7 if scalar else -jnp.arange(16)
            key, names = tuple(i if each == "i" else each for each in subscript), {"pl": pl, "plsc": plsc, "jnp": jnp}
            names |= {"v": v, "i": i, "j": i, "value": value, "key": key}
            if stores:
                exec(fix or "v[key] = value", names)
            else:
                v[15, pl.ds(0, 16)] = jnp.broadcast_to(eval(fix or "v[key]", names), 16)
            pltpu.sync_copy(v, out)

        return run(kernel, [x], x, vmem(*x.shape), smem(1))

    [finding] = attempt(None).findings
    expected = x.copy()
    if stores:
        expected[known] = -7 if scalar else -LANES
    else:
        expected[15, :16] = x[known]
    attempt(re.search("`(.*?)`", finding.help)[1]).is_clean(expected)


def copy_through(x, out, *buffers):
    for buffer in buffers:
        pltpu.sync_copy(x, buffer.at[pl.ds(0, 16)])
    pltpu.sync_copy(x, out)


@both
@pytest.mark.parametrize(("device", "words"), [("tpu-v5p", 2**17), ("tpu-v6e", 2**16), ("tpu-7x", 2**17)])
def test_a_subcores_vmem_has_the_size_of_its_chip(device, words, bug):
    result = run(copy_through, [LANES], LANES, vmem(words // 2), vmem(words // 2 + bug), device=device)
    result.is_clean_unless(bug, "sparsecore-capacity", LANES)


@both
def test_shared_vmem_takes_from_the_subcores_own(bug):
    def kernel(*refs):
        pl.when(subcore() == 0)(lambda: copy_through(*refs))

    result = run(kernel, [LANES], LANES, vmem(2**16), shared(2**20 + bug), subcores=16)
    result.is_clean_unless(bug, "sparsecore-capacity", LANES)


@both
def test_tensorcore_tiling_pads_narrow_rows(bug):
    def kernel(x, out, v):
        copy_through(x, out, v.at[0])

    result = run(kernel, [LANES], LANES, vmem(2048, 16), use_tc_tiling_on_sc=bug)
    result.is_clean_unless(bug, "sparsecore-capacity", LANES)


@both
def test_smem_is_bounded(bug):
    result = run(copy_through, [LANES], LANES, smem(2**20 if bug else 128), subcores=0)
    result.is_clean_unless(bug, "sparsecore-capacity", LANES)


@pytest.mark.parametrize("space", [smem, shared, vmem])
def test_a_scalar_subcore_has_no_vmem_to_copy_through(space):
    def kernel(x, out, buffer):
        pltpu.sync_copy(x, buffer)  # !
        pltpu.sync_copy(buffer, out)

    run(kernel, [LANES], LANES, space(16), subcores=0).is_clean_unless(space is vmem, "sc-scalar-subcore-vmem", LANES)
