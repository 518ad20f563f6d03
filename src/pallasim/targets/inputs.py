"""Finds inputs that a launch has changed.

A kernel gets XLA's own buffer for an input that no pipeline copies, and XLA takes it to be unchanged unless it is
aliased (`_mpmd_map_abstract_eval` in JAX 0.12's pallas/mpmd.py refuses the same for `pl.kernel`). Comparing bytes
covers stores and copies of every kind, from any core or device, and passes those that are masked, empty or skipped.
"""

from collections.abc import Mapping

import numpy as np

from pallasim.dtypes import raw_bits
from pallasim.findings import Finding
from pallasim.ir import Allocation, Kernel
from pallasim.machine.machine import Machine
from pallasim.machine.views import View
from pallasim.targets.target import Job


def check_inputs(machine: Machine, job: Job, number: int, views: Mapping[Allocation, View]) -> None:
    kernel = job.kernel
    for position, (allocation, given) in enumerate(zip(kernel.inputs, job.devices[number].inputs, strict=True)):
        # Nothing can rely on what `lax.empty` holds, so kernels take their scratch in HBM from it.
        free = position in kernel.aliases or position in kernel.surroundings.empty_inputs or kernel.is_blank(allocation)
        if allocation in kernel.written and allocation.type.holds == "data" and not free:
            changed = np.count_nonzero(raw_bits(views[allocation].array) != raw_bits(given))
            if changed:
                note = f"on {job.chip.name}, device {number}, {changed} of its {given.size} elements change"
                machine.report(_changed_input(kernel, allocation, note))


def _changed_input(kernel: Kernel, allocation: Allocation, note: str) -> Finding:
    writers = [op for op in kernel.walk() if any(allocation in ref.roots for ref in op.named(*op.signature.writes))]
    locations = {op.site: op.site.labelled(f"writes `{allocation.name}`") for op in writers}
    locations.setdefault(kernel.site, kernel.site.labelled("XLA takes the inputs of this launch to be unchanged"))
    return Finding(
        kind="broken-contract",
        code="input-overwritten",
        message=f"`{kernel.name}` changes its input `{allocation.name}`, which is not aliased to an output",
        locations=tuple(locations.values()),
        notes=(note, "every other use of that array can see the change; here the array keeps its values"),
        help="alias the input to an output with `input_output_aliases`, or pass a `jax.new_ref`",
    )
