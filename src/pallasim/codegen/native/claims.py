"""A `claim` in native code: it updates the target's own tables, and leaves any meeting of iterations to Python."""

from array import array
from dataclasses import dataclass
from typing import Any

from pallasim.codegen.native.accesses import visit_elements
from pallasim.codegen.native.bindings import Binding, Handle, address_of
from pallasim.codegen.native.frame import Frame
from pallasim.codegen.native.refs import Element, Ref
from pallasim.llvm.assembly import Require
from pallasim.llvm.lanes import Lanes

# A claim's words: whether the rest are set; what iteration 0 writes less the claim's number, and what each later one
# adds; and where its own table and up to three rival ones are, as differences from an element's position in memory.
WORDS = 7


@dataclass(eq=False)
class Claim:
    word: int
    claims: Handle
    binding: Binding
    kind: str

    def create_table(self) -> None:
        """Call for all claims before preparing any, since one's own table is another's rival."""
        self.claims.value.table(self.binding.value.buffer, self.kind)

    def prepare(self, words: memoryview) -> None:
        values = []
        if self.binding.has_tables:
            claims, buffer = self.claims.value, self.binding.value.buffer
            origin = address_of(buffer.array) // buffer.array.itemsize * 8
            tables = [claims.table(buffer, self.kind), *claims.rivals(buffer, self.kind).values()]
            values = [1, claims.start(0), claims.start(1) - claims.start(0)]
            values += [address_of(table) - origin for table in tables]
        words[self.word : self.word + WORDS] = array("q", values + [0] * (WORDS - len(values)))

    def emit(
        self, frame: Frame, ref: Ref, shape: tuple[int, ...], iteration: Lanes, number: int, require: Require
    ) -> None:
        ready, first, stride, own, *rivals = (frame.word(self.word + each).load() for each in range(WORDS))
        start, shift = first + iteration * stride, self.binding.type.dtype.itemsize.bit_length() - 1

        def entry(table: Lanes, element: Element) -> Lanes:
            return table + element.address.binary("ashr", shift) * 8

        def check(element: Element, _: Any) -> None:
            require(element.inside)
            for rival in rivals:
                with frame.assembly.when(rival != 0):
                    require(entry(rival, element).load() >= start)

        def record(element: Element, _: Any) -> None:
            address = entry(own, element)
            address.store((start + number).intrinsic("smin", address.load()))

        require(ready != 0)
        visit_elements(frame.assembly, ref, shape, check)
        visit_elements(frame.assembly, ref, shape, record)
