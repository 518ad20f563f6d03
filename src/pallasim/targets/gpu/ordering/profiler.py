"""Counts the named scopes that JAX's profiler records, in a buffer whose end it does not check."""

from pallasim.findings import Finding, Location
from pallasim.targets.gpu.ordering.blocks import ClockedGpuThread


def _profile(thread: ClockedGpuThread, site: Location, count: int, space: int, traces_warps: bool) -> None:
    """A warpgroup's trace is kept by its first warp."""
    owner = thread if thread is thread.warpgroup or thread.index else thread.warpgroup
    before, owner.profiled = owner.profiled, owner.profiled + count
    if before <= space < owner.profiled and (owner is thread.warpgroup or traces_warps):
        finding = Finding(
            kind="out-of-bounds",
            code="profile-space-exceeded",
            message=f"a thread enters more named scopes than `profile_space={space}` holds, which corrupts SMEM",
            locations=(site.labelled(f"is in scope number {space + 1}"),),
            help="raise `profile_space`, or profile a smaller problem",
        )
        thread.analysis.report(finding, thread)


CHECKS = {"profile": _profile}
