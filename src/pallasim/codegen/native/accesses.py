"""Loads and stores in native code. Each goes ahead only if nothing is unusual, and otherwise changes nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pallasim.codegen.native import arrays
from pallasim.codegen.native.arrays import Array, Index, Place, chunks
from pallasim.codegen.native.bindings import MARKED, MASK, RESTRICTED, STATE, TRACKED, Clearance
from pallasim.codegen.native.frame import Frame, Slot
from pallasim.codegen.native.refs import Element, Ref
from pallasim.dtypes import BOOL, unsigned
from pallasim.llvm.assembly import Assembly, Require
from pallasim.llvm.lanes import BYTE, Lanes


class Access:
    """One load or store. `slot` has the ref's shape, and `in_python` does the access through it."""

    def __init__(self, frame: Frame, ref: Ref, kind: str, slot: Slot, in_python: Callable[[Clearance], None]) -> None:
        self.frame = frame
        self.assembly = frame.assembly
        self.ref = ref
        self.slot = slot
        self.shape, self.dtype = slot.type.shape, slot.type.dtype
        self.clearance = Clearance(frame.new_words(2), kind)
        self.in_python = lambda: in_python(self.clearance)
        ref.binding.clearances.append(self.clearance)
        last = ref.strided[1][-1] if ref.strided and self.shape and self.shape[-1] > 1 else self.dtype.itemsize
        self.is_dense = ref.strided is not None and type(last) is int and last == self.dtype.itemsize

    def load(self, holds: frozenset[Any]) -> Array:
        """The result is the buffer's own memory where it can be, and so `holds` it."""
        spare = self.frame.place(self.slot)
        if not self.is_dense:
            self.assembly.attempt(self._gather, self.in_python)
            return self.frame.get(self.slot)

        def escape() -> list[Any]:
            self.in_python()
            return [spare.address, *spare.strides]

        address, *strides = self.assembly.attempt(lambda require: self._admit(require, self._require_written), escape)
        return Place(address, strides, self.dtype).array(self.shape, holds | {self.slot.offset})

    def store(self, value: Array) -> None:
        spare = self.frame.place(self.slot)
        if not self.is_dense:
            self.frame.put(self.slot, value)
            self.assembly.attempt(self._scatter, self.in_python)
            return
        unusual, address, *strides = self.assembly.attempt(
            lambda require: [0, *self._admit(require, self._mark_written)], lambda: [1, spare.address, *spare.strides]
        )
        Place(address, strides, self.dtype).fill(self.shape, value)
        with self.assembly.when(unusual != 0):
            self.in_python()

    def add(self, value: Array) -> None:
        """An element that the ref names twice gets both terms, in order."""
        terms = self.frame.get(self.frame.put(self.slot, value))

        def check(place: Place, inside: Any, spare: Lanes, require: Require) -> None:
            require(inside)
            self._check(require, place, (), self._require_written)

        def usual(require: Require) -> None:
            if not self.is_dense:
                self._elements(partial(check, require=require))
                self._elements(lambda place, _, spare: _increase(place.address, spare.load(self.dtype)))
                return
            address, *strides = self._admit(require, self._require_written)
            for index, width in chunks(self.assembly, self.shape):
                _increase(Place(address, strides, self.dtype).of(index), terms.at(index, width))

        self.assembly.attempt(usual, self.in_python)

    def _word(self, number: int) -> Lanes:
        return self.frame.word(self.ref.binding.word + number)

    def _admit(self, require: Require, on_mask: Callable[[Require, Place, tuple[int, ...]], None]) -> list[Any]:
        assert self.ref.strided is not None
        first, strides = self.ref.strided
        require(first.inside)
        self._check(require, Place(first.address, strides[:-1], self.dtype), self.shape, on_mask)
        return [first.address, *strides[:-1]]

    def _check(
        self, require: Require, place: Place, shape: tuple[int, ...], on_mask: Callable[..., None] | None
    ) -> None:
        state = self._word(STATE).load()
        with self.assembly.when(state != 0):
            with self.assembly.when(state & RESTRICTED != 0):
                low, high = (self.frame.word(self.clearance.word + each).load() for each in (0, 1))
                last = place.of([size - 1 for size in shape])
                require((place.address >= low) & (last < high) & (high != 0))
            if on_mask:
                with self.assembly.when(state & TRACKED != 0):
                    on_mask(require, self._mask_of(place), shape)

    def _mask_of(self, place: Place) -> Place:
        def counted(size: Any) -> Lanes:
            return self.assembly.constant(size).binary("ashr", self.dtype.itemsize.bit_length() - 1)

        return Place(counted(place.address) + self._word(MASK).load(), [*map(counted, place.strides)], BYTE)

    def _require_written(self, require: Require, mask: Place, shape: tuple[int, ...]) -> None:
        for index, width in chunks(self.assembly, shape):
            require(mask.of(index).load(BOOL, width).all())

    def _mark_written(self, require: Require | None, mask: Place, shape: tuple[int, ...]) -> None:
        for index, width in chunks(self.assembly, shape):
            address, marked = mask.of(index), self._word(MARKED)
            marked.store(marked.load() + (address.load(BYTE, width) == 0).count())
            address.store(self.assembly.constant(1, BYTE).spread(width))

    def _elements(self, visit: Callable[[Place, Any, Lanes], None]) -> None:
        """Visits each active element with whether it is in range, and its place in the slot."""

        def with_places(element: Element, index: Index) -> None:
            visit(Place(element.address, (), self.dtype), element.inside, self.frame.place(self.slot).of(index))

        visit_elements(self.assembly, self.ref, self.shape, with_places)

    def _gather(self, require: Require) -> None:
        def fetch(place: Place, inside: Any, spare: Lanes) -> None:
            require(inside)
            self._check(require, place, (), self._require_written)
            spare.store(place.address.load(unsigned(self.dtype)))

        self.frame.put(self.slot, arrays.in_registers(self.assembly.constant(0, self.dtype)))
        self._elements(fetch)

    def _scatter(self, require: Require) -> None:
        def check(place: Place, inside: Any, spare: Lanes) -> None:
            require(inside)
            self._check(require, place, (), None)

        def put(place: Place, inside: Any, spare: Lanes) -> None:
            place.address.store(spare.load(unsigned(self.dtype)))
            with self.assembly.when(self._word(STATE).load() & TRACKED != 0):
                self._mark_written(None, self._mask_of(place), ())

        self._elements(check)
        self._elements(put)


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
