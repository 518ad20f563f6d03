"""The interface between a launch and a target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pallasim.chips import Chip
from pallasim.ir import Kernel
from pallasim.machine.machine import Machine


@dataclass
class Operands:
    """One device's arrays. Inputs must not be changed. Every element of every output must be set."""

    inputs: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray]


@dataclass
class Job:
    kernel: Kernel
    chip: Chip
    programs: Sequence[Callable[..., None]]  # compiled, in the order of `kernel.programs`
    devices: Mapping[int, Operands]  # by their number in the kernel's mesh; all of them if they communicate


@dataclass(frozen=True)
class Target:
    operations: Mapping[str, Callable[..., Any]]
    run: Callable[[Machine, Job], None]
