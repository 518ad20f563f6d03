"""What the benchmarks share: fresh processes, the simulators, peak memory and Markdown tables."""

import multiprocessing
import os
import platform
import re
import resource
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


def start_jax(devices: int) -> None:
    """Starts XLA too, which is no part of anyone's speed."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["JAX_NUM_CPU_DEVICES"] = str(devices)
    warnings.simplefilter("ignore")
    import jax

    jax.jit(lambda x: x + 1)(0).block_until_ready()


@contextmanager
def running_on(simulator: str, chip: str, one_device: bool, strict: bool = True) -> Iterator[None]:
    """`simulator` is "pallasim", or "detect_races" or "interpret" for one of JAX's interpreters."""
    import jax
    from jax.experimental.pallas import mosaic_gpu as plgpu
    from jax.experimental.pallas import tpu as pltpu

    import pallasim

    if simulator == "pallasim":
        with pallasim.simulate(chip, strict=strict):
            yield
        return
    # JAX imports its interpreters on first use, which is no part of their speed.
    import jax._src.pallas.mosaic.interpret.interpret_pallas_call
    import jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call

    on_tpu = chip.startswith("tpu")
    checking = pltpu.InterpretParams if on_tpu else plgpu.InterpretGPUParams
    device = jax.sharding.AbstractDevice(device_kind="TPU7x", num_cores=1, platform="tpu")
    # Some kernels ask which chip they are for. One that spans devices brings a mesh of its own.
    described = jax.sharding.AbstractMesh((), (), abstract_device=device if on_tpu and one_device else None)
    with (
        jax.sharding.use_abstract_mesh(described),
        pltpu.force_tpu_interpret_mode(checking(detect_races=True) if simulator == "detect_races" else True),
    ):
        yield


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak_memory() -> None:
    """Only Linux can. Elsewhere, making the inputs may have set a peak that hides a later one."""
    if (control := Path("/proc/self/clear_refs")).exists():
        control.write_text("5")  # see proc(5)


def cpu_name() -> str:
    description = Path("/proc/cpuinfo")
    model = description.exists() and re.search(r"^model name\s*: (.+)", description.read_text(), re.MULTILINE)
    return model[1] if model else platform.processor() or platform.machine()


def in_fresh_process(limit: float, measure: Callable[..., Result], *arguments: Any) -> Result | None:
    """None if `measure` raises, or takes more than `limit` seconds."""
    answers, reply = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("spawn").Process(target=_answer, args=(reply, measure, arguments))
    process.start()
    process.join(limit)
    process.kill()
    return answers.recv() if answers.poll() else None


def _answer(reply: Connection, measure: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        reply.send(measure(*arguments))
    except Exception as error:
        print(f"{' '.join(map(str, arguments))} fails: {textwrap.shorten(repr(error), 200)}", file=sys.stderr)


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def heading(*cells: str) -> None:
    row(*cells)
    row("---", *["---:"] * (len(cells) - 1))


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2g}" if value < 10 else f"{value:.0f}"
