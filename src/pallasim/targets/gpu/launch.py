"""Runs a kernel's grid on every device."""

from pallasim.machine.machine import Machine
from pallasim.machine.threads import Scheduler
from pallasim.targets.gpu.grid import Cluster, Grid
from pallasim.targets.gpu.layout import GpuPlace
from pallasim.targets.gpu.leftovers import HAVE_MET, RUNNING, initial_counts
from pallasim.targets.memory import RunBuffers
from pallasim.targets.target import Job, Leftover


class GpuExecution:
    def __init__(self, machine: Machine, job: Job) -> None:
        self.buffers = RunBuffers(machine, job)
        self._machine = machine
        self._job = job
        self._idle: dict[int, list[Cluster]] = {device: [] for device in job.devices}
        machine.steps_in_all = job.layout.clusters * len(job.devices)
        for device in job.devices:
            for allocation, counts in initial_counts(job, device):
                self.buffers.view_of(allocation, GpuPlace(device, 0, 0, 0)).array.flat = counts

    def start(self, scheduler: Scheduler, group: int) -> None:
        job = self._job
        firsts = (
            range(group, group + 1) if job.variant.split else range(job.layout.series(self._machine.conditions.seed))
        )
        grids = [Grid(scheduler, self.buffers, device, firsts, group, self._idle[device]) for device in job.devices]

        def admit() -> None:
            for grid in grids:
                grid.admit(1 + grid.resident // 4)  # the scheduler looks at every waiting thread for each call

        admit()
        scheduler.on_idle = admit if job.layout.waits_for_blocks else None

    def finish(self) -> None:
        job = self._job
        for cluster in (each for idle in self._idle.values() for each in idle):
            cluster.dismantle()
        if len(job.devices) > 1:
            job.left[HAVE_MET] = Leftover(None)
        for device, operands in job.devices.items():
            job.left[RUNNING, device] = None
            for allocation, output in zip(job.kernel.outputs, operands.outputs, strict=True):
                if allocation.type.holds != "data":
                    output[...] = self.buffers.view_of(allocation, GpuPlace(device, 0, 0, 0)).array
