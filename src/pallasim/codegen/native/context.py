"""What the emission of a region shares: its live values, and its escapes to Python."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from pallasim.codegen import dataflow
from pallasim.codegen.facts import ProgramFacts
from pallasim.codegen.native import locking, refs
from pallasim.codegen.native.arrays import Array
from pallasim.codegen.native.frame import RESUME, Frame, Slot
from pallasim.ir import MARKS, HandleType, Op, RefType, Value
from pallasim.llvm.assembly import Assembly
from pallasim.llvm.lanes import Lanes


@dataclass(frozen=True)
class Given:
    """An input that stays a Python object. `word` holds its address, if native code has a use for it."""

    position: int
    word: int = 0


Source = Slot | Given  # where Python finds a value, or leaves one


@dataclass
class Escape:
    """Python that native code calls. It is compiled when first needed, as most never is."""

    compile: Callable[[], Callable[..., Any]]  # gives a function from the thread and the inputs to the outputs
    inputs: Sequence[Source] = ()
    outputs: Sequence[Slot] = ()

    @cached_property
    def function(self) -> Callable[..., Any]:
        return self.compile()


class Context:
    def __init__(self, program: ProgramFacts, inputs: Sequence[Value], callback: int) -> None:
        """Native code escapes by calling the C function `callback` with the frame's owner and the escape's number."""
        self.program = program
        self.assembly = Assembly()
        self.values: dict[Value, Any] = {}  # the arrays and refs that are still to be used
        values = self.values
        self.frame = Frame(self.assembly, lambda: (each for value in values.values() for each in value.holds))
        self.escapes: list[Escape] = []
        self.claims: list[Any] = []
        self.exit = self.assembly.label()
        self._callback = callback
        self.inputs = {value: self._receive(position, value) for position, value in enumerate(inputs)}

    def _receive(self, position: int, value: Value) -> Source:
        if isinstance(value.type, RefType):
            given = Given(position, self.frame.new_words(1))
            self.values[value] = refs.whole(self.frame.word(given.word).load(), value.type)
            return given
        if isinstance(value.type, HandleType) and value.type != MARKS:
            return Given(position, self.frame.new_words(1) if value.type.name == "table" else 0)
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
        self.assembly.call(locking.escape_function(self._callback), self.assembly.frame, len(self.escapes))
        self.escapes.append(escape)
        self.assembly.require(self.frame.word(RESUME).load() != 0, self.exit)

    def in_python(self, op: Op, outputs: Sequence[Slot] = (), sent: Mapping[Value, Slot] = {}) -> None:
        """Runs an operation as the Python tier does, after making there any view that it takes."""
        views = [self.values[value] for value in op.operands if value and isinstance(value.type, RefType)]
        ops = [*(step for view in views for step in view.steps), op]
        positions = {value: array for view in views for value, array in view.positions.items()}
        inputs = dataflow.free_values(ops)
        # Not the slots of the region's inputs: a `while` loop that is entered midway redefines its own.
        known = {value: source for value, source in self.inputs.items() if isinstance(source, Given)} | dict(sent)
        sources = [known.get(value) or self.send(value, positions.get(value) or self.array(value)) for value in inputs]
        self.escape(Escape(partial(self.program.fragment, ops, inputs, op.results), sources, outputs))
