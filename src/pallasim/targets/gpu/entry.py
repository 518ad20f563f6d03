"""Whether a GPU has entered the kernel by the time another reaches it.

XLA starts a kernel that communicates with a barrier among all devices, unless it has `skip_device_barrier`. Until a
device has entered, its outputs may be in other use and its semaphores not yet zero. Only the barrier semaphores always
exist (the docstring of `plgpu.get_barrier_semaphore`). An input, or a semaphore from `alloc_semaphore`, exists once an
earlier launch has brought the devices together.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pallasim.findings import Finding, Location
from pallasim.machine.views import View
from pallasim.targets.gpu.threads import GpuThread
from pallasim.targets.target import Job, Leftover

if TYPE_CHECKING:
    from pallasim.targets.gpu.grid import Device

_HAVE_MET = "the GPUs have met"


def note_meeting(job: Job) -> None:
    if len(job.devices) > 1:
        job.left[_HAVE_MET] = Leftover(None)


def check_entered(thread: GpuThread, site: Location, view: View, peer: Device) -> None:
    """For a view of the peer's memory, in a launch that skips the barrier."""
    kernel, buffer = peer.job.kernel, view.buffer
    if thread.clock.get(peer.entered) or buffer.key == (peer.plan.barrier_semaphores, None):
        return
    if _HAVE_MET in peer.job.inherited and any(peer.operands[each] is buffer for each in kernel.inputs):
        return
    finding = Finding(
        kind="data-race",
        code="access-outside-lifetime",
        message=f"`{buffer.name}` can be reached before its device has entered the kernel",
        locations=(
            site.labelled(f"reaches {view} on device {peer.number}"),
            kernel.site.labelled("starts with no barrier among the devices"),
        ),
        help="leave out `skip_device_barrier`, or first wait for that device's signal on a barrier semaphore",
    )
    thread.machine.report(finding, thread)
