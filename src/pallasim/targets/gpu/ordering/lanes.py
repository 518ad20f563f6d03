"""Races among the lanes of one warpgroup, under `unsafe_no_auto_barriers`.

JAX otherwise puts a barrier among them around each store and before each signal. Which lane holds which element is the
compiler's choice, and lanes that keep to their own elements do no harm, so these are warnings.
"""

from pallasim.findings import Finding, Location
from pallasim.machine.views import View
from pallasim.ordering.races import describe
from pallasim.ordering.shadow import READ, WRITE, Access
from pallasim.targets.gpu.ordering.blocks import ClockedGpuThread


def _note_access(thread: ClockedGpuThread, site: Location, view: View, writes: bool) -> None:
    """What warps do among themselves is checked as between any two threads."""
    made, since = Access(thread, site, view, WRITE if writes else READ), thread.warpgroup.since_lanes_met
    for earlier in since[view.buffer].conflicts(view, made.kind, {}):
        if earlier.kind is not made.kind:
            fault = f"`{view.buffer.name}` is read and written by one warpgroup"
            thread.analysis.report(_missing_barrier(fault, describe(made), earlier), thread)
    if thread is thread.warpgroup:
        since[view.buffer].record(made)


def _check_stores_done(thread: ClockedGpuThread, site: Location) -> None:
    """One lane sends a signal, and knows nothing of the others' stores."""
    for buffer, shadow in thread.warpgroup.since_lanes_met.items():
        for earlier in () if buffer.on_chip else shadow.accesses():
            if earlier.kind is WRITE and earlier.view.shape:
                fault = f"a signal follows a store to `{buffer.name}`"
                thread.analysis.report(_missing_barrier(fault, site.labelled("one lane signals"), earlier), thread)


def _missing_barrier(fault: str, later: Location, earlier: Access) -> Finding:
    return Finding(
        kind="data-race",
        code="missing-warpgroup-barrier",
        message=f"{fault}, with no barrier among its lanes in between",
        locations=(later, describe(earlier)),
        severity="warning",
        help="leave out `unsafe_no_auto_barriers`, or call `plgpu.commit_smem()` in between, which has such a barrier",
    )


CHECKS = {
    "note_lanes_access": _note_access,
    "check_lanes_done": _check_stores_done,
    "lanes_meet": lambda thread, site: thread.warpgroup.since_lanes_met.clear(),
}
