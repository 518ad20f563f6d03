"""Whether a GPU has entered the kernel by the time another reaches it.

XLA starts a kernel that communicates with a barrier among all devices, unless it has `skip_device_barrier`. Until a
device has entered, its outputs may be in other use and its semaphores not yet zero. Only the barrier semaphores always
exist (the docstring of `plgpu.get_barrier_semaphore`). An input, or a semaphore from `alloc_semaphore`, exists once an
earlier launch has brought the devices together.
"""

from pallasim.findings import Finding, Location
from pallasim.machine.views import View
from pallasim.targets.gpu.leftovers import HAVE_MET
from pallasim.targets.gpu.ordering.blocks import ClockedGpuThread


def _on_device(thread: ClockedGpuThread, site: Location, view: View, device: int) -> View:
    return view.rebased(thread.block.device.peers[device].view_of(view.buffer.key, thread.place))


def _check_entered(thread: ClockedGpuThread, site: Location, view: View, device: int) -> None:
    """For a view of the peer's memory, in a launch that skips the barrier."""
    peer = thread.block.device.peers[device]
    kernel, buffer = peer.job.kernel, view.buffer
    if thread.clock.get(peer.entered) or buffer.key is peer.layout.barrier_semaphores:
        return
    if HAVE_MET in peer.job.inherited and any(peer.view_of(each).buffer is buffer for each in kernel.inputs):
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
    thread.analysis.report(finding, thread)


CHECKS = {"on_device": _on_device, "reach_device": _check_entered}
