"""Sets up the cores of one analysis, and checks what they leave behind."""

from pallasim.ordering.clocks import widen
from pallasim.ordering.threads import Analysis, ClockedThread
from pallasim.targets.target import Job
from pallasim.targets.tpu.ordering.carried import Carried
from pallasim.targets.tpu.ordering.cores import ClockedCore, Device
from pallasim.targets.tpu.ordering.entry import check_pattern, order_starts
from pallasim.targets.tpu.ordering.next_launch import check_overlap

_MANY_DEVICES = 16  # beyond it, joining dictionaries costs more than calling NumPy


class TpuChecker:
    def __init__(self, analysis: Analysis, job: Job, group: int) -> None:
        self._analysis = analysis
        self._job = job
        self._devices: dict[int, Device] = {}
        self._devices.update({number: Device(job, number, self._devices) for number in job.devices})
        self._cores: list[ClockedCore] = []
        for number in job.layout.numbers([*job.devices], group if job.variant.split else None):
            place = job.layout.places[number]
            device = self._devices[place[0]]
            self._cores.append(core := ClockedCore(analysis, device, place))
            analysis.threads[0 if job.variant.split else number] = device.cores[place[1:]] = core
        if len(self._devices) > _MANY_DEVICES:
            for core, clock in zip(self._cores, widen([core.clock for core in self._cores]), strict=True):
                core.clock = clock
        order_starts([*self._devices.values()])
        self._carried = Carried(job)
        self._carried.restore(self._cores)

    def thread(self, number: int) -> ClockedThread:
        return self._analysis.threads[number]

    def finish(self, finished: bool) -> None:
        analysis, job, devices = self._analysis, self._job, [*self._devices.values()]
        if finished:
            check_pattern(analysis, job, devices)
            for core in self._cores:
                _check_semaphores(core)
        if job.analyse_again and job.layout.lasting:
            self._carried.save(finished)
            if finished:
                check_overlap(analysis, job, devices)
        for device in devices:
            device.dismantle()


def _check_semaphores(core: ClockedCore) -> None:
    """A signal from another core can arrive after the scope of its semaphore has ended."""
    layout = core.device.layout
    for allocation, view in core.views.items():
        if view.array.dtype.hasobject and allocation not in layout.lasting:
            core.check_semaphores(core.scope_ends.get(view.buffer, layout.kernel.site), view.buffer)
