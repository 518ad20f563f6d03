"""The operations that stand on a timeline, and how each is noted as it runs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from pallasim.dtypes import bit_width
from pallasim.events import EventKind
from pallasim.findings import Location
from pallasim.ir import PREDICATE, Allocation, Kernel, Op, RefType, Value
from pallasim.ir.kernel import BlockShape
from pallasim.llvm.numpy_loops import data_address
from pallasim.machine.steps import format_step
from pallasim.machine.views import StridedView
from pallasim.ordering.clocks import Clock
from pallasim.ordering.recorder import Activity, Note, Recorder
from pallasim.ordering.threads import ClockedThread

Hook = Callable[[Any, Any], None]  # takes the thread and the operands

# The kind, the label and the details, in which an operand's name stands for its value.
_ROWS: dict[str, tuple[EventKind, str, str]] = {
    "dma_start": ("copy", "copy", "{source} → {target}{peer}, signals {semaphore}"),
    "gather_start": ("copy", "gather", "rows of {source} → {target}, signals {semaphore}"),
    "scatter_start": ("copy", "scatter", "{source} → rows of {target}, signals {semaphore}"),
    "copy_in": ("copy", "copy", "{source} → {target}, signals {barrier}"),
    "copy_in_together": ("copy", "copy", "{source} → {target} with its cluster, signals {barrier}"),
    "copy_out": ("copy", "copy", "{source} → {target}"),
    "store_in_block": ("copy", "store", "to {target}, signals {barrier}"),
    "wgmma": ("mma", "wgmma", "with {right} → {accumulator}"),
    "tcgen05_mma": ("mma", "mma", "{left} @ {right} → {accumulator}"),
    "tmem_copy": ("mma", "copy", "{source} → {target}"),
    "semaphore_signal": ("signal", "signal", "adds {amount} to {semaphore}{peer}"),
    "barrier_arrive": ("signal", "arrive", "on {barrier}"),
    "tcgen05_commit": ("signal", "commit", "to {barrier}"),
    "try_cancel": ("signal", "cancel", "another cluster, signals {barrier}"),
    "fetch_and_add": ("signal", "add", "{value} to {ref}{peer}"),
    "commit_smem": ("signal", "fence", "commit_smem"),
    "commit_tmem": ("signal", "fence", "commit_tmem"),
    "dma_wait": ("wait", "wait", "on {semaphore}"),
    "semaphore_wait": ("wait", "wait", "for {amount} on {semaphore}"),
    "semaphore_read": ("wait", "poll", "{semaphore}"),
    "streams_read": ("wait", "wait", "until {source} has been read"),
    "streams_written": ("wait", "wait", "for all copies"),
    "barrier_wait": ("wait", "wait", "on {barrier}"),
    "barrier_test": ("wait", "poll", "{barrier}"),
    "wait_copies": ("wait", "wait", "for copies to GMEM"),
    "wgmma_wait": ("wait", "wait", "for wgmma"),
    "subcore_barrier": ("wait", "barrier", "of all subcores"),
    "named_barrier": ("wait", "barrier", "number {number}"),
    "enter_scope": ("wait", "barrier", "at the start of a scope"),
}
_MEETINGS = ("subcore_barrier", "named_barrier", "enter_scope")
# A GPU's work that signals no barrier, by the thread's queue that it joins.
_QUEUES = {"copy_out": "copy_reads", "wgmma": "wgmmas", "tcgen05_mma": "tensor_core", "tmem_copy": "tensor_core"}


def is_event(op: Op, kernel: Kernel) -> bool:
    if op.name == "enter_scope":
        return kernel.programs[0].shape[-1] > 1
    return op.name in _ROWS or op.name in ("window_move", "grid", "each_warp")


def activity_at(op: Op, kind: EventKind, name: str, describe: Callable[..., str], **flags: bool) -> Activity:
    return Activity(kind, name, op.site, op.scope, frozenset([(op.site.file, op.site.line)]), describe, **flags)


def note(site: Location, run: Callable[..., None], *operands: Value | None) -> Op:
    """`run` gets the thread and the operands when the log is analysed."""
    return Op("note", [*operands], [], site, {"run": run})


def notes_around(op: Op, kernel: Kernel) -> tuple[list[Op], list[Op]]:
    if op.name == "window_move":
        return [note(op.site, _window_move(op), op.operands[0].definition.operands[0], *op.operands[1:])], []
    if op.name in ("grid", "each_warp"):
        return [], [note(op.site, _last_write_backs)] * (op.name == "grid")
    if op.name == "print":
        activity = activity_at(op, "print", "print", _printer(op))
        return [note(op.site, partial(_begin, activity, None), *op.operands)], []
    kind, name, template = _ROWS[op.name]
    meets = op.name in _MEETINGS and op.attributes.get("waits", True)
    activity = activity_at(op, kind, name, _describer(op), hides_copies=kind == "mma", meets=meets)
    names = zip(op.signature.operands.split(), op.operands, strict=False)
    shown = [
        each if f"{{{name}}}" in template or (each and isinstance(each.type, RefType)) else None for name, each in names
    ]
    hook = _byte_counter(op, kernel, activity) if kind == "copy" else _commit if op.name == "tcgen05_commit" else None
    begin = partial(_enter_scope, activity) if op.name == "enter_scope" else partial(_begin, activity, hook)
    if "peer" in op.signature.operands and op.named("peer"):
        begin = partial(_with_peer, op.signature.span("peer").start, begin)
    after = _leave_meeting if meets else _after(op)
    return [note(op.site, begin, *shown)], [note(op.site, after)] if after else []


def _begin(activity: Activity, hook: Hook | None, thread: Any, *operands: Any) -> None:
    thread.analysis.recorder.note(thread, activity, operands)
    if hook:
        hook(thread, operands)


def _with_peer(position: int, begin: Callable[..., None], thread: Any, *operands: Any) -> None:
    begin(thread, *operands[:position], thread.peer(operands[position]), *operands[position + 1 :])


def _printer(op: Op) -> Callable[..., str]:
    """The log has booleans as integers."""
    flags = [each.type == PREDICATE for each in op.operands]
    return lambda *values: op.attributes["render"](
        *(bool(x) if flag else x for x, flag in zip(values, flags, strict=True))
    )


def _describer(op: Op) -> Callable[..., str]:
    names, template = op.signature.operands.split(), _ROWS[op.name][2]
    used = [(name, position) for position, name in enumerate(names) if f"{{{name}}}" in template]
    return lambda *operands: template.format_map({name: _in_brief(operands[position]) for name, position in used})


def _in_brief(operand: Any) -> str:
    """A view leaves out the dimensions that stay whole, which a finding spells out and a timeline has no room for."""
    if type(operand) is not StridedView:
        return "" if operand is None else f" on {operand.name}" if isinstance(operand, ClockedThread) else str(operand)
    if operand.parent is None:
        return operand.buffer.name
    if type(operand.step) is not tuple:
        return str(operand)
    return _in_brief(operand.parent) + format_step(operand.step, ())


def _enter_scope(activity: Activity, thread: Any) -> None:
    if thread.event:  # every kernel starts with one, which says nothing
        thread.analysis.recorder.note(thread, activity)


def _leave_meeting(thread: Any) -> None:
    if thread.event:
        thread.analysis.recorder.leave_meeting(thread)


def _after(op: Op) -> Callable[[Any], None] | None:
    def enqueue(thread: Any) -> None:
        if op.attributes.get("paired") and thread.block.place[-1]:  # the first block of the pair acts for both
            thread.event.end = thread.event.start + 1
            return
        queue = getattr(thread, _QUEUES[op.name])
        # A copy belongs to a group that has yet to be committed.
        thread.lane.queued.append((thread.event, queue.slot, queue.completed + (op.name == "copy_out")))

    return enqueue if op.name in _QUEUES else _drain if op.name in ("wait_copies", "wgmma_wait") else None


def _take(thread: Any, known: Clock) -> list[Note]:
    """Removes from a thread's queues the work whose epoch is known."""
    if not (thread.lane and (queued := thread.lane.queued)):
        return []
    taken = [entry for entry in queued if known.get(entry[1], 0) >= entry[2]]
    for entry in taken:
        queued.remove(entry)
    return [entry[0] for entry in taken]


def _drain(thread: Any) -> None:
    for issuer in (thread, *thread.warps):
        if done := _take(issuer, thread.clock):
            thread.analysis.recorder.end_wait(thread, done)


def _commit(thread: Any, operands: Any) -> None:
    """It stands for all the thread's earlier work on the tensor core, as does the next."""
    queued = thread.lane.queued
    while queued and queued[0][0].end:
        queued.popleft()
    thread.event.others = [note for note, slot, _ in queued if slot == thread.tensor_core.slot]


def _byte_counter(op: Op, kernel: Kernel, activity: Activity) -> Hook:
    axes = op.attributes.get("axes", ())
    # The blocks of a cluster fetch a share each of what they all get.
    shares = math.prod(kernel.options["cluster"][axis] for axis in axes) if op.attributes.get("split") is None else 1
    local, in_one_piece = int(op.name != "scatter_start"), op.name != "gather_start"
    type = op.operands[local].type
    bits = bit_width(type.dtype)
    fixed_size = 0 if None in type.shape else math.prod(type.shape) * bits // 8 // shares
    reads = op.name != "store_in_block"

    def count(thread: Any, operands: Any) -> None:
        source, target, tally = operands[0], operands[1], thread.analysis.recorder.tally
        size = fixed_size or operands[local].size * bits // 8 // shares
        if not size:  # nothing will signal, and no wait is needed
            thread.event.end = thread.event.start + 1
        tally.copies[activity] += 1
        tally.write(target.buffer, size)
        if reads and not source.buffer.on_chip:
            block: Any = None
            if in_one_piece and (array := source.array) is not None:
                block = (data_address(array), array.shape) if source.parent else ()
                if axes:
                    block = block, *(thread.block.place[axis] for axis in axes)
            tally.read(source.buffer, size, block)

    return count


def _window_move(op: Op) -> Callable[..., None]:
    [allocation] = op.operands[0].roots
    writes = op.operands[0].definition.name == "output_window"
    verb, shape = "write" if writes else "fetch", allocation.details
    activity = activity_at(op, "block", f"{verb} {allocation.name}", "block {}".format)
    size_of = _block_bytes(allocation, shape)

    def move(thread: Any, array: Any, *indices: int) -> None:
        recorder = thread.analysis.recorder
        windows = recorder.lane_of(thread).windows
        previous, _, visited = windows.get(allocation) or (None, None, set[Any]())
        if indices != previous:
            buffer, size = array.buffer, size_of(indices, array.shape)
            windows[allocation] = indices, activity if writes else None, visited
            if not writes or indices in visited:
                recorder.tally.read(buffer, size, (allocation, indices))
            if not writes:
                _note_block(recorder, thread, activity, indices)
            else:
                recorder.tally.write(buffer, size)
                if shape.reloads:
                    visited.add(indices)
                if previous is not None:
                    _note_block(recorder, thread, activity, previous)

    return move


def _block_bytes(allocation: Allocation, shape: BlockShape) -> Callable[[Any, Any], int]:
    """The part of a block that lies beyond its array does not move."""
    bits = bit_width(allocation.type.dtype)
    axes = list(zip(shape.sizes, shape.steps, (low for low, _ in shape.padding), strict=True))

    def size_of(indices: Any, extents: Any) -> int:
        total = bits
        for index, extent, (size, step, low) in zip(indices, extents, axes, strict=True):
            start = index * step - low
            total *= size if 0 <= start <= extent - size else max(0, min(start + size, extent) - max(start, 0))
        return total // 8

    return size_of


def _note_block(recorder: Recorder, thread: Any, activity: Activity, indices: tuple[int, ...]) -> None:
    """The blocks that move between two steps do so side by side."""
    earlier, lane = thread.event, thread.lane
    if earlier and earlier.activity.kind == "block" and earlier.step == thread.step:
        lane.time -= 1
    recorder.note(thread, activity, (indices,))


def _last_write_backs(thread: Any) -> None:
    recorder = thread.analysis.recorder
    for indices, write_back, _ in recorder.lane_of(thread).windows.values():
        if write_back:
            _note_block(recorder, thread, write_back, indices)
