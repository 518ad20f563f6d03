"""What one launch on a GPU leaves for the next."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from pallasim.findings import Location
from pallasim.ir import Allocation
from pallasim.targets.target import Job, Leftover

HAVE_MET = "the GPUs have met"
RUNNING = "the launch that can still be running"  # with the device


@dataclass(frozen=True)
class RemoteSignal:
    sender: int  # the device
    site: Location
    heard_from: frozenset[int]  # the devices that its thread knew to have entered the kernel


@dataclass(frozen=True)
class BarrierSemaphores(Leftover):
    """One device's, after a launch. Semaphores go by their index and devices by their number."""

    call: object
    counts: dict[int, tuple[int, Location | None]]  # with the latest signal, if nothing looks at the count
    senders: dict[int, dict[int, RemoteSignal]]
    heard_from: frozenset[int]
    shares_data: bool


def barrier_key(job: Job, device: int) -> tuple[object, ...]:
    return "barrier semaphores", job.kernel.options["collective_id"], job.kernel.mesh.size, device


def inherited_barrier(job: Job, device: int) -> BarrierSemaphores | None:
    state = job.inherited.get(barrier_key(job, device))
    return state if isinstance(state, BarrierSemaphores) and state.call is job.kernel.current_call() else None


def initial_counts(job: Job, device: int) -> Iterator[tuple[Allocation, list[int]]]:
    """All semaphores start at zero, but for a launch's operands and its barrier semaphores."""
    for allocation, counts in zip(job.kernel.inputs, job.devices[device].inputs, strict=True):
        if allocation.type.holds != "data":
            yield allocation, counts.ravel().tolist()
    if (allocation := job.layout.barrier_semaphores) and (state := inherited_barrier(job, device)):
        yield allocation, [state.counts.get(index, [0])[0] for index in range(prod(allocation.type.shape))]
