"""Times pallasim with every check on. Each measurement runs in a process of its own, and its values are checked.

    python benchmarks/speed.py compare [WORKLOAD ...]   beside JAX's checking interpreter and `interpret=True`
    python benchmarks/speed.py scaling [WORKLOAD ...]   time and peak memory as the work grows

Both print a Markdown table. docs/speed.md gives the method.
"""

import multiprocessing
import os
import resource
import statistics
import sys
import textwrap
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Annotated

import typer

COMPARED = ["matmul", "attention", "row_copies", "scalar_loop", "sparsecore_loop", "hot_loop", "ring", "hopper_matmul"]
SCALED = [*COMPARED, "embedding_lookup", "neighbour_exchange", "hopper_grid"]
PEERS = ["detect_races", "interpret"]
TOO_LONG = {("detect_races", "hot_loop")}  # it would take over an hour

app = typer.Typer(help=__doc__, add_completion=False, rich_markup_mode=None)
Names = Annotated[list[str] | None, typer.Argument(help=f"any of {', '.join(SCALED)}", show_default=False)]
Limit = Annotated[float, typer.Option(help="seconds for one measurement")]


@dataclass
class Measurement:
    first: float  # seconds to lower, compile and run once
    warm: float  # the median of later runs
    memory: float  # bytes by which the process's peak rose


@contextmanager
def running_on(simulator: str, name: str) -> Iterator[None]:
    import jax
    from jax.experimental.pallas import mosaic_gpu as plgpu
    from jax.experimental.pallas import tpu as pltpu

    import pallasim

    on_gpu = name.startswith("hopper")
    if simulator == "pallasim":
        with pallasim.simulate("h100" if on_gpu else "tpu-7x", strict=True):
            yield
        return
    # JAX imports its interpreters on first use, which is no part of their speed.
    import jax._src.pallas.mosaic.interpret.interpret_pallas_call
    import jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call

    checking = plgpu.InterpretGPUParams if on_gpu else pltpu.InterpretParams
    chip = jax.sharding.AbstractDevice(device_kind="TPU7x", num_cores=1, platform="tpu")
    # A SparseCore mesh asks which chip it is for. A kernel that spans devices brings a mesh of its own.
    described = jax.sharding.AbstractMesh((), (), abstract_device=chip if name.endswith("loop") else None)
    with (
        jax.sharding.use_abstract_mesh(described),
        pltpu.force_tpu_interpret_mode(checking(detect_races=True) if simulator == "detect_races" else True),
    ):
        yield


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(simulator: str, name: str, scale: int) -> Measurement:
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["JAX_NUM_CPU_DEVICES"] = str(32 * scale if name == "neighbour_exchange" else 8)
    warnings.simplefilter("ignore")
    import jax
    import numpy as np
    import workloads

    with running_on(simulator, name):
        workload = getattr(workloads, name)(scale)
        jax.jit(lambda x: x + 1)(0).block_until_ready()  # starts XLA
        arguments, function = jax.device_put(workload.arguments), jax.jit(workload.function)
        function.trace(*arguments)
        before, seconds = peak_memory(), []
        while len(seconds) < 2 or (len(seconds) < 10 and sum(seconds) < 5):
            result, start = None, time.perf_counter()
            result = function(*arguments).block_until_ready()
            seconds.append(time.perf_counter() - start)
        memory = peak_memory() - before
    tolerance = 0 if workload.expected.dtype.kind == "i" else 0.02
    np.testing.assert_allclose(np.asarray(result, float), workload.expected.astype(float), tolerance, tolerance)
    return Measurement(seconds[0], statistics.median(seconds[1:]), memory)


def answer(reply: Connection, simulator: str, name: str, scale: int) -> None:
    try:
        reply.send(measure(simulator, name, scale))
    except Exception as error:
        print(f"{simulator} fails on {name}: {textwrap.shorten(repr(error), 200)}", file=sys.stderr)


def measure_apart(simulator: str, name: str, scale: int, limit: float) -> Measurement | None:
    """None if the simulator fails, gives wrong values or passes the limit."""
    if name not in SCALED:
        raise typer.BadParameter(f"{name!r} is not one of {', '.join(SCALED)}")
    if (simulator, name) in TOO_LONG:
        return None
    answers, reply = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("spawn").Process(target=answer, args=(reply, simulator, name, scale))
    process.start()
    process.join(limit)
    process.kill()
    return answers.recv() if answers.poll() else None


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def heading(*cells: str) -> None:
    row(*cells)
    row("---", *["---:"] * (len(cells) - 1))


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2g}" if value < 10 else f"{value:.0f}"


def times(measured: Measurement | None) -> str:
    return f"{number(measured.first * 1e3)} / {number(measured.warm * 1e3)}" if measured else "no result"


@app.command()
def compare(names: Names = None, limit: Limit = 180) -> None:
    """First and warm milliseconds of each simulator, and how many times faster pallasim is."""
    heading("first / warm, ms", "pallasim", *PEERS, *(f"speed-up over {peer}" for peer in PEERS))
    ratios: dict[str, list[tuple[float, float]]] = {peer: [] for peer in PEERS}
    for name in names or COMPARED:
        ours, *theirs = (measure_apart(simulator, name, 1, limit) for simulator in ("pallasim", *PEERS))
        cells = []
        for peer, other in zip(PEERS, theirs, strict=True):
            if ours and other:
                ratios[peer].append((other.first / ours.first, other.warm / ours.warm))
            cells.append(" / ".join(map(number, ratios[peer][-1])) if ours and other else "")
        row(name, times(ours), *map(times, theirs), *cells)
    means = [map(statistics.geometric_mean, zip(*ratios[peer], strict=True)) for peer in PEERS]
    row("geometric mean", "", *[""] * len(PEERS), *(" / ".join(map(number, each)) for each in means))


@app.command()
def scaling(names: Names = None, limit: Limit = 180) -> None:
    """pallasim's warm milliseconds and added peak memory, on a workload and on a multiple of it."""
    heading("workload", "work", "warm ms", "time", "added peak memory, MiB")
    for name in names or SCALED:
        factor = 8 if name == "neighbour_exchange" else 10
        small, large = (measure_apart("pallasim", name, scale, limit) for scale in (1, factor))
        if small and large:
            warm = f"{number(small.warm * 1e3)} → {number(large.warm * 1e3)}"
            memory = f"{small.memory / 2**20:.0f} → {large.memory / 2**20:.0f}"
            row(name, f"{factor}x", warm, f"{large.warm / small.warm:.1f}x", memory)
        else:
            row(name, f"{factor}x", "no result", "", "")


if __name__ == "__main__":
    app()
