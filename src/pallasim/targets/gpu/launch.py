"""Runs a kernel's grid on every device."""

from pallasim.machine.machine import Machine
from pallasim.products import widened
from pallasim.targets.common import operand_buffers, seal_outputs
from pallasim.targets.gpu import semaphores
from pallasim.targets.gpu.grid import Device
from pallasim.targets.gpu.plan import plan_of
from pallasim.targets.gpu.relays import Relays
from pallasim.targets.target import Job


def run(machine: Machine, job: Job) -> None:
    kernel = job.kernel
    devices: dict[int, Device] = {}
    for number, operands in job.devices.items():
        buffers = operand_buffers(kernel, operands, shared=[*kernel.inputs, *kernel.outputs])
        for allocation in plan_of(kernel, job.chip).widened.intersection(buffers):
            buffers[allocation].array = widened(buffers[allocation].array)
        buffers |= semaphores.given_counters(kernel, number, operands.inputs)
        devices[number] = Device(machine, job, number, devices, buffers)
    relays = Relays(machine.new_slot) if plan_of(kernel, job.chip).can_form_long_chains else None
    for device in devices.values():
        device.relays = relays
        device.admit()
    machine.run()
    for device in devices.values():
        seal_outputs(machine, kernel, device.operands)
        semaphores.finish(device, job.devices[device.number].outputs)
        device.dismantle()
