"""What DMAs and semaphores order."""

from pallasim.findings import Location
from pallasim.machine.views import View, same_elements
from pallasim.ordering import accesses
from pallasim.ordering.accesses import element
from pallasim.ordering.shadow import READ
from pallasim.targets.tpu.ordering.cores import ClockedCore
from pallasim.targets.tpu.ordering.entry import check_signal
from pallasim.targets.tpu.ordering.pipelines import check_write_back


def _dma_start(
    core: ClockedCore,
    site: Location,
    source: View,
    target: View,
    semaphore: View,
    source_semaphore: View | None,
    peer: int | None,
    size: int,
    add: bool,
    engine: str,
    output: int | None,
) -> None:
    arrived, target = element(core.on_peer(semaphore, peer)), core.on_peer(target, peer)
    sent = None if source_semaphore is None else element(source_semaphore)
    if output is not None:
        check_write_back(core, site, target, output)
    if source.buffer is target.buffer and not add and same_elements(source, target):  # it changes nothing
        read = write = accesses.begin(core, site, source, READ, engine, arrived)
    else:
        read, write = accesses.copy(core, site, source, target, sent or arrived, arrived, add, engine)
    if core.transfers:
        for side in (read, write):
            if transfers := core.transfers.get(side.view.buffer):
                transfers.add_copy(side)
    if sent is not None:
        sent.signal(core, site, size if sent.counts_bytes else 1, (read,))
    arrived.signal(core, site, size if arrived.counts_bytes else 1, (read, write) if sent is None else (write,))


def _signal(core: ClockedCore, site: Location, semaphore: View, amount: int, number: int | None) -> None:
    if (peer := core.peer(number)).device.started and peer.device is not core.device:
        check_signal(core, site, semaphore, peer, amount)
    element(core.on_peer(semaphore, number)).signal(core, site, amount)


CHECKS = {
    "dma_start": _dma_start,
    "semaphore_signal": _signal,
    "semaphore_wait": lambda core, site, view, amount, decrement: element(view).wait(core, site, amount, decrement),
    "semaphore_read": lambda core, site, view: element(view).read(core),
}
