"""Faults across devices, each beside its legal near miss, under several schedules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.all_gather import all_gather
from outcomes import both, like, simulate
from rings import BLOCK, DMA, HBM, REGULAR, SHARD, SHIFTED, X, call, me, meet, neighbour, on_mesh

seeds = pytest.mark.parametrize("seed", [0, 1, 2])


@both
@seeds
def test_write_before_the_receiver_has_entered(bug, seed):
    def kernel(x, out, sent, received):
        meet(pltpu.get_barrier_semaphore(), 1 if bug else -1)
        pltpu.async_remote_copy(x, out, sent, received, neighbour(1)).wait()  # !

    outcome = simulate(on_mesh(call(kernel, DMA, DMA, collective_id=0)), X, seed=seed)
    outcome.is_clean_unless(bug, "access-outside-lifetime", SHIFTED)


@both
def test_skipping_the_default_barrier(bug):
    def kernel(x, out, sent, received):
        pltpu.async_remote_copy(x, out, sent, received, neighbour(1)).wait()  # !

    outcome = simulate(on_mesh(call(kernel, DMA, DMA, skip_device_barrier=bug)), X)
    outcome.is_clean_unless(bug, "access-outside-lifetime", SHIFTED)


@both
@seeds
def test_signal_before_the_receiver_has_entered(bug, seed):
    def kernel(x, out, ready):
        meet(pltpu.get_barrier_semaphore(), -1)
        pl.semaphore_signal(ready, device_id=neighbour(2 if bug else 1))  # !
        pl.semaphore_wait(ready)
        out[...] = x[...]

    outcome = simulate(on_mesh(call(kernel, REGULAR, collective_id=0)), X, seed=seed)
    outcome.is_clean_unless(bug, "access-outside-lifetime", X)


@both
@seeds
def test_write_while_the_receiver_still_uses_the_buffer(bug, seed):
    def kernel(x, out, inbox, ready, sent, received):
        inbox[...] = x[...]
        if bug:
            meet(ready, -1)
        own = inbox[...]  # !
        if not bug:
            meet(ready, -1)
        pltpu.async_remote_copy(x, inbox, sent, received, neighbour(1)).wait()  # !
        out[...] = own + inbox[...]

    outcome = simulate(on_mesh(call(kernel, BLOCK, REGULAR, DMA, DMA)), X, seed=seed)
    outcome.is_clean_unless(bug, "unordered-access", X + SHIFTED)
    if bug:
        assert all("(device " in at.label for at in outcome.findings[0].locations)


@both
@seeds
def test_fast_neighbour_laps_a_double_buffer(bug, seed):
    def kernel(x, out, slots, room, sent, received):
        out[...] = jnp.zeros_like(out)
        for step in range(4):
            if step >= 2 and not bug:
                pl.semaphore_wait(room)
            slot = slots.at[step % 2]
            pltpu.async_remote_copy(x, slot, sent, received.at[step], neighbour(1)).wait()  # !
            out[...] += slot[...]  # !
            if step < 2 and not bug:
                pl.semaphore_signal(room, device_id=neighbour(-1))

    slots = pltpu.VMEM((2, 8, 128), np.float32)
    outcome = simulate(on_mesh(call(kernel, slots, REGULAR, DMA, DMA((4,)))), X, seed=seed)
    if bug:
        outcome.findings = [each for each in outcome.findings if each.code != "overlapping-copies"]
    outcome.is_clean_unless(bug, "unordered-access", 4 * SHIFTED, tolerance=1e-6)


@both
@seeds
def test_two_senders_share_a_receive_semaphore(bug, seed):
    def kernel(x, out, inbox, sent, received):
        right = pltpu.async_remote_copy(x, inbox.at[0], sent, received.at[0], neighbour(1))  # !
        left = pltpu.async_remote_copy(x, inbox.at[1], sent, received.at[0 if bug else 1], neighbour(-1))
        right.wait()
        out[...] = inbox[0]  # !
        left.wait()

    outcome = simulate(on_mesh(call(kernel, pltpu.VMEM((2, 8, 128), np.float32), DMA, DMA((2,)))), X, seed=seed)
    outcome.is_clean_unless(bug, "unordered-access", SHIFTED)


@both
@seeds
def test_one_neighbour_can_signal_a_barrier_twice(bug, seed):
    def kernel(x, out, ready, sent, received):
        out[...] = jnp.zeros_like(out)  # !
        meet(ready.at[0], -1, 1)
        copy = pltpu.async_remote_copy(x, out, sent, received, neighbour(1))  # !
        meet(ready.at[0 if bug else 1], -1, 1)
        copy.wait()

    outcome = simulate(on_mesh(call(kernel, REGULAR((2,)), DMA, DMA)), X, seed=seed)
    outcome.is_clean_unless(bug, "unordered-access", SHIFTED)


@seeds
@pytest.mark.parametrize("waits", [(4,), (1, 1, 1, 1)])
def test_a_barrier_among_all_devices_can_be_repeated(waits, seed):
    """A signal of the second round can stand in for a late one, but it shows that every device reached the first."""

    def kernel(x, out, ready, sent, received):
        def barrier():
            for device in range(4):
                pl.semaphore_signal(ready, device_id=(device,))
            for amount in waits:
                pl.semaphore_wait(ready, amount)

        out[...] = jnp.zeros_like(out)
        barrier()
        copy = pltpu.async_remote_copy(x, out, sent, received, neighbour(1))
        barrier()
        copy.wait()

    simulate(on_mesh(call(kernel, REGULAR, DMA, DMA)), X, seed=seed).is_clean(SHIFTED)


@both
@seeds
def test_write_into_memory_that_an_earlier_scope_can_still_use(bug, seed):
    def kernel(x, out, ready, sent, received):
        def double(scratch):
            scratch[...] = 2 * x[...]
            out[...] = scratch[...]

        def exchange(inbox):
            if not bug:
                meet(ready, -1)
            pltpu.async_remote_copy(x, inbox, sent, received, neighbour(1)).wait()  # !
            out[...] += inbox[...]

        pl.run_scoped(double, BLOCK)  # !
        pl.run_scoped(exchange, BLOCK)

    outcome = simulate(on_mesh(call(kernel, REGULAR, DMA, DMA)), X, seed=seed)
    outcome.is_clean_unless(bug, "access-outside-lifetime", 2 * X + SHIFTED)


@seeds
def test_a_scoped_semaphore_can_be_signalled_for_its_next_lifetime(seed):
    def kernel(x, out):
        pl.loop(0, 4)(lambda _: pl.run_scoped(lambda ready: meet(ready, 1), REGULAR))
        out[...] = x[...]

    simulate(on_mesh(call(kernel)), X, seed=seed).is_clean(X)


@seeds
def test_an_input_block_can_receive_a_copy(seed):
    def kernel(x, spare, out, sent, received):
        pltpu.async_remote_copy(x, spare, sent, received, neighbour(1)).wait()
        out[...] = spare[...]

    simulate(on_mesh(call(kernel, DMA, DMA)), X, 2 * X, seed=seed).is_clean(SHIFTED)


@both
def test_device_outside_the_mesh(bug):
    def kernel(x, out, sent, received):
        right = me() + 1 if bug else (me() + 1) % 4
        pltpu.async_remote_copy(x, out, sent, received, (right,)).wait()  # !

    simulate(on_mesh(call(kernel, DMA, DMA)), X).is_clean_unless(bug, "no-such-device", SHIFTED)


@pytest.mark.parametrize(("rows", "code"), [(16, None), (8, "copy-never-awaited"), (24, "deadlock")])
def test_receiver_waits_for_another_size(rows, code):
    def kernel(x, out, inbox, sent, received):
        copy = pltpu.async_remote_copy(inbox.at[:16], inbox.at[16:], sent, received, neighbour(1))  # !
        copy.wait_send()
        pltpu.make_async_copy(inbox.at[:rows], inbox.at[:rows], received).wait()  # !
        out[...] = x[...]

    outcome = simulate(on_mesh(call(kernel, pltpu.VMEM((32, 128), np.float32), DMA, DMA)), X)
    if code:
        outcome.findings = [each for each in outcome.findings if each.kind != "data-race"]
    outcome.is_clean_unless(code, code, X)


@both
@seeds
def test_semaphore_left_nonzero_on_one_device(bug, seed):
    def kernel(x, out, ready):
        meet(ready, 1)

        @pl.when(me() == (1 if bug else 9))
        def _():
            pl.semaphore_signal(ready, device_id=neighbour(1))

        out[...] = x[...]

    outcome = simulate(on_mesh(call(kernel, REGULAR)), X, seed=seed)
    outcome.is_clean_unless(bug, "semaphore-left-nonzero", X)
    if bug:
        [finding] = outcome.findings
        assert "device 2" in finding.notes[0]
        assert "device 1" in finding.locations[0].label


@both
def test_deadlock_shows_its_cycle_and_folds_devices(bug):
    def kernel(x, out, sent, received):
        copy = pltpu.make_async_remote_copy(x, out, sent, received, neighbour(1))
        if bug:
            copy.wait_recv()  # !
        copy.start()  # !
        copy.wait_send()
        if not bug:
            copy.wait_recv()

    outcome = simulate(on_mesh(call(kernel, DMA, DMA)), X)
    outcome.is_clean_unless(bug, "deadlock", SHIFTED)
    if bug:
        [finding] = outcome.findings
        assert [row[0] for row in finding.table[1:]] == ["devices 0-3, core 0"]
        assert finding.notes[-1].endswith(" → ".join(f"(device {n}, core 0)" for n in (0, 3, 2, 1, 0)))


@seeds
def test_the_all_gather_in_jax_reuses_a_receive_semaphore(seed):
    def gather(x):
        mesh = jax.sharding.Mesh(jax.devices()[:4], ("ring",))
        return all_gather(x, mesh=mesh, axis_name="ring")

    x = np.tile(X, (2, 1))
    assert {finding.code for finding in simulate(gather, x, seed=seed).findings} == {"overlapping-copies"}
    simulate(gather, x, seed=seed, ignore="overlapping-copies").is_clean(x)


def test_schedules_find_a_fault_that_depends_on_timing():
    def kernel(x, out, ready):
        early = pl.semaphore_read(ready)
        meet(ready, 1)
        out[...] = x[...]

        @pl.when((me() == 1) & (early == 1))
        def _():
            pl.semaphore_signal(ready)

    run = on_mesh(call(kernel, REGULAR, out=like(16, 128)), ring=2)
    [finding] = simulate(run, X, schedules=16).findings
    seed = int(finding.notes[-1].split()[0].removeprefix("seed="))
    assert [each.code for each in simulate(run, X, seed=seed).findings] == ["semaphore-left-nonzero"]
    assert any(not simulate(run, X, seed=other).findings for other in range(16))


@both
def test_a_remote_copy_into_an_input(bug):
    def kernel(x, spare, out, sent, received):
        pltpu.async_remote_copy(x, spare, sent, received, neighbour(1)).wait()  # !
        pltpu.sync_copy(spare, out)

    def body(x):
        options = {"in_specs": [HBM, HBM], "scratch_shapes": [DMA, DMA]}
        return pl.pallas_call(kernel, SHARD, **options)(x, 2 * x if bug else pl.empty(x.shape, x.dtype))

    simulate(on_mesh(body), X).is_clean_unless(bug, "input-overwritten", SHIFTED)


@pytest.mark.skipif(not hasattr(pl, "RefUnion"), reason="new in JAX 0.12")
@both
def test_a_remote_copy_into_a_union_waits_until_its_other_members_are_done(bug):
    def kernel(x, out, sent, received, ready):
        @pl.with_scoped(pl.RefUnion(BLOCK, BLOCK))
        def scope(union):
            own, arriving = union
            own[...] = x[...]
            out[...] = own[...]
            if not bug:
                meet(ready, -1)
            pltpu.async_remote_copy(x, arriving, sent, received, neighbour(1)).wait()  # !
            out[...] += arriving[...]

        scope()

    outcome = simulate(on_mesh(call(kernel, DMA, DMA, REGULAR)), X)
    if bug:
        assert "access-outside-lifetime" in {finding.code for finding in outcome.findings}
    else:
        outcome.is_clean(X + SHIFTED)
