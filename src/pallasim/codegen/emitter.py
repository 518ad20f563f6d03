"""Writes the Python statements for a program's operations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pallasim.codegen import costs, dataflow, refs, regions
from pallasim.codegen.expressions import expression
from pallasim.codegen.facts import Operations, ProgramFacts
from pallasim.codegen.regions import Region
from pallasim.codegen.source import Source, from_numpy
from pallasim.ir import Block, Op, Value

_DEEPEST = 18  # Python refuses more than 20 nested loops in one function


class Emitter:
    """Operations without regions."""

    def __init__(self, source: Source, operations: Operations) -> None:
        self.source = source
        self.operations = operations

    @property
    def fused(self) -> set[Op]:
        return set()

    @property
    def uncopied(self) -> set[Value]:
        return set()

    def op(self, op: Op) -> None:
        source = self.source
        if op.name == "record":
            source.line(f"thread.log.write({source.names(op.operands)})")
        elif op.name in self.operations:
            self.set(op.results, self.target_call(op))
        elif op.name == "load":
            refs.load(source, op, self.fused, copy=op.results[0] not in self.uncopied)
        elif op.name == "store":
            refs.store(source, op, self.fused)
        elif "guards" in op.attributes:
            self.guarded(op)
        elif op.name == "call":
            self.call(op)
        elif op.signature.effect != "view":
            self.set(op.results, expression(source, op))
        elif op not in self.fused:
            self.set(op.results, refs.view(source, op))

    def set(self, results: list[Value], text: str) -> None:
        names = self.source.name(results[0]) if len(results) == 1 else self.source.names(results)
        self.source.line(f"{names} = {text}" if results else text)

    def call(self, op: Op) -> None:
        source = self.source
        arguments = ", ".join(map(source.as_numpy, op.operands))
        source.line(f"({source.names(op.results)}) = {source.object(op.attributes['function'])}({arguments})")
        for result in op.results:
            if not result.type.shape:
                self.set([result], from_numpy(source.name(result), result.type))

    def guarded(self, op: Op) -> None:
        source, guards = self.source, op.operands[: op.attributes["guards"]]
        operands = ", ".join(refs.named(source, each, self.fused) for each in op.operands)
        call = f"{source.object(op.attributes['run'])}(thread, {source.object(op.site)}, {operands})"
        test = " or ".join(map(source.name, guards)) or "False"
        if len(op.results) == 1:
            otherwise = source.name(op.operands[-1]) if op.name == "decide" else "0"
            self.set(op.results, f"{call}[0] if {test} else {otherwise}")
        elif op.results:
            self.set(op.results, f"{call} if {test} else {(0,) * len(op.results)}")
        else:
            source.line(f"if {test}: {call}")

    def target_call(self, op: Op, *region: str) -> str:
        source, function, operands = self.source, self.operations[op.name], op.operands
        keywords = {name: source.object(value) for name, value in op.attributes.items()}
        if count := op.attributes.get("garbage"):
            operands, keywords["garbage"] = operands[:-count], f"({source.names(operands[-count:])})"
        arguments = ["thread", source.object(op.site), *region, *map(source.name, operands)]
        arguments += [f"{name}={value}" for name, value in keywords.items()]
        return f"{source.object(function)}({', '.join(arguments)})"


def fragment(
    title: str, operations: Operations, ops: list[Op], inputs: list[Value], outputs: list[Value]
) -> Callable[..., Any]:
    """A function from the thread and the inputs to the outputs, for operations that are run on their own."""
    source = Source()
    emitter = Emitter(source, operations)
    with source.indented(f"def fragment(thread, {source.names(inputs)}):"):
        for op in ops:
            emitter.op(op)
        source.line(f"return ({source.names(outputs)})")
    return source.compiled(title, "fragment")


class TieredEmitter(Emitter):
    """Whole programs: control flow, and the ways into native code."""

    def __init__(self, source: Source, program: ProgramFacts, within: Region | None) -> None:
        super().__init__(source, program.operations)
        self.program = program
        self._within = within

    @property
    def fused(self) -> set[Op]:
        return self.program.fused

    @property
    def uncopied(self) -> set[Value]:
        return self.program.uncopied

    def function(self, name: str, body: Block) -> None:
        with self._defining(name, body.arguments):
            self.block(body)
            self.source.line(f"return ({self.source.names(body.results)})")

    @contextmanager
    def _defining(self, name: str, arguments: list[Value]) -> Iterator[None]:
        with self.source.indented(f"def {name}(thread, {self.source.names(arguments)}):"):
            self.source.line("machine = thread.machine")
            yield

    def block(self, block: Block, results: list[Value] | None = None) -> None:
        for part in block.ops if self._within else regions.split(self.program, block):
            if isinstance(part, Region):
                self._run(part, str(costs.saving(self.program.costs, part.ops) - part.entry_cost))
            else:
                self._ops([part])
        if results:
            self.assign(results, block.results)

    def _ops(self, ops: list[Op]) -> None:
        for op in ops:
            if op.regions and self.source.depth > _DEEPEST:
                self._outline(op)
            elif op.name == "for":
                self.counted_loop(op)
            elif not dataflow.is_folded(op):
                if costs.is_lengthy(op):
                    self._poll(op)
                {"while": self.while_loop, "switch": self.switch}.get(op.name, self.op)(op)

    def _outline(self, op: Op) -> None:
        source, name, inputs = self.source, self.source.fresh("nested"), dataflow.free_values([op])
        with source.top_level(), self._defining(name, inputs):
            self._ops([op])
            source.line(f"return ({source.names(op.results)})")
        source.line(f"({source.names(op.results)}) = {name}(thread, {source.names(inputs)})")

    def _run(self, region: Region, saving: str) -> None:
        source, region.in_python = self.source, _in_python
        call = f"{source.object(region.run)}(thread, {saving}, {source.names(region.inputs)})"
        source.line(f"({source.names(region.outputs)}) = {call}")

    def assign(self, targets: list[Value], values: list[Value]) -> None:
        if targets:
            self.source.line(f"{self.source.names(targets)} = {self.source.names(values)}")

    def op(self, op: Op) -> None:
        if op.signature.region == "function":
            self.function(name := self.source.fresh("region"), op.regions[0])
            self.set(op.results, self.target_call(op, name))
        else:
            super().op(op)

    def _poll(self, op: Op) -> None:
        self.source.line(f"if machine.stop: thread.interrupt({self.source.object(op.site)})")

    def loop_body(self, op: Op, body: Block, carried: list[Value]) -> None:
        self._poll(op)
        self.block(body, carried)

    def _region_of(self, loop: Op) -> Region | None:
        if self._within and self._within.ops == [loop] and (self._within.is_loop or costs.trips(loop) is not None):
            return None
        return regions.of_loop(self.program, loop, nested=bool(self._within))

    def _iteration_saving(self, loop: Op) -> float:
        return 50 + costs.saving(self.program.costs, [op for region in loop.regions for op in region.ops])

    def counted_loop(self, op: Op) -> None:
        source, [body] = self.source, op.regions
        (lower, upper), (counter, *carried) = map(source.name, op.operands[:2]), body.arguments
        if region := self._region_of(op):
            return self._run(region, f"({upper} - {lower}) * {self._iteration_saving(op)} - {region.entry_cost}")
        self.assign(carried, op.operands[2:])
        with source.indented(f"for {source.name(counter)} in range({lower}, {upper}):"):
            self.loop_body(op, body, carried)
        self.assign(op.results, carried)

    def while_loop(self, op: Op) -> None:
        source, (condition, body), region = self.source, op.regions, self._region_of(op)
        self.assign(condition.arguments, op.operands)
        with source.indented("while True:"):
            if region:
                arguments = f"thread, {self._iteration_saving(op)}, {source.names(region.inputs)}"
                source.line(f"native = {source.object(region.enter)}({arguments})")
                source.line(f"if native is not None: ({source.names(condition.arguments)}) = native; break")
            self.block(condition)
            source.line(f"if not {source.name(condition.results[0])}: break")
            self.assign(body.arguments, condition.arguments)
            self.loop_body(op, body, condition.arguments)
        self.assign(op.results, condition.arguments)

    def switch(self, op: Op) -> None:
        [which] = op.operands
        for number, region in enumerate(op.regions):
            test = f"{'elif' if number else 'if'} {self.source.name(which)} <= {number}:"
            if region is op.regions[-1]:
                test = "else:" if number else "if True:"
            with self.source.indented(test):
                self.block(region, op.results)


def python_function(program: ProgramFacts, body: Block, within: Region | None = None) -> Callable[..., Any]:
    """From the thread and the body's arguments to its results."""
    source = Source()
    TieredEmitter(source, program, within).function("program", body)
    return source.compiled(program.name, "program")


def _in_python(region: Region) -> Callable[..., Any]:
    return python_function(region.program, Block(region.inputs, region.ops, region.outputs), region)
