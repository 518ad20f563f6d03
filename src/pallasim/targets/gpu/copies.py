"""The TMA engine's copies. Data moves at once, which only a race can tell."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pallasim.dtypes import FLOAT32, bit_width, raw_bits
from pallasim.findings import Finding, Location
from pallasim.garbage import causes
from pallasim.garbage.marks import CLEAN, MaybeMarks, codes_of, marks_of, poison, rearranged
from pallasim.machine import access, bounds
from pallasim.machine.access import element
from pallasim.machine.garbage_access import marks_in, start
from pallasim.machine.shadow import ATOMIC, READ, WRITE
from pallasim.machine.views import View
from pallasim.targets.gpu.atomics import update
from pallasim.targets.gpu.blocks import BlockBarrier
from pallasim.targets.gpu.clipping import clip, starts_before, whole_window
from pallasim.targets.gpu.fences import check_overwrite, use_smem
from pallasim.targets.gpu.threads import GpuThread, Work


def _use_gmem(thread: GpuThread, work: Work, value: Any = None) -> None:
    access.check(work, value)
    if stores := thread.block.device.gmem_stores:
        stores.check(work)


def _read_gmem(
    thread: GpuThread, site: Location, source: View, barrier: BlockBarrier, outside: str
) -> tuple[np.ndarray, MaybeMarks]:
    inside, place = (
        (source, ...) if source.array is not None or outside == "promise_in_bounds" else clip(whole_window(source))
    )
    marks: MaybeMarks = 0
    if inside is not None:
        if not inside.buffer.frozen:
            _use_gmem(thread, Work(thread, site, inside, READ, barrier))
        found, marks = access.fetch(thread, site, inside, "copy"), marks_in(thread, site, inside, "copy")
        if found.shape == source.shape:
            return found, marks
    value, beyond = np.zeros(source.shape, source.dtype), CLEAN
    if outside == "undefined":
        cause = causes.past_the_end(source.buffer.name, *bounds.overhanging_spans(whole_window(source)))
        value[...], beyond = poison(value.dtype), start(thread, site, value.dtype, cause, f"reads {source}")
    if inside is not None:
        value[place] = found
    if not (marks or beyond):
        return value, 0
    codes = np.full(source.shape, beyond)
    if inside is not None:
        codes[place] = codes_of(marks)
    return value, marks_of(codes)


def _write_smem(
    thread: GpuThread, site: Location, target: View, value: Any, marks: MaybeMarks, barrier: BlockBarrier, own: bool
) -> None:
    work = use_smem(Work(thread, site, target, WRITE, barrier))
    if own and thread.unfenced_reads:
        check_overwrite(thread, work)
    if target.guard is target.buffer and not (target.buffer.missing or marks):
        target.array[...] = value
    else:
        access.put(thread, site, target, value, "copy", marks)


def _copy_in(
    thread: GpuThread, site: Location, source: View, target: View, view: View, outside: str, by_hand: bool
) -> None:
    """Unless it is written `by_hand`, the copy is `emit_pipeline`'s, which refills a buffer without a fence."""
    barrier = element(thread, site, view) if view.array is None else view.array.item()
    plain = source.buffer.frozen and source.guard is source.buffer and not source.buffer.missing
    marks: MaybeMarks
    value, marks = (source.array, 0) if plain else _read_gmem(thread, site, source, barrier, outside)
    _write_smem(thread, site, target, value, marks, barrier, by_hand)
    barrier.arrive(thread, site)


def _copy_in_together(
    thread: GpuThread,
    site: Location,
    source: View,
    target: View,
    view: View,
    outside: str,
    by_hand: bool,
    axes: tuple[int, ...],
    leader_tracked: bool,
    split: int | None,
) -> None:
    """Each block fetches a share, for all of them unless they `split` the source. A barrier counts all shares."""
    group = thread.block.along(axes)
    rank, count = group.index(thread.block), len(group)
    barriers = [element(thread, site, (group[0] if leader_tracked else block).counterpart(view)) for block in group]
    announced = _bytes(target) * (count if leader_tracked else 1)
    if split is None:
        thread.block.cluster.multicasts.issue(thread, site, str(whole_window(source)), str(target), group, barriers[0])
        share = _share(target.shape, rank, count)
        source, targets = source.checked(share), [block.counterpart(target).checked(share) for block in group]
        receivers = list(zip(targets, barriers, strict=True))
    else:
        size = target.shape[split]
        before = [slice(0, extent) for extent in target.shape[:split]]
        source = source.checked((*before, slice(rank * size, (rank + 1) * size), ...))
        receivers = [(target, barriers[0])]
    if not (leader_tracked and rank):
        barriers[rank].arrive(thread, site, announced)
    value, marks = _read_gmem(thread, site, source, barriers[rank], outside)
    for part, barrier in receivers:
        _write_smem(thread, site, part, value, marks, barrier, by_hand)
    for part, barrier in receivers:
        barrier.deliver(thread, site, _bytes(part))


def _bytes(view: View) -> int:
    """On the chip, where nothing is widened."""
    return view.size * bit_width(view.buffer.key.type.dtype) // 8 if view.dtype == FLOAT32 else view.byte_count


def _share(shape: tuple[int, ...], rank: int, count: int) -> tuple[Any, ...]:
    axis = next((axis for axis, size in enumerate(shape) if size >= count), int(np.argmax(shape)))
    part = slice(shape[axis] * rank // count, shape[axis] * (rank + 1) // count)
    return (*(slice(0, size) for size in shape[:axis]), part, ...)


def _copy_out(thread: GpuThread, site: Location, source: View, target: View, reduction: str | None) -> None:
    thread.copy_reads.latest = use_smem(Work(thread, site, source, READ, thread.copy_reads))
    window = target if target.array is not None else whole_window(target)
    if starts_before(window):
        thread.machine.report(bounds.out_of_bounds(site, target, WRITE, "copy"), thread)
    inside, place = clip(window)
    if inside is None:
        return
    # Only the edges of the array clip. What leaves the indexed view elsewhere lands on its neighbours.
    if target.outside is not None and np.count_nonzero(target.outside) > target.size - inside.size:
        thread.machine.report(bounds.out_of_bounds(site, target, WRITE, "copy"), thread)
    value = access.fetch(thread, site, source, "copy")[place]
    _use_gmem(thread, Work(thread, site, inside, ATOMIC if reduction else WRITE, thread.copy_writes), value)
    marks = rearranged(marks_in(thread, site, source, "copy"), source.shape, lambda codes: codes[place])
    update(thread, site, inside, value, reduction, "copy", marks)
    # Where a scatter names a row twice, one of the two values is now missing.
    if inside.array is None and not reduction and np.any(raw_bits(inside.read()) != raw_bits(value)):
        thread.machine.report(_repeated_row(site, target), thread)


def _repeated_row(site: Location, target: View) -> Finding:
    return Finding(
        kind="data-race",
        code="scatter-repeats-row",
        message=f"this copy sends different values to one row of `{target.buffer.name}`, and either can come last",
        locations=(site.labelled(f"writes {target}"),),
        severity="warning",
        help="make the indices distinct; to drop a row, give it an index beyond the array",
    )


def _check_start(thread: GpuThread, site: Location, start: int, divisor: int, of: str) -> None:
    if not start % divisor:
        return
    message, outcome = {
        "row": ("the rows of this copy do not start at a multiple of 16 bytes", "stops with an illegal instruction"),
        "window": (
            "this copy's window in GMEM does not start at a tile of its buffer in SMEM",
            "loses part of each tile",
        ),
        "slice": ("this slice of a tiled buffer does not start at a tile", "takes the next whole tile"),
    }[of]
    finding = Finding(
        kind="illegal" if of == "row" else "broken-contract",
        code="gpu-copy-start-alignment" if of == "row" else "gpu-tile-alignment",
        message=message,
        locations=(site.labelled(f"starts at {start}, which is not a multiple of {divisor}"),),
        notes=(f"the GPU {outcome}",),
        help="round the start down, and mask what is not needed",
    )
    thread.machine.report(finding, thread)


def _commit_copies(thread: GpuThread, site: Location) -> None:
    for issuer in thread.warps or [thread]:
        issuer.copy_reads.completed += 1
        issuer.copy_writes.completed += 1


def _wait_copies(thread: GpuThread, site: Location, pending: int, read_only: bool) -> None:
    for issuer in thread.warps or [thread]:
        issuer.copy_reads.wait(thread, pending)
        if not read_only:
            issuer.copy_writes.wait(thread, pending)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "copy_in": _copy_in,
    "copy_in_together": _copy_in_together,
    "copy_out": _copy_out,
    "check_start": _check_start,
    "commit_copies": _commit_copies,
    "wait_copies": _wait_copies,
}
