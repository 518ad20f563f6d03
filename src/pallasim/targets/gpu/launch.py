"""Runs a kernel's grid on every device."""

from pallasim.machine.machine import Machine
from pallasim.products import widened
from pallasim.targets.common import operand_buffers, seal_outputs
from pallasim.targets.gpu import barrier_semaphores, dependent_launches, semaphores
from pallasim.targets.gpu.entry import note_meeting
from pallasim.targets.gpu.gmem_fences import GmemStores
from pallasim.targets.gpu.grid import Device
from pallasim.targets.gpu.plan import plan_of
from pallasim.targets.gpu.relays import Relays
from pallasim.targets.inputs import check_inputs
from pallasim.targets.target import Job


def run(machine: Machine, job: Job) -> None:
    kernel, plan = job.kernel, plan_of(job.kernel, job.chip)
    devices: dict[int, Device] = {}
    for number, operands in job.devices.items():
        buffers = operand_buffers(kernel, operands, shared=[*kernel.inputs, *kernel.outputs])
        for allocation in plan.widened.intersection(buffers):
            buffers[allocation].array = widened(buffers[allocation].array)
        buffers |= semaphores.given_counters(kernel, number, operands.inputs)
        devices[number] = Device(machine, job, number, devices, buffers)
    relays = Relays(machine.new_slot) if plan.can_form_long_chains else None
    gmem_stores = GmemStores() if "note_gmem_store" in kernel.operations else None
    for device in devices.values():
        device.relays, device.gmem_stores = relays, gmem_stores
        if plan.barrier_semaphores:
            barrier_semaphores.restore(device)
        if "note_input" in kernel.operations:
            dependent_launches.begin(device)
        device.admit()
    machine.run()
    note_meeting(job)
    for device in devices.values():
        check_inputs(machine, job, device.number, device.operands)
        seal_outputs(machine, kernel, device.operands)
        semaphores.finish(device, job.devices[device.number].outputs)
        if plan.barrier_semaphores:
            barrier_semaphores.save(device)
        dependent_launches.finish(device)
        device.dismantle()
