"""A `claim` in native code: it updates the target's own tables, and leaves any meeting of iterations to Python."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pallasim.codegen.native.accesses import visit_elements
from pallasim.codegen.native.frame import Frame
from pallasim.codegen.native.refs import Element, Ref
from pallasim.llvm.assembly import Require
from pallasim.llvm.lanes import Lanes
from pallasim.llvm.numpy_loops import data_address

# A claim's words: what iteration 0 writes less the claim's number, and what each later one adds; and where its own
# table and up to three conflicting ones are, as differences from an element's position in memory.
WORDS = 6


@dataclass(eq=False)
class Claim:
    word: int
    claims: int  # the positions of the claims and of the buffer among the region's inputs
    buffer: int
    kind: str

    def create_table(self, inputs: Sequence[Any]) -> None:
        """Call for all claims before preparing any, since each is compared with the tables of the others."""
        inputs[self.claims].table(inputs[self.buffer].buffer, self.kind)

    def prepare(self, words: memoryview, inputs: Sequence[Any]) -> None:
        claims, buffer = inputs[self.claims], inputs[self.buffer].buffer
        origin = data_address(buffer.array) // buffer.array.itemsize * 8
        tables = [claims.table(buffer, self.kind), *claims.conflicting(buffer, self.kind).values()]
        values = [claims.start(0), claims.start(1) - claims.start(0), *(data_address(each) - origin for each in tables)]
        words[self.word : self.word + WORDS] = array("q", values + [0] * (WORDS - len(values)))

    def emit(
        self, frame: Frame, ref: Ref, shape: tuple[int, ...], iteration: Lanes, number: int, require: Require
    ) -> None:
        first, stride, own, *others = (frame.word(self.word + each).load() for each in range(WORDS))
        start, shift = first + iteration * stride, ref.type.dtype.itemsize.bit_length() - 1

        def entry(table: Lanes, element: Element) -> Lanes:
            return table + element.address.binary("ashr", shift) * 8

        def check(element: Element, _: Any) -> None:
            require(element.inside)
            for other in others:
                with frame.assembly.when(other != 0):
                    require(entry(other, element).load() >= start)

        def record(element: Element, _: Any) -> None:
            address = entry(own, element)
            address.store((start + number).intrinsic("smin", address.load()))

        visit_elements(frame.assembly, ref, shape, check)
        visit_elements(frame.assembly, ref, shape, record)
