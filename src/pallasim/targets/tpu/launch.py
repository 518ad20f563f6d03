"""Starts a kernel's programs on the cores of every device."""

from collections.abc import Callable
from functools import partial

from pallasim.machine.machine import Machine
from pallasim.machine.threads import Scheduler
from pallasim.targets.memory import Buffers, RunBuffers
from pallasim.targets.target import Job
from pallasim.targets.tpu.cores import never_launched
from pallasim.targets.tpu.grid import Core
from pallasim.targets.tpu.handles import PREVIOUS_LAUNCH, Count, assign_handles, lasting_semaphores
from pallasim.targets.tpu.matrix_units import check_drained


class TpuExecution:
    def __init__(self, machine: Machine, job: Job) -> None:
        self.buffers = RunBuffers(machine, job)
        self._machine = machine
        self._job = job
        self._programs = {each.core: function for each, function in zip(job.kernel.programs, job.programs, strict=True)}
        if job.layout.lasting:
            assign_handles(job)

    def start(self, scheduler: Scheduler, group: int) -> None:
        job, layout, kernel = self._job, self._job.layout, self._job.kernel
        if not job.variant.all_devices and layout.has_default_barrier:
            absent = sorted(set(range(kernel.mesh.size)) - job.devices.keys())
            self._machine.halt(never_launched(kernel.site.labelled("starts with a barrier among all devices"), absent))
        buffers = Buffers(job, self.buffers)
        for number in layout.numbers([*job.devices], group if job.variant.split else None):
            place = layout.places[number]
            core = Core(scheduler, 0 if job.variant.split else number, buffers, place, group)
            if layout.lasting:
                self._restore_counts(core)
            if place[1] in self._programs:
                scheduler.spawn(core, partial(_run, self._programs[place[1]], core))

    def _restore_counts(self, core: Core) -> None:
        for allocation, names in lasting_semaphores(self._job, core.place[0]):
            counts = [self._job.inherited.get((name, core.name)) for name in names]
            core.view_of(allocation).array.flat = [each.value if isinstance(each, Count) else 0 for each in counts]

    def finish(self) -> None:
        layout = self._job.layout
        if layout.communicates and not layout.lasting and len(self._job.devices) > 1:
            self._job.left[PREVIOUS_LAUNCH] = None  # its barrier holds all devices together


def _run(program: Callable[..., None], core: Core) -> None:
    device, _, indices = core.place
    program(core, device, *indices, *core.operand_views)
    check_drained(core)
