"""A finished launch leaves nothing behind, and a kernel goes when its function does."""

import gc
import runpy
import threading
from pathlib import Path

import jax
import programs
import pytest

import pallasim
from pallasim.ir import Kernel
from pallasim.machine.buffers import Buffer
from pallasim.machine.machine import Machine

EXAMPLES = Path(__file__).parents[1] / "examples"


def alive():
    gc.collect()
    return sum(type(each) in (Kernel, Machine, Buffer) for each in gc.get_objects())


@pytest.mark.parametrize(
    ("device", "example"), [("tpu-7x", "embedding_lookup"), ("tpu-v6e", "ring_all_gather"), ("h100", "hopper_matmul")]
)
def test_nothing_of_a_launch_outlives_jaxs_caches(device, example, monkeypatch):
    monkeypatch.setattr("sys.argv", [example])
    jax.clear_caches()
    before = alive()
    with pallasim.simulate(device) as run:
        runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    assert run.launch_count
    del run
    jax.clear_caches()
    assert alive() <= before


def test_many_kernels_leave_no_objects_or_threads_without_clearing_any_cache():
    def launch_several():
        for program in [programs.clean, programs.racy, programs.warned] * 5:
            with pallasim.simulate("tpu-v6e", ignore=[programs.RACE, "output-unwritten"]):
                program()
        return alive(), sum("watchdog" not in thread.name for thread in threading.enumerate())

    assert launch_several() >= launch_several()
