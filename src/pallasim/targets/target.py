"""The interface between a launch and a target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pallasim.chips import Chip
from pallasim.findings import Finding
from pallasim.garbage.marks import MaybeMarks
from pallasim.ir import Kernel
from pallasim.machine.machine import Machine


@dataclass
class Operands:
    """One device's arrays. Inputs must not be changed. Every element of every output must be set."""

    inputs: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray]
    marks: Sequence[MaybeMarks] = ()  # of the inputs, if any holds garbage


@dataclass(frozen=True)
class Leftover:
    """What a launch leaves for later ones. `finding` is the fault if it is still there when the program ends."""

    finding: Finding | None


@dataclass
class Job:
    kernel: Kernel
    chip: Chip
    programs: Sequence[Callable[..., None]]  # compiled, in the order of `kernel.programs`
    devices: Mapping[int, Operands]  # by their number in the kernel's mesh; all of them if they communicate
    inherited: Mapping[Any, Leftover] = field(default_factory=dict)
    # The run's changes to `inherited`, with None to remove. A launch can be run many times, and only one counts.
    left: dict[Any, Leftover | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Target:
    operations: Mapping[str, Callable[..., Any]]
    run: Callable[[Machine, Job], None]
