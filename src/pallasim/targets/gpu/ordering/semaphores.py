"""What semaphores order, and what they may hold when a kernel ends."""

from pallasim.findings import Finding, Location
from pallasim.machine.views import View
from pallasim.ordering.accesses import element
from pallasim.targets.gpu.leftovers import RemoteSignal, initial_counts
from pallasim.targets.gpu.ordering.blocks import ClockedGpuThread, Device
from pallasim.targets.gpu.ordering.counters import Counter
from pallasim.targets.gpu.ordering.relays import RelayedClock


def restore(device: Device) -> None:
    """Operands hold their counts between launches, so they need not end at zero."""
    for allocation, counts in initial_counts(device.job, device.number):
        for counter, count in zip(device.view_of(allocation).array.flat, counts, strict=True):
            counter.value, counter.watched = count, allocation in device.layout.operands


def check_zero(device: Device) -> None:
    for (allocation, _), view in device.views.items():
        if not view.dtype.hasobject or allocation is device.layout.barrier_semaphores:
            continue
        for counter in view.array.flat:
            if counter.value and counter.last_signal and not counter.watched:
                device.analysis.report(left_nonzero(device, counter, counter.last_signal, "the kernel"))


def left_nonzero(device: Device, counter: Counter, site: Location, ending: str) -> Finding:
    return Finding(
        kind="unbalanced-sync",
        code="semaphore-left-nonzero",
        message=f"`{counter.name}` still holds {counter.value} when {ending} ends",
        notes=(f"on {device.job.chip.name}, device {device.number}",),
        locations=(site.labelled(f"adds to {counter.name}"),),
        severity="warning",
        help="wait for every signal, or leave out those that nothing needs",
    )


def _signal(thread: ClockedGpuThread, site: Location, semaphore: View, amount: int) -> None:
    counter = element(semaphore)
    counter.last_signal, device = site, thread.block.device
    if counter.device != device.number:
        counter.unacquired = site
        if device.number not in counter.senders:
            counter.senders[device.number] = RemoteSignal(device.number, site, device.known_to_have_entered(thread))
    if device.gmem_stores:
        device.gmem_stores.signals.add(thread)
    thread.unfenced_reads.clear()
    if isinstance(thread.clock, RelayedClock):
        thread.clock.relays.condense(thread.clock, kept={each.slot for each in thread.block.cluster.threads})
    counter.signal(thread, site, amount)


def _wait(thread: ClockedGpuThread, site: Location, semaphore: View, amount: int, decrement: bool, local: bool) -> None:
    counter = element(semaphore)
    counter.watched |= not decrement
    counter.wait(thread, site, amount, decrement)
    if thread.waiting:
        return
    if not local:
        counter.unacquired = None
    elif counter.unacquired:
        thread.analysis.report(_scope_too_narrow(counter, site), thread)


def _scope_too_narrow(counter: Counter, site: Location) -> Finding:
    """A release and an acquire order memory only if each scope holds the other thread (PTX ISA, "Morally strong")."""
    assert counter.unacquired
    return Finding(
        kind="missing-fence",
        code="semaphore-scope-too-narrow",
        message=f"a wait with `memory_scope='gpu'` can take a signal that another GPU sends to `{counter.name}`",
        locations=(site.labelled("orders this GPU's accesses only"), counter.unacquired.labelled("signals remotely")),
        help="leave out `memory_scope`, which is then `'sys'`",
    )


def _read(thread: ClockedGpuThread, site: Location, semaphore: View) -> None:
    counter = element(semaphore)
    counter.watched = True
    counter.read(thread)


CHECKS = {
    "semaphore_signal": _signal,
    "semaphore_wait": _wait,
    "semaphore_read": _read,
}
