"""Loads and stores in native code. Each goes ahead only if nothing is unusual, and otherwise changes nothing."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from pallasim.codegen.native import arrays, layouts, masks
from pallasim.codegen.native.arrays import Array, Index, Place, chunks, fits_registers
from pallasim.codegen.native.frame import Frame, Slot
from pallasim.codegen.native.refs import Element, Ref
from pallasim.dtypes import unsigned
from pallasim.ir import ArrayType
from pallasim.llvm.assembly import Assembly, Require
from pallasim.llvm.lanes import Lanes


class Access:
    """One load or store. `slot` has the ref's shape, and `in_python` does the access through it."""

    def __init__(self, frame: Frame, ref: Ref, slot: Slot, in_python: Callable[[], None], is_clean: bool) -> None:
        self.frame = frame
        self.assembly = frame.assembly
        self.ref = ref
        self.slot = slot
        self.shape, self.dtype = slot.type.shape, slot.type.dtype
        self.in_python = in_python
        self.is_clean = is_clean  # whether the buffer is known to hold no garbage

    def load(self, holds: frozenset[Any]) -> Array:
        """The result is the buffer's own memory where it can be, and so `holds` it."""
        ref, spare = self.ref, self.frame.place(self.slot)
        if not ref.is_dense:
            self.assembly.attempt(self._load_rearranged if ref.is_readable else self._gather, self.in_python)
            return self.frame.get(self.slot)

        def escape() -> list[Any]:
            self.in_python()
            return [spare.address, *spare.strides]

        def usual(require: Require) -> list[Any]:
            place = self._readable(require)
            return [place.address, *place.strides]

        address, *strides = self.assembly.attempt(usual, escape)
        return Place(address, strides, self.dtype).array(self.shape, holds | {self.slot.offset})

    def _readable(self, require: Require) -> Place:
        require(self.ref.first.inside)
        if not self.is_clean:
            masks.require_written(self.ref, require)
        return self.ref.place

    def _load_rearranged(self, require: Require) -> None:
        self._readable(require)
        self.frame.put(self.slot, read(self.frame, self.ref))

    def store(self, value: Array) -> None:
        spare, ref = self.frame.place(self.slot), self.ref
        if not ref.is_dense:
            self.frame.put(self.slot, value)
            blends = ref.masked and not fits_registers(self.shape)
            self.assembly.attempt(self._blend if blends else self._scatter, self.in_python)
            return

        def usual(require: Require) -> list[Any]:
            require(ref.first.inside)
            if not self.is_clean:
                masks.mark_written(ref)
            return [0, ref.place.address, *ref.place.strides]

        if ref.first.inside is True:
            usual(lambda _: None)
            return ref.place.fill(self.shape, value)
        unusual, address, *strides = self.assembly.attempt(usual, lambda: [1, spare.address, *spare.strides])
        Place(address, strides, self.dtype).fill(self.shape, value)
        with self.assembly.when(unusual != 0):
            self.in_python()

    def add(self, value: Array) -> None:
        """An element that the ref names twice gets both terms, in order."""
        terms = self.frame.get(self.frame.put(self.slot, value))

        def usual(require: Require) -> None:
            if not self.ref.is_dense:
                self._elements(partial(self._require_readable, require))
                self._elements(lambda element, spare: _increase(element.address, spare.load(self.dtype)))
                return
            place = self._readable(require)
            for index, width in chunks(self.assembly, self.shape):
                _increase(place.of(index), terms.at(index, width))

        self.assembly.attempt(usual, self.in_python)

    def _elements(self, visit: Callable[[Element, Lanes], None]) -> None:
        """Visits each active element, with its place in the slot."""
        spare = self.frame.place(self.slot)
        visit_elements(self.assembly, self.ref, self.shape, lambda element, index: visit(element, spare.of(index)))

    def _require_readable(self, require: Require, element: Element, _: Lanes) -> None:
        require(element.inside)
        masks.require_written(self.ref.only(element), require)

    def _gather(self, require: Require) -> None:
        def fetch(element: Element, spare: Lanes) -> None:
            self._require_readable(require, element, spare)
            spare.store(element.address.load(unsigned(self.dtype)))

        self.frame.put(self.slot, arrays.in_registers(self.assembly.constant(0, self.dtype)))
        self._elements(fetch)

    def _blend(self, require: Require) -> None:
        """Writing the other elements again does no harm, unless another thread of the host can be writing them."""
        assert self.ref.masked
        (ref, active), new, bits = self.ref.masked, self.frame.place(self.slot), unsigned(self.dtype)
        require(ref.first.inside)
        masks.mark_where(ref, active, require)
        for index, width in chunks(self.assembly, self.shape):
            old = ref.place.of(index)
            old.store(active.at(index, width).select(new.of(index).load(bits, width), old.load(bits, width)))

    def _scatter(self, require: Require) -> None:
        def put(element: Element, spare: Lanes) -> None:
            element.address.store(spare.load(unsigned(self.dtype)))
            masks.mark_written(self.ref.only(element))

        self._elements(lambda element, _: require(element.inside))
        self._elements(put)


def read(frame: Frame, ref: Ref) -> Array:
    """The elements of a ref that `is_readable`."""
    first, shape, dtype = ref.first.address, ref.type.shape, ref.type.dtype
    if ref.is_dense:
        return ref.place.array(shape)
    if not ref.parts:
        swapped = (*shape[:-2], shape[-1], shape[-2])
        return layouts.transposed(frame, Place(first, [*ref.strides[:-2], ref.strides[-1]], dtype).array(swapped))
    (count, stride), word = ref.parts, unsigned(dtype)
    part = np.dtype(f"u{dtype.itemsize // count}")

    def joined(index: Index, width: int) -> Lanes:
        address = Place(first, ref.strides[:-1], part).of(index)
        lanes = [(address + stride * each).load(part, width).convert(word) for each in range(count)]
        shifted = [each.binary("shl", 8 * part.itemsize * number) for number, each in enumerate(lanes)]
        return reduce(operator.or_, shifted).reinterpret(dtype)

    return Array(ArrayType(shape, dtype), joined)


def _increase(address: Lanes, term: Lanes) -> None:
    address.store((address.load(term.dtype, term.width).widened() + term.widened()).narrowed(term.dtype))


def visit_elements(
    assembly: Assembly, ref: Ref, shape: tuple[int, ...], visit: Callable[[Element, Index], None]
) -> None:
    """Loops over those that are active, one by one."""
    assert ref.element is not None
    for index, _ in chunks(assembly, shape, 1):
        element = ref.element(index)
        with assembly.when(element.active):
            visit(element, index)
