"""What a report costs: CPU time with and without one, side by side, and the size of the page for a million events.

python benchmarks/report_cost.py [WORKLOAD ...]
"""

import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallasim

NAMES = ["matmul", "attention", "row_copies", "scalar_loop", "hot_loop", "ring", "embedding_lookup", "hopper_matmul"]
REPEATS = 5


def seconds(action: Callable[[], Any]) -> float:
    start = time.process_time()
    jax.block_until_ready(action())
    return time.process_time() - start


def whole_run(device: str, workload: workloads.Workload, report: Path | None) -> float:
    """Lowering, compiling, one launch and writing the page."""
    jax.clear_caches()
    function = pallasim.simulate(device, report=report)(jax.jit(workload.function))
    return seconds(lambda: function(*workload.arguments))


def later_launch(device: str, workload: workloads.Workload, report: Path | None) -> float:
    with pallasim.simulate(device, report=report):
        function = jax.jit(workload.function)
        return min(seconds(lambda: function(*workload.arguments)) for _ in range(REPEATS))


def compared(measure: Callable[..., float], *arguments: Any, report: Path, repeats: int = REPEATS) -> str:
    pairs = [(measure(*arguments, None), measure(*arguments, report)) for _ in range(repeats)]
    without, with_report = map(min, zip(*pairs, strict=True))
    return f"{without * 1e3:,.1f} ms | {with_report / without:.2f}"


def million_events() -> workloads.Workload:
    """A third each of copies, waits and additions."""
    x, rounds = np.ones((8, 128), np.float32), 333_334

    def kernel(x_ref, out_ref, buffer):
        out_ref[...] = jnp.zeros_like(out_ref)

        @pl.loop(0, rounds)
        def _(_):
            pltpu.sync_copy(x_ref, buffer)
            out_ref[...] += buffer[...]

    scratch = [pltpu.VMEM(x.shape, x.dtype)]
    call = pl.pallas_call(kernel, workloads.shaped_like(x), in_specs=[workloads.IN_HBM], scratch_shapes=scratch)
    return workloads.Workload(call, (x,), x * rounds)


def main(names: list[str], report: Path) -> None:
    print("| Workload | Whole run | With a report | A later launch | With a report |\n" + "| --- " * 5 + "|")
    for name in names or NAMES:
        device = "h100" if name.startswith("hopper") else "tpu-7x"
        with pallasim.simulate(device):
            workload = getattr(workloads, name)(1)
        cells = [compared(measure, device, workload, report=report) for measure in (whole_run, later_launch)]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    if not names:
        print(f"| A million events | {compared(whole_run, 'tpu-7x', million_events(), report=report, repeats=2)} | | |")
        print(f"\nThe page for a million events has {report.stat().st_size / 1e6:.2f} MB.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        main(sys.argv[1:], Path(directory) / "report.html")
