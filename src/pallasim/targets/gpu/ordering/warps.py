"""The warps of a warpgroup start together, and it goes on when all have finished."""

from pallasim.findings import Location
from pallasim.ordering.clocks import join
from pallasim.ordering.threads import Wait
from pallasim.targets.gpu.layout import WARPS
from pallasim.targets.gpu.ordering.blocks import ClockedGpuThread


def _warps_start(thread: ClockedGpuThread, site: Location) -> None:
    if not thread.warps:
        thread.warps = [ClockedGpuThread(thread.block, thread.place._replace(warp=n), thread) for n in range(WARPS)]
        thread.block.cluster.threads += thread.warps
    thread.unfenced_reads.clear()
    known, thread.event = thread.release(), None  # no event stands for this wait
    for warp in thread.warps:
        join(warp.clock, known)
        warp.forked = (thread.slot, known[thread.slot])
        warp.unfenced_reads.clear()
        if thread.analysis.recorder:
            thread.analysis.recorder.follow(warp, thread)
    thread.waiting = Wait(site, lambda: "waits for its warps", set(thread.warps))


def _warp_ends(warp: ClockedGpuThread, site: Location) -> None:
    thread = warp.warpgroup
    join(thread.clock, warp.release())
    if thread.analysis.recorder:
        thread.analysis.recorder.follow(thread, warp)
    running = thread.waiting and thread.waiting.on
    assert isinstance(running, set)
    running.remove(warp)
    if not running:
        thread.waiting = None


CHECKS = {"warps_start": _warps_start, "warp_ends": _warp_ends}
