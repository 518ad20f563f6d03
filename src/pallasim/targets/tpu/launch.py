"""Starts a kernel's programs on the cores of every device, and checks what they leave behind."""

import itertools
from functools import partial

from pallasim.chips import Chip
from pallasim.machine.clocks import widen
from pallasim.machine.machine import Machine
from pallasim.targets.common import operand_buffers, seal_outputs
from pallasim.targets.inputs import check_inputs
from pallasim.targets.target import Job
from pallasim.targets.tpu.carried import Carried
from pallasim.targets.tpu.cores import Core, Device
from pallasim.targets.tpu.entry import check_pattern, missing_at_default_barrier, order_starts
from pallasim.targets.tpu.matrix_units import check_drained
from pallasim.targets.tpu.next_launch import check_overlap
from pallasim.targets.tpu.sharing import sharing_of

_MANY_DEVICES = 16  # beyond it, joining dictionaries costs more than calling NumPy


def run(machine: Machine, job: Job, looks_back: bool = True) -> None:
    """`looks_back` is whether to check that the launch before can overlap this one."""
    kernel = job.kernel
    shared = sharing_of(kernel).shared_operands(machine.settings.isolate)
    peers: dict[int, Device] = {}
    for number, operands in job.devices.items():
        peers[number] = Device(job, number, peers, operand_buffers(kernel, operands, shared))
    try:
        _run_on(machine, job, list(peers.values()))
        if machine.finished and looks_back:
            check_overlap(machine, job, list(peers.values()), partial(run, looks_back=False))
    finally:
        for device in peers.values():
            device.dismantle()


def _run_on(machine: Machine, job: Job, devices: list[Device]) -> None:
    kernel = job.kernel
    cores = [core for device in devices for core in _add_cores(machine, device)]
    if len(devices) > _MANY_DEVICES:
        for core, clock in zip(cores, widen([core.clock for core in cores]), strict=True):
            core.clock = clock
    order_starts(devices)
    carried = Carried(job)
    carried.restore(cores)
    functions = {program.core: function for program, function in zip(kernel.programs, job.programs, strict=True)}
    for core in (core for core in cores if core.kind in functions):
        refs = [core.view_of(operand) for operand in (*kernel.inputs, *kernel.outputs)]
        machine.scheduler.spawn(core, partial(functions[core.kind], core, core.device.number, *core.indices, *refs))
    if finding := missing_at_default_barrier(job):
        machine.report(finding)
    else:
        machine.run()
    if machine.finished:
        check_pattern(machine, job, devices)
        for core in cores:
            _check_semaphores(core)
            check_drained(core)
    for device in devices:
        check_inputs(machine, job, device.number, device.operands)
        seal_outputs(machine, kernel, device.operands)
    carried.save(machine.finished)


def _add_cores(machine: Machine, device: Device) -> list[Core]:
    """A core that runs no program takes part too if it holds a semaphore operand, on which a later launch waits."""
    kernel, chip = device.job.kernel, device.job.chip
    shapes = {program.core: program.shape for program in kernel.programs}
    for kind in sorted({each.type.owner for each in device.sharing.lasting if each.type.owner}):
        shapes.setdefault(kind, _all_cores(chip, kind))
    for kind, shape in shapes.items():
        for indices in itertools.product(*map(range, shape)):
            device.cores[kind, indices] = Core(machine, device, kind, indices)
    return list(device.cores.values())


def _all_cores(chip: Chip, kind: str) -> tuple[int, ...]:
    if kind == "tensorcore" or chip.sparse_core is None:
        return (chip.cores,)
    return (chip.sparse_core.cores,) + (chip.sparse_core.subcores,) * (kind == "vector_subcore")


def _check_semaphores(core: Core) -> None:
    """A signal from another core can arrive after the scope of its semaphore has ended."""
    for allocation, view in core.views.items():
        if view.array.dtype.hasobject and allocation not in core.device.sharing.lasting:
            core.check_semaphores(core.scope_ends.get(view.buffer, core.device.job.kernel.site), view.buffer)
