"""Native code's part in knowing which elements are garbage. The words of a buffer's state are in machine/buffers.py."""

import ctypes
import math
from collections.abc import Iterator

from pallasim.codegen.native.arrays import Place, chunks
from pallasim.codegen.native.refs import Ref, merged_axes
from pallasim.dtypes import BOOL
from pallasim.llvm.assembly import Require, address_of
from pallasim.llvm.lanes import BYTE, Lanes
from pallasim.machine.buffers import CAUSE, DATA, HAS_CODES, MASK, MASK_ROOM, MISSING, WRITES


def require_written(ref: Ref, require: Require) -> None:
    with ref.state.assembly.when(ref.word(MISSING).load() != 0):
        require(not (ref.is_whole or ref.parts))
        if not (ref.is_whole or ref.parts):
            require(ref.word(MASK).load() != 0)
            for address, width in _entries(ref):
                require(address.load(BOOL, width).all())


def mark_written(ref: Ref) -> None:
    assembly, missing = ref.state.assembly, ref.word(MISSING)
    with assembly.when(missing.load() != 0):
        is_counted = ref.word(WRITES).load() != 0
        with assembly.when(is_counted):
            pointer = assembly.name(f"inttoptr {ref.word(WRITES)} to ptr")
            assembly.name(f"atomicrmw add ptr {pointer}, i64 {math.prod(ref.type.shape)} monotonic")
            for address, width in _entries(ref):
                address.store(assembly.constant(1, BYTE).spread(width))
        with assembly.when(~is_counted):
            if ref.is_whole:
                missing.store(0)
                ref.word(MASK).store(0)
            else:
                _set(ref, 1)


def mark_unwritten(ref: Ref, require: Require) -> None:
    require(ref.word(HAS_CODES).load() == 0)
    _set(ref, 0)


def forget(ref: Ref, cause: object, require: Require) -> None:
    """For a buffer whose cause stays what it is."""
    require((ref.word(HAS_CODES).load() == 0) & (ref.word(CAUSE).load() == (id(cause) if cause else 0)))
    ref.word(MISSING).store(ref.buffer_size)
    ref.word(MASK).store(0)


def _set(ref: Ref, written: int) -> None:
    assembly, missing = ref.state.assembly, ref.word(MISSING)
    with assembly.when(ref.word(MASK).load() == 0):
        ref.word(MASK).store(room := ref.word(MASK_ROOM).load())
        start = _counted(ref, ref.word(DATA).load()) + room
        assembly.call(address_of(ctypes.memset), start, (missing.load() == 0).convert(room.dtype), ref.buffer_size)
    for address, width in _entries(ref):
        changed = (address.load(BYTE, width) != written).count()
        missing.store(missing.load() - changed if written else missing.load() + changed)
        address.store(assembly.constant(written, BYTE).spread(width))


def _counted(ref: Ref, address: Lanes) -> Lanes:
    return address.binary("ashr", ref.type.dtype.itemsize.bit_length() - 1)


def _entries(ref: Ref) -> Iterator[tuple[Lanes, int]]:
    """Loops over the mask's entries for a strided ref, a vector at a time, in the order of memory."""
    item = ref.type.dtype.itemsize
    order = sorted(range(len(ref.strides)), key=lambda axis: -ref.strides[axis])
    shape, [strides] = merged_axes([ref.type.shape[a] for a in order], [[ref.strides[a] for a in order]], item)
    start = _counted(ref, ref.first.address) + ref.word(MASK).load()
    mask = Place(start, [stride // item for stride in strides[:-1]], BYTE)
    for index, width in chunks(ref.state.assembly, shape):
        yield mask.of(index), width
