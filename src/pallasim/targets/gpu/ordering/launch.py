"""Sets up the devices of one analysis, and checks what they leave behind."""

from pallasim.ordering.threads import Analysis, ClockedThread
from pallasim.targets.gpu.ordering import (
    barrier_semaphores,
    barriers,
    copies,
    dependent_launches,
    entry,
    fences,
    gmem_fences,
    lanes,
    profiler,
    scopes,
    semaphores,
    tcgen05,
    tmem_fences,
    unions,
    warps,
    wgmma,
)
from pallasim.targets.gpu.ordering.blocks import Cluster, Device
from pallasim.targets.gpu.ordering.relays import Relays
from pallasim.targets.target import Job

_CHECKED = (
    *(barriers, copies, dependent_launches, entry, fences, gmem_fences, lanes, profiler),
    *(scopes, semaphores, tcgen05, tmem_fences, unions, warps, wgmma),
)
CHECKS = {name: each for module in _CHECKED for name, each in module.CHECKS.items()}


class GpuChecker:
    def __init__(self, analysis: Analysis, job: Job, group: int) -> None:
        self._analysis = analysis
        self._layout = layout = job.layout
        self._group = group
        self._devices: dict[int, Device] = {}
        self._devices.update({number: Device(analysis, job, number, self._devices, group) for number in job.devices})
        relays = Relays(analysis.new_slot) if layout.can_form_long_chains else None
        gmem_stores = gmem_fences.GmemStores() if "note_gmem_store" in job.kernel.operations else None
        for device in self._devices.values():
            device.relays, device.gmem_stores = relays, gmem_stores
            semaphores.restore(device)
            if layout.barrier_semaphores:
                barrier_semaphores.restore(device)
            if "note_input" in job.kernel.operations:
                dependent_launches.begin(device)

    def thread(self, number: int) -> ClockedThread:
        """The first that the log names of its cluster."""
        place = self._layout.place(number, self._group)
        Cluster(self._devices[place.device], place.cluster)
        return self._analysis.threads[number]

    def finish(self, finished: bool) -> None:
        for device in self._devices.values():
            if finished:
                semaphores.check_zero(device)
                dependent_launches.finish(device)
            if self._layout.barrier_semaphores:
                barrier_semaphores.save(device, finished)
            device.dismantle()
