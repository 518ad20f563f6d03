"""Blocks that are open in several threads or tasks at once, and the workers that they start."""

import asyncio
import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import jax
import numpy as np
import programs
import pytest
from jax.experimental import io_callback
from programs import RACE, codes_of

import pallasim
from pallasim import KernelError, UsageError, simulate

inside_a_run_or_not = pytest.mark.parametrize("outer", [nullcontext, lambda: simulate("tpu-v6e")])


def in_threads(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(function) for function in functions]]


def in_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


@inside_a_run_or_not
@pytest.mark.parametrize("via", [lambda program: program(), in_a_thread, in_threads], ids=["direct", "thread", "pool"])
def test_each_thread_gets_its_own_findings(outer, via):
    together = threading.Barrier(2, timeout=60)

    def block(program):
        return lambda: codes_of(lambda: (together.wait(), via(program), together.wait()))

    with outer():
        assert in_threads(block(programs.racy), block(programs.clean)) == [[RACE], []]


def test_one_compiled_function_serves_two_threads():
    together, racy = threading.Barrier(2, timeout=60), jax.jit(programs.racy)

    def count(launches):
        with pytest.raises(KernelError), simulate("tpu-v6e") as run:
            together.wait()
            for _ in range(launches):
                racy()
            together.wait()
        return run.launch_count

    assert in_threads(lambda: count(30), lambda: count(20)) == [30, 20]


def test_a_block_waits_for_a_call_that_a_worker_has_begun():
    begun, closing = threading.Event(), threading.Event()

    def pause():
        begun.set()
        closing.wait()
        return np.int32(1)

    @jax.jit
    def late():
        return jax.lax.fori_loop(0, io_callback(pause, np.int32(0)), lambda _, x: x + programs.racy().sum(), 0.0)

    with ThreadPoolExecutor() as pool:
        assert codes_of(lambda: (pool.submit(late), begun.wait(), closing.set())) == [RACE]


def test_a_worker_that_is_older_than_the_block_is_simulated():
    work = queue.Queue()
    with simulate("tpu-v5e") as outer:
        thread = threading.Thread(target=lambda: work.get()())
        thread.start()
        assert codes_of(lambda: (work.put(programs.racy), thread.join())) == [RACE]
    assert outer.findings == []


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_refusal_that_ends_a_worker_fails_the_block():
    with pytest.raises(KernelError, match="Loads are only allowed"), simulate("tpu-v6e"):
        in_a_thread(programs.refused)


@inside_a_run_or_not
def test_threads_take_turns_with_different_chips(outer):
    def kind(device):
        with simulate(device):
            programs.clean()
            return jax.devices()[0].device_kind

    with outer():
        assert in_threads(lambda: kind("tpu-v4"), lambda: kind("tpu-v5p")) == ["TPU v4", "TPU v5"]


def test_different_chips_that_wait_for_each_other_are_refused():
    opened, tried = threading.Event(), threading.Event()

    def second():
        opened.wait()
        with ExitStack() as stack, pytest.raises(UsageError, match=r"cannot simulate h100 .* tpu-v6e"):
            stack.callback(tried.set)
            stack.enter_context(simulate("h100"))

    assert in_threads(lambda: codes_of(lambda: (opened.set(), tried.wait(), programs.racy())), second)[0] == [RACE]


def test_a_worker_may_nest_another_chip_while_its_starter_launches_nothing():
    opened, tried = threading.Event(), threading.Event()
    with simulate("tpu-v5e"), ThreadPoolExecutor() as pool:
        nested = pool.submit(codes_of, lambda: (opened.set(), tried.wait(), programs.racy()))
        opened.wait()
        with ExitStack() as stack, pytest.raises(UsageError, match="cannot simulate tpu-v5e"):
            stack.callback(tried.set)
            programs.clean()
        assert nested.result() == [RACE]


@inside_a_run_or_not
def test_each_task_gets_its_own_findings(outer):
    async def block(program, together):
        with simulate("tpu-v6e") as run:
            await together.wait()
            program()
            await asyncio.create_task(asyncio.to_thread(program))
            await together.wait()
        return run.launch_count

    async def main():
        together = asyncio.Barrier(2)
        blocks = block(programs.racy, together), block(programs.clean, together)
        return await asyncio.gather(*blocks, return_exceptions=True)

    with outer():
        error, launches = asyncio.run(main())
    assert {finding.code for finding in error.findings} == {RACE} and launches == 2


def test_a_check_takes_no_launch_of_another_thread():
    def check():
        return pallasim.check(programs.racy, device="tpu-v6e")

    assert in_threads(check, lambda: codes_of(programs.racy)) == [[], [RACE]]


def test_blocks_closed_out_of_order():
    handler = signal.getsignal(signal.SIGINT)
    with ExitStack() as first:
        earlier = first.enter_context(simulate("tpu-v5e"))
        assert codes_of(lambda: (first.close(), programs.racy())) == [RACE]
    assert earlier.findings == []
    assert (jax.default_backend(), signal.getsignal(signal.SIGINT)) == ("cpu", handler)


def test_a_generator_that_is_closed_inside_its_block():
    def steps():
        with simulate("tpu-v6e"):
            yield programs.racy()

    next(generator := steps())
    with pytest.raises(KernelError):
        generator.close()
