"""What the emission of a region shares: its live values, and its escapes to Python."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pallasim.codegen import dataflow
from pallasim.codegen.native import bindings, refs
from pallasim.codegen.native.arrays import Array
from pallasim.codegen.native.bindings import Binding, Clearance, Handle
from pallasim.codegen.native.frame import RESUME, Frame, Slot
from pallasim.codegen.regions import Region
from pallasim.ir import MARKS, HandleType, Op, RefType, Value
from pallasim.llvm.assembly import Assembly
from pallasim.llvm.lanes import Lanes

Source = Slot | Binding | Handle  # where Python finds a value, or leaves one


@dataclass
class Escape:
    """Python that native code calls. It is compiled when first needed, as most never is."""

    compile: Callable[[], Callable[..., Any]]  # gives a function from the thread and the inputs to the outputs
    inputs: Sequence[Source] = ()
    outputs: Sequence[Slot] = ()
    clearance: Clearance | None = None  # of a load or store, whose function also gives its view, last

    def __post_init__(self) -> None:
        self.takes_refs = any(isinstance(each, Binding) for each in self.inputs)


class Context:
    def __init__(self, region: Region, callback: int, owner: int) -> None:
        """Native code escapes by calling the C function `callback` with `owner` and the escape's number."""
        self.program = region.program
        self.assembly = Assembly()
        self.frame = Frame(self.assembly, lambda: (each for value in self.values.values() for each in value.holds))
        self.values: dict[Value, Any] = {}  # the arrays and refs that are still to be used
        self.escapes: list[Escape] = []
        self.claims: list[Any] = []
        self.exit = self.assembly.label()
        self._call_back = partial(self.assembly.call, callback, owner)
        self.inputs = {value: self._receive(value) for value in region.inputs}

    def _receive(self, value: Value) -> Source:
        if isinstance(value.type, HandleType) and value.type != MARKS:
            return Handle()
        if isinstance(value.type, RefType):
            binding = Binding(self.frame.new_words(bindings.WORDS), value.type)
            self.values[value] = refs.given(self.frame, binding)
            return binding
        slot = self.frame.permanent(value.type)
        self.define([value], [slot])
        return slot

    def define(self, values: Sequence[Value], slots: Sequence[Slot]) -> None:
        self.values.update(zip(values, map(self.frame.get, slots), strict=True))

    def array(self, value: Value) -> Array:
        return self.values[value] if value.constant is None else self.frame.constant(value.constant, value.type)

    def scalar(self, value: Value) -> Lanes:
        return self.array(value).at()

    def send(self, value: Value, array: Array) -> Slot:
        return self.frame.put(self.frame.temporary(value.type), array)

    def escape(self, escape: Escape) -> None:
        resume = self.frame.word(RESUME)
        resume.store(0)
        self._call_back(len(self.escapes))
        self.escapes.append(escape)
        self.assembly.require(resume.load() != 0, self.exit)

    def in_python(
        self, op: Op, outputs: Sequence[Slot] = (), sent: Mapping[Value, Slot] = {}, clearance: Clearance | None = None
    ) -> None:
        """Runs an operation as the Python tier does, after making there any view that it takes."""
        views = [value for value in op.operands if value and isinstance(value.type, RefType)]
        ops = [*(step for view in views for step in self.values[view].steps), op]
        positions = {value: array for view in views for value, array in self.values[view].positions.items()}
        inputs = dataflow.free_values(ops)
        # Not the slots of the region's inputs: a `while` loop that is entered midway redefines its own.
        known = {value: source for value, source in self.inputs.items() if not isinstance(source, Slot)} | dict(sent)
        sources = [known.get(value) or self.send(value, positions.get(value) or self.array(value)) for value in inputs]
        self.escape(
            Escape(partial(self.program.fragment, ops, inputs, [*op.results, *views]), sources, outputs, clearance)
        )
