"""Gathers, scatters, and compressed and atomic accesses within a subcore's VMEM."""

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc
from subcores import DMA, LANES, both, in_vmem, run, vmem

TABLE = np.arange(100, 132, dtype=np.int32)


def test_gather_and_scatter_in_two_dimensions():
    def body(x, out):
        lanes = jnp.arange(16)
        for row in range(16):
            plsc.store_scatter(out, [lanes, jnp.full(16, row)], plsc.load_gather(x, [jnp.full(16, row), lanes]))

    x = np.arange(256, dtype=np.int32).reshape(16, 16)
    in_vmem(body, [x], x).is_clean(x.T)


@both
def test_gather_past_the_end_is_legal_only_in_masked_lanes(bug):
    def body(table, out):
        indices = 3 * jnp.arange(16)
        inside = indices < 32 + 2 * bug
        out[...] = jnp.where(inside, plsc.load_gather(table, [indices], mask=inside), 0)  # !

    expected = np.where(LANES < 11, 100 + 3 * LANES, 0)
    in_vmem(body, [TABLE], LANES).is_clean_unless(bug, "load-out-of-bounds", expected)


@both
def test_scatter_before_the_start_is_legal_only_in_masked_lanes(bug):
    def body(out):
        out[...] = jnp.zeros(16, jnp.int32)
        indices = jnp.arange(16) - 1
        plsc.store_scatter(out, [indices], indices, mask=None if bug else indices >= 0)  # !

    in_vmem(body, [], LANES).is_clean_unless(bug, "index-out-of-bounds", np.where(LANES < 15, LANES, 0))


@both
def test_gather_stays_within_the_view_that_it_indexes(bug):
    def body(table, out):
        out[...] = plsc.load_gather(table.at[pl.ds(0, 16)], [jnp.arange(16) + bug])  # !

    in_vmem(body, [TABLE], LANES).is_clean_unless(bug, "load-out-of-bounds", TABLE[:16])


@both
def test_garbage_indices_are_harmless_only_in_masked_lanes(bug):
    def body(table, out, ids):
        lanes = jnp.arange(16)
        plsc.store_scatter(ids, [lanes], lanes, mask=lanes < 4)
        valid = lanes < 4 + bug
        out[...] = jnp.where(valid, plsc.load_gather(table, [ids[...]], mask=valid), 0)  # !

    result = in_vmem(body, [TABLE], LANES, vmem(16))
    if bug:
        assert "garbage-decides-control" in {finding.code for finding in result.findings}
    else:
        result.is_clean(np.where(LANES < 4, TABLE[:16], 0))


@both
def test_masked_lanes_of_an_expanding_load_are_undefined(bug):
    def body(table, out):
        odd = jnp.arange(16) % 2 == 1
        value = plsc.load_expanded(table.at[pl.ds(8, 16)], mask=odd)  # !
        out[...] = value * 2 if bug else jnp.where(odd, value, 0)

    expected = np.where(LANES % 2, 108 + LANES // 2, 0)
    in_vmem(body, [TABLE], LANES).is_clean_unless(bug, "garbage-reaches-output", expected)


@both
def test_compressed_stores_need_room_only_for_selected_lanes(bug):
    def body(table, out):
        @pl.loop(0, 32, step=16, init_carry=0)
        def _(i, count):
            x = table[pl.ds(i, 16)]
            keep = (x % 2 == 0) | (x == 101 * bug)
            plsc.store_compressed(out.at[pl.ds(count, 16)], x, mask=keep)  # !
            return count + plsc.all_reduce_population_count(keep)[0]

    in_vmem(body, [TABLE], LANES).is_clean_unless(bug, "index-out-of-bounds", TABLE[::2])


def test_of_lanes_with_one_index_the_highest_is_stored_and_all_are_added():
    def body(stored, added):
        lanes = jnp.arange(16)
        stored[...] = added[...] = jnp.zeros(16, jnp.int32)
        plsc.store_scatter(stored, [lanes // 4], lanes)
        plsc.addupdate_scatter(added, [lanes // 4], lanes, mask=lanes != 5)

    expected = tuple(np.pad(each, (0, 12)) for each in ([3, 7, 11, 15], [6, 17, 38, 54]))
    in_vmem(body, [], (LANES, LANES)).is_clean(expected)


@both
def test_atomic_adds_read_what_they_add_to(bug):
    def body(out):
        lanes = jnp.arange(16)
        if not bug:
            out[...] = jnp.zeros(16, jnp.int32)
        plsc.addupdate(out.at[...], lanes)  # !
        plsc.addupdate_compressed(out.at[...], lanes, mask=lanes >= 14)

    in_vmem(body, [], LANES).is_clean_unless(bug, "garbage-reaches-output", LANES + np.pad([14, 15], (0, 14)))


@both
def test_masked_lanes_do_not_race_a_copy(bug):
    def kernel(x, out, v, sem):
        copy = pltpu.async_copy(x, v.at[pl.ds(16, 16)], sem)
        lanes = jnp.arange(16)
        v[pl.ds(0, 16)] = lanes
        plsc.addupdate_scatter(v, [lanes + 8], lanes, mask=lanes < 8 + bug)  # !
        copy.wait()
        pltpu.sync_copy(v, out)

    expected = np.concatenate([LANES + np.maximum(LANES - 8, 0), LANES])
    run(kernel, [LANES], TABLE, vmem(32), DMA).is_clean_unless(bug, "write-before-wait", expected)


def test_a_whole_ref_can_be_printed(capfd):
    def kernel(x, out):
        pl.debug_print("row", x)
        pltpu.sync_copy(x, out)

    run(kernel, [LANES], LANES).is_clean(LANES)
    assert f"row {LANES}" in capfd.readouterr().out
