"""Times the first call of kernels at the sizes that models use, as a test makes it, with every check on.

The time covers lowering, compiling and one run. Beside it stand the same result from plain `jax.numpy` in float32,
which is what a test's reference costs, and `interpret=True`. Each measurement runs in a process of its own, and counts
only if its values agree with the plain ones. Peak memory is the inputs, plus the most that the call adds, as a multiple
of the inputs and results. The output is a Markdown table.
"""

import statistics
import time
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from typing import Annotated

import typer
from measuring import (
    cpu_name,
    heading,
    in_fresh_process,
    number,
    peak_memory,
    reset_peak_memory,
    row,
    running_on,
    start_jax,
)

from pallasim.settings import default_threads

CHIPS = {
    "gated_mlp": "tpu-v6e",
    "layer_norm": "tpu-v6e",
    "attention_gradient": "tpu-7x",
    "expert_matmul": "tpu-v6e",
    "paged_attention": "tpu-v6e",
    "embedding_lookup": "tpu-7x",
    "sharded_matmul": "tpu-v6e",
    "hopper_attention": "h100",
    "blackwell_matmul": "b200",
}
MODES = ["pallasim", "plain", "interpret"]
TOLERANCE = 0.01  # of a result's largest element, and of its norm: bfloat16 keeps 8 bits


@dataclass
class Measurement:
    seconds: float
    operands: int  # bytes of the inputs and the results
    peak: int  # bytes of the inputs, and by which the call raised the process's peak


def measure(mode: str, name: str) -> Measurement:
    start_jax(devices=8)
    import jax
    import model_workloads
    import numpy as np

    # Some of JAX's kernels get warnings, which are no reason to leave them out.
    simulator = running_on(mode, CHIPS[name], one_device=name != "sharded_matmul", strict=False)
    with nullcontext() if mode == "plain" else simulator:
        workload = getattr(model_workloads, name)()
        function = jax.jit(workload.plain if mode == "plain" else workload.kernel)
        arguments = jax.block_until_ready(jax.device_put(workload.arguments))
        function.trace(*arguments)
        reset_peak_memory()
        before, start = peak_memory(), time.perf_counter()
        results = jax.block_until_ready(jax.tree.leaves(function(*arguments)))
        seconds, added = time.perf_counter() - start, peak_memory() - before
    if mode != "plain":
        for result, expected in zip(results, jax.tree.leaves(jax.jit(workload.plain)(*arguments)), strict=True):
            errors = np.ravel(np.float32(result) - np.asarray(expected))
            for order in (np.inf, 2):
                relative = np.linalg.norm(errors, order) / np.linalg.norm(np.ravel(expected), order)
                np.testing.assert_array_less(relative, TOLERANCE, "wrong values")
    inputs = sum(each.nbytes for each in arguments)
    return Measurement(seconds, inputs + sum(each.nbytes for each in results), inputs + added)


def median_of(repeats: int, limit: float, mode: str, name: str) -> Measurement | None:
    measurements = []
    for _ in range(repeats):
        if (measured := in_fresh_process(limit, measure, mode, name)) is None:
            return None
        measurements.append(measured)
    return sorted(measurements, key=lambda each: each.seconds)[repeats // 2]


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"any of {', '.join(CHIPS)}", show_default=False)] = None,
    repeats: Annotated[int, typer.Option(min=1, help="how many measurements to take the median of")] = 1,
    limit: Annotated[float, typer.Option(help="seconds for one measurement")] = 180,
) -> None:
    if unknown := [name for name in names or () if name not in CHIPS]:
        raise typer.BadParameter(f"{unknown[0]!r} is not one of {', '.join(CHIPS)}")
    print(f"{cpu_name()}, {default_threads()} cores, JAX {version('jax')}\n")
    heading("first call, ms", *MODES, "time over plain", "speed-up over interpret", "operands, MiB", "peak memory")
    over_plain: list[float] = []
    over_interpret: list[float] = []
    for name in names or CHIPS:
        ours, plain, interpret = measured = [median_of(repeats, limit, mode, name) for mode in MODES]
        times = [number(each.seconds * 1e3) if each else "no result" for each in measured]
        ratios = _ratio(ours, plain, over_plain), _ratio(interpret, ours, over_interpret)
        memory = (number(ours.operands / 2**20), f"{ours.peak / ours.operands:.1f}x") if ours else ("", "")
        row(name, *times, *ratios, *memory)
    means = [f"{statistics.geometric_mean(each):.2f}x" if each else "" for each in (over_plain, over_interpret)]
    row("geometric mean", *[""] * len(MODES), *means, "", "")


def _ratio(first: Measurement | None, second: Measurement | None, so_far: list[float]) -> str:
    if not (first and second):
        return ""
    so_far.append(first.seconds / second.seconds)
    return f"{so_far[-1]:.2f}x"


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(help=__doc__)(main)
    app()
