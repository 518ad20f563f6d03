"""DMAs and semaphores."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.machine import access, bounds
from pallasim.machine.access import element
from pallasim.machine.shadow import READ
from pallasim.machine.views import MappedView, StridedView, View
from pallasim.targets.tpu.cores import Core
from pallasim.targets.tpu.entry import check_signal
from pallasim.targets.tpu.written_blocks import check_write_back


def on_peer(view: View, peer: Core | None) -> View:
    if peer is None:
        return view
    root = peer.view_of(view.buffer.key)
    if type(view) is StridedView and type(view.step) is tuple and view.parent.parent is None:
        return root.index(view.step)  # in range here, and so there
    return view.rebased(root)


def _dma_start(
    core: Core,
    site: Location,
    source: View,
    target: View,
    semaphore: View,
    source_semaphore: View | None,
    peer: Core | None,
    add: bool = False,
    pipelined: bool = False,
    output: int | None = None,
) -> None:
    size = target.byte_count
    if size != source.byte_count or source.dtype != target.dtype:
        _mismatch(core, site, source, target)
    if not size:
        if bounds.has_negative_size(source) or bounds.has_negative_size(target):
            core.machine.report(_negative_size(site, source, target), core)
        return  # an empty copy touches nothing, not even its semaphores
    if peer is not None and target.buffer.key in core.device.sharing.remote_inputs:
        _let_fetch_inputs(core, peer)
    arrived = element(core, site, on_peer(semaphore, peer))
    sent = None if source_semaphore is None else element(core, site, source_semaphore)
    target, engine = on_peer(target, peer), bounds.PIPELINE if pipelined else "copy"
    if output is not None:
        check_write_back(core, site, target, output)
    if source.buffer is target.buffer and not add and _same_elements(source, target):
        # It changes nothing. `emit_pipeline` makes such copies under `no_pipelining`, of refs that need no buffer.
        read = write = access.begin(core, site, source, READ, engine, arrived)
    else:
        read, write = access.copy(core, site, source, target, sent or arrived, arrived, add=add, engine=engine)
    if core.transfers:
        for side in (read, write):
            if transfers := core.transfers.get(side.view.buffer):
                transfers.add_copy(side)
    if sent is not None:
        sent.signal(core, site, size if sent.counts_bytes else 1, (read,))
    arrived.signal(core, site, size if arrived.counts_bytes else 1, (read, write) if sent is None else (write,))


def _same_elements(source: View, target: View) -> bool:
    """For two views of one buffer that have the same size."""
    if source.array is not None and target.array is not None:
        return source.array.__array_interface__ == target.array.__array_interface__
    first, second = (MappedView(view, (...,)).offsets for view in (source, target))
    return np.array_equal(first, second)


def _let_fetch_inputs(core: Core, peer: Core) -> None:
    """A core's first input blocks are in place before it enters the kernel, so they must not overwrite this copy."""
    while core.machine.scheduler.is_yet_to_start(peer):
        core.machine.scheduler.pause(core)


def _mismatch(core: Core, site: Location, source: View, target: View) -> None:
    finding = Finding(
        kind="illegal",
        code="copy-shape-mismatch",
        message="the two sides of a copy differ in size or type",
        locations=(
            site.labelled(
                f"copies {source.dtype.name}{list(source.shape)} from {source} "
                f"to {target.dtype.name}{list(target.shape)} at {target}"
            ),
        ),
        help="slice or bitcast one side, so that both have the same shape and dtype",
    )
    core.machine.halt(finding, core)


def _negative_size(site: Location, source: View, target: View) -> Finding:
    return Finding(
        kind="out-of-bounds",
        code="copy-out-of-bounds",
        message="this copy has a negative size",
        locations=(site.labelled(f"copies {source} to {target}"),),
        help="clamp the size with `jnp.maximum(size, 0)`",
    )


def _dma_wait(core: Core, site: Location, ref: View, semaphore: View) -> None:
    if size := ref.byte_count:
        awaited = element(core, site, semaphore)
        awaited.wait(core, site, size if awaited.counts_bytes else 1)


def _signal(core: Core, site: Location, semaphore: View, amount: int, peer: Core | None) -> None:
    if peer is not None and peer.device.started and peer.device is not core.device:
        check_signal(core, site, semaphore, peer, amount)
    element(core, site, on_peer(semaphore, peer)).signal(core, site, amount)


def _wait(core: Core, site: Location, semaphore: View, amount: int, decrement: bool) -> None:
    element(core, site, semaphore).wait(core, site, amount, decrement)


def _read(core: Core, site: Location, semaphore: View) -> int:
    return element(core, site, semaphore).read(core, site)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "dma_start": _dma_start,
    "dma_wait": _dma_wait,
    "semaphore_signal": _signal,
    "semaphore_wait": _wait,
    "semaphore_read": _read,
}
