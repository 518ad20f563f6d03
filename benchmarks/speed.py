"""Times pallasim with every check on. Each measurement runs in a process of its own, and its values are checked.

    python benchmarks/speed.py compare [WORKLOAD ...]   beside JAX's checking interpreter and `interpret=True`
    python benchmarks/speed.py scaling [WORKLOAD ...]   time and peak memory as the work grows

Both print a Markdown table. docs/speed.md gives the method.
"""

import statistics
import time
from dataclasses import dataclass
from typing import Annotated

import typer
from measuring import heading, in_fresh_process, number, peak_memory, row, running_on, start_jax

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


def measure(simulator: str, name: str, scale: int) -> Measurement:
    start_jax(devices=32 * scale if name == "neighbour_exchange" else 8)
    import jax
    import numpy as np
    import workloads

    with running_on(simulator, "h100" if name.startswith("hopper") else "tpu-7x", one_device=name.endswith("loop")):
        workload = getattr(workloads, name)(scale)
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


def measure_apart(simulator: str, name: str, scale: int, limit: float) -> Measurement | None:
    """None if the simulator fails, gives wrong values or passes the limit."""
    if name not in SCALED:
        raise typer.BadParameter(f"{name!r} is not one of {', '.join(SCALED)}")
    if (simulator, name) in TOO_LONG:
        return None
    return in_fresh_process(limit, measure, simulator, name, scale)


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
