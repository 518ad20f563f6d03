"""Programmatic dependent launch (the CUDA programming guide, and `PdlEffect` in JAX).

A kernel that has a `griddepcontrol_wait` starts as soon as the launch before has called
`griddepcontrol_launch_dependents`. That launch's outputs are complete only after the wait. XLA does not say which
inputs they are, so they are known by their contents, and by their address too if that launch had an equal input.
"""

from dataclasses import dataclass

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.machine.views import View
from pallasim.targets.gpu.leftovers import RUNNING
from pallasim.targets.gpu.ordering.blocks import ClockedGpuThread, Device
from pallasim.targets.target import Leftover


@dataclass(frozen=True)
class _Running(Leftover):
    call: object
    site: Location  # where it let the next launch start
    outputs: frozenset[tuple[int, int | None]]  # a digest, and an address where one is needed


def _digest(array: np.ndarray) -> int:
    return hash(array.tobytes())


def begin(device: Device) -> None:
    job = device.job
    running = job.inherited.get((RUNNING, device.number))
    if not isinstance(running, _Running) or running.call is not job.kernel.current_call():
        return
    for allocation, array in zip(job.kernel.inputs, job.devices[device.number].inputs, strict=True):
        # In a dry run, a blank array comes as a token, which is zero if nothing is known of it.
        has_data = allocation.type.holds == "data" and (not job.kernel.is_blank(allocation) or array)
        if has_data and running.outputs & {(_digest(array), at) for at in (None, array.ctypes.data)}:
            device.unfinished_inputs[device.operands[allocation].buffer] = running.site


def finish(device: Device) -> None:
    job, key = device.job, (RUNNING, device.number)
    if device.launches_dependents:
        operands = job.devices[device.number]
        inputs = set(map(_digest, operands.inputs))
        outputs = {
            (digest := _digest(each), each.ctypes.data if digest in inputs else None) for each in operands.outputs
        }
        job.left[key] = _Running(None, job.kernel.current_call(), device.launches_dependents, frozenset(outputs))


def _launch_dependents(thread: ClockedGpuThread, site: Location) -> None:
    thread.block.device.launches_dependents = site


def _wait(thread: ClockedGpuThread, site: Location) -> None:
    thread.clock[thread.block.device.last_launch_over] = 1


def _note_input(thread: ClockedGpuThread, site: Location, view: View) -> None:
    device = thread.block.device
    if (early := device.unfinished_inputs.get(view.buffer)) and not thread.clock.get(device.last_launch_over):
        finding = Finding(
            kind="data-race",
            code="missing-griddepcontrol-wait",
            message=f"`{view.buffer.name}` is used while the launch before can still be writing it",
            locations=(site.labelled(f"uses {view}"), early.labelled("that launch lets this one start here")),
            help="call `plgpu.griddepcontrol_wait()` first, in this thread or in one that it has heard from",
        )
        thread.analysis.report(finding, thread)


CHECKS = {
    "launch_dependents": _launch_dependents,
    "wait_for_last_launch": _wait,
    "note_input": _note_input,
}
