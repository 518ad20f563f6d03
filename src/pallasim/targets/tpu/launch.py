"""Starts a kernel's programs on the cores of every device, and checks what they leave behind."""

from functools import partial

import numpy as np

from pallasim.ir import Kernel
from pallasim.machine.clocks import Clock
from pallasim.machine.machine import Machine
from pallasim.targets.common import operand_buffers, seal_outputs
from pallasim.targets.target import Job
from pallasim.targets.tpu.cores import Core, Device
from pallasim.targets.tpu.sharing import sharing_of


def run(machine: Machine, job: Job) -> None:
    kernel = job.kernel
    shared = sharing_of(kernel).shared_operands(machine.settings.isolate)
    devices: dict[int, Device] = {}
    for number, operands in job.devices.items():
        devices[number] = Device(job, number, devices, operand_buffers(kernel, operands, shared))
    for device in devices.values():
        _start_cores(machine, device)
    _order_starts(kernel, list(devices.values()))
    machine.run()
    for device in devices.values():
        if machine.finished:
            _check_semaphores(device)
        seal_outputs(machine, kernel, device.operands)


def _start_cores(machine: Machine, device: Device) -> None:
    kernel = device.job.kernel
    for program, function in zip(kernel.programs, device.job.programs, strict=True):
        for indices in np.ndindex(program.shape):
            core = device.cores[program.core, indices] = Core(machine, device, program.core, indices)
            refs = [core.view_of(operand) for operand in (*kernel.inputs, *kernel.outputs)]
            machine.scheduler.spawn(core, partial(function, core, device.number, *indices, *refs))


def _order_starts(kernel: Kernel, devices: list[Device]) -> None:
    """The cores of a device start together. So do devices, unless the kernel gives up Mosaic's default barrier."""
    if kernel.mesh.size == 1 or "peer" not in kernel.operations:
        return
    together = "barrier_semaphore" not in kernel.operations and not kernel.options.get("skip_device_barrier")
    start: Clock = {}
    for device in devices:
        cores = list(device.cores.values())
        if not together or not start:
            start = {cores[0].machine.new_slot(): 1}
        for core in cores:
            core.clock.update(start)
        device.started = start
        for buffer in set(device.operands.values()):
            cores[0].guard_entry(buffer)


def _check_semaphores(device: Device) -> None:
    """A signal from another core can arrive after the scope of its semaphore has ended."""
    for core in device.cores.values():
        for view in core.views.values():
            if view.array.dtype.hasobject:
                core.check_semaphores(device.job.kernel.site, view.buffer)
