"""Blackwell's tensor cores and their memory. The operations that one thread issues run in order."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from pallasim.dtypes import FLOAT32, bit_width
from pallasim.findings import Location
from pallasim.garbage.marks import Given, Marked, MaybeMarks, marks_of, merged_along
from pallasim.ir.dialects.gpu import LoadedPart
from pallasim.machine import access
from pallasim.machine.garbage_access import computed, loaded, marks_in, multiplied
from pallasim.machine.shadow import READ, WRITE, Access
from pallasim.machine.views import View
from pallasim.products import Product, widened
from pallasim.targets.gpu.blocks import Block
from pallasim.targets.gpu.fences import note_unfenced, use_smem
from pallasim.targets.gpu.threads import GpuThread, Work
from pallasim.targets.gpu.tmem_fences import TmemLoad, check_handover, check_tmem

_LANES = 128


def blocks_acted_for(thread: GpuThread, paired: bool) -> list[Block]:
    """The second block of a pair issues nothing."""
    block = thread.block
    if not paired:
        return [block]
    return [] if block.place[-1] else block.along([len(block.place) - 1])


def _use(thread: GpuThread, site: Location, view: View, kind: str) -> None:
    queue, clock = thread.tensor_core, thread.clock
    if view.buffer.key.type.space == "smem":
        queue.latest = use_smem(Work(thread, site, view, kind, queue))
        return
    queue.latest = Work(thread, site, view, kind, queue)
    # The engine follows its own earlier work, which the thread itself has not waited for.
    known, clock[queue.slot] = clock.get(queue.slot, 0), queue.latest.time
    access.check(queue.latest)
    clock[queue.slot] = known
    check_tmem(thread, queue.latest)


def _read(thread: GpuThread, site: Location, block: Block, view: View) -> Marked:
    view, engine = view if block is thread.block else block.counterpart(view), thread.tensor_core.engine
    _use(thread, site, view, READ)
    return Marked(access.fetch(thread, site, view, engine), marks_in(thread, site, view, engine))


def _dense(values: np.ndarray, metadata: np.ndarray, width: int) -> np.ndarray:
    """Spreads a sparse operand: of each four elements two are stored, and the metadata says which."""
    rows, stored = values.shape
    if width == 16:  # undoes `plgpu.format_tcgen05_sparse_metadata`
        tiles = metadata.reshape(8, 2, 8, -1, 4, 2, 8)
        metadata = tiles.transpose(0, 5, 2, 3, 4, 1, 6).reshape(_LANES, -1)
    unit = 2 if width == 4 else 1  # 4-bit elements are kept or dropped in pairs
    places = metadata[:rows].astype(np.intp).reshape(rows, -1, 2, 1)
    dense = np.zeros((rows, stored // (2 * unit), 4, unit), values.dtype)
    np.put_along_axis(dense, places, values.reshape(rows, -1, 2, unit), axis=2)
    return dense.reshape(rows, 2 * stored)


def _scaled(thread: GpuThread, site: Location, values: Marked, scales: Marked) -> Marked:
    rows, depth = values.value.shape
    scales = Marked(widened(scales.value), scales.marks)
    scales = scales.moved(lambda each: np.repeat(each[:rows], depth // each.shape[1], axis=1))
    return Marked(widened(values.value) * scales.value, computed(thread, site, FLOAT32, values.marks, scales.marks))


def _spread(thread: GpuThread, site: Location, values: Marked, metadata: Marked, width: int) -> Marked:
    """Garbage in the metadata spoils the whole operand."""
    dense = Marked(widened(values.value), values.marks).moved(lambda each: _dense(each, metadata.value, width))
    if metadata.marks:
        anywhere = marks_of(merged_along(metadata.marks.codes, None))
        dense.marks = computed(thread, site, dense.value.dtype, dense.marks, anywhere)
    return dense


def _mma(
    thread: GpuThread,
    site: Location,
    accumulator: View,
    left: View,
    right: View,
    accumulate: bool,
    left_scales: View | None,
    right_scales: View | None,
    metadata: View | None,
    paired: bool,
    product: Product,
) -> None:
    """Each block of a pair has its own rows of the left operand and of the result, and half of the right operand."""
    blocks = blocks_acted_for(thread, paired)
    if not blocks:
        return
    whole_right, engine = (
        Marked.concatenate([_read(thread, site, each, right) for each in blocks], 1),
        thread.tensor_core.engine,
    )
    for block in blocks:
        rows, columns = _read(thread, site, block, left), whole_right
        if metadata is not None:
            width = bit_width(left.buffer.key.type.dtype if left.dtype == FLOAT32 else left.dtype)
            rows = _spread(thread, site, rows, _read(thread, site, block, metadata), width)
        if left_scales is not None and right_scales is not None:
            rows = _scaled(thread, site, rows, _read(thread, site, block, left_scales))
            scales = _read(thread, site, block, right_scales)
            if paired and len(rows.value) < _LANES:  # each half of the columns has its scales padded to all lanes
                scales = scales.moved(lambda x: np.concatenate([half[: right.shape[1]] for half in np.split(x, 2)]))
            columns = _scaled(thread, site, columns.moved(np.transpose), scales).moved(np.transpose)
        target = accumulator if block is thread.block else block.counterpart(accumulator)
        _use(thread, site, target, WRITE)
        start = access.fetch(thread, site, target, engine) if accumulate else None
        marks = multiplied(thread, site, target.dtype, rows, columns)
        if accumulate and target.buffer.missing:
            marks = computed(thread, site, target.dtype, marks, marks_in(thread, site, target, engine))
        access.put(thread, site, target, product(rows.value, columns.value, start), engine, marks)
    thread.tensor_core.completed += 1


def _commit(thread: GpuThread, site: Location, view: View, paired: bool) -> None:
    queue = thread.tensor_core
    for block in blocks_acted_for(thread, paired):
        access.element(thread, site, block.counterpart(view)).arrive(thread, site, also=(queue.slot, queue.completed))


def _arranged(value: np.ndarray, form: str, shape: tuple[int, ...]) -> np.ndarray:
    """From the tiles in which SMEM holds scales or sparse metadata, to a row for each row of the operand."""
    if form == "metadata":
        return value.transpose(0, 2, 1, 3).reshape(shape)
    if form == "scales" and value.ndim == 4:
        tiles = value.reshape(*value.shape[:2], -1, 32, 4, 4)
        return tiles.transpose(0, 2, 4, 3, 1, 5).reshape(shape)
    return value


def _copy(thread: GpuThread, site: Location, source: View, target: View, paired: bool, form: str) -> None:
    for block in blocks_acted_for(thread, paired):
        own = block.counterpart(target)
        tiles = _read(thread, site, block, source).moved(partial(_arranged, form=form, shape=own.shape))
        _use(thread, site, own, WRITE)
        access.put(thread, site, own, tiles.value, "copy", tiles.marks)
    thread.tensor_core.completed += 1


def _start_own(thread: GpuThread, own: Access, fence: int, computed_from: Collection[LoadedPart] = ()) -> None:
    check_tmem(thread, own, computed_from)
    check_handover(thread, own)
    note_unfenced(own, fence)


def _load(thread: GpuThread, site: Location, view: View, number: int, carried: bool) -> tuple[np.ndarray, MaybeMarks]:
    _start_own(thread, TmemLoad(thread, site, view, number, carried), thread.loads_ordered)
    return access.load(thread, site, view).copy(), loaded(thread, site, view)


def _store(
    thread: GpuThread,
    site: Location,
    view: View,
    value: np.ndarray,
    computed_from: Collection[LoadedPart],
    garbage: Given = (0,),
) -> None:
    _start_own(thread, Access(thread, site, view, WRITE), thread.stores_ordered, computed_from)
    access.store(thread, site, view, value, *garbage)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "tcgen05_mma": _mma,
    "tcgen05_commit": _commit,
    "tmem_copy": _copy,
    "tmem_load": _load,
    "tmem_store": _store,
}
