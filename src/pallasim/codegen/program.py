"""Turns one program into one Python function."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from pallasim.codegen import dataflow, refs
from pallasim.codegen.expressions import expression
from pallasim.codegen.source import Source, from_numpy
from pallasim.ir import Block, Kernel, Op, Program, Value
from pallasim.machine import access

# What each of a target's operations does: a function of the thread, the site, the operands and the attributes.
Operations = Mapping[str, Callable[..., Any]]

_LARGEST_FOLDED = 1 << 20  # elements; a constant lives as long as the kernel does


def compile_program(kernel: Kernel, program: Program, operations: Operations) -> Callable[..., None]:
    """The function takes the thread, and then the arguments of the program's body."""
    source = Source()
    source.namespace.update(load=access.load, store=access.store)
    _Emitter(source, kernel, program.body, operations).function("program", program.body)
    exec(compile("\n".join(source.lines), f"<pallasim {kernel.name}>", "exec"), source.namespace)
    return source.namespace["program"]


class _Emitter:
    def __init__(self, source: Source, kernel: Kernel, body: Block, operations: Operations) -> None:
        self.source = source
        self.operations = operations
        self.from_memory = dataflow.values_from_memory(body)
        self.uncopied = dataflow.loads_without_copy(body, kernel.written)
        uses = Counter(operand for op in body.walk() for operand in op.operands)
        accessed = Counter(op.operands[0] for op in body.walk() if op.name in ("load", "store"))
        # Indexing that only loads and stores use needs no view.
        self.fused = {op for op in body.walk() if op.name == "index" and uses[op.result] == accessed[op.result]}

    def function(self, name: str, body: Block) -> None:
        source = self.source
        with source.indented(f"def {name}(thread, {source.names(body.arguments)}):"):
            source.line("machine = thread.machine; garbage = machine.garbage; garbage_reads = garbage.reads")
            self.block(body)

    def block(self, block: Block, results: list[Value] | None = None) -> None:
        for op in block.ops:
            self.decide(op, "an address", *op.named(*op.signature.addresses))
            self.op(op)
        if results:
            self.assign(results, block.results)

    def assign(self, targets: list[Value], values: list[Value]) -> None:
        if targets:
            self.source.line(f"{self.source.names(targets)} = {self.source.names(values)}")

    def decide(self, op: Op, role: str, *values: Value) -> None:
        source = self.source
        for value in values:
            if value in self.from_memory and value.constant is None:
                source.line(
                    f"if garbage_reads: garbage.decide({source.object(op.site)}, {role!r}, {source.name(value)})"
                )

    def op(self, op: Op) -> None:
        source = self.source
        match op.name:
            case "load":
                refs.load(source, op, self.fused, copy=op.result not in self.uncopied)
            case "store":
                refs.store(source, op, self.fused)
            case "for":
                self.counted_loop(op)
            case "while":
                self.while_loop(op)
            case "switch":
                self.switch(op)
            case "call":
                self.call(op)
            case _ if op.name in self.operations:
                self.target_op(op)
            case _ if op.signature.effect == "view":
                if op not in self.fused:
                    source.line(f"{source.name(op.result)} = {refs.view(source, op)}")
            case _:
                self.pure(op)

    def pure(self, op: Op) -> None:
        text = expression(self.source, op)
        small = op.name == "broadcast" or np.prod(op.result.type.shape) <= _LARGEST_FOLDED
        if small and all(operand.constant is not None for operand in op.operands):
            op.result.constant = self.source.evaluate(text)
        else:
            self.source.line(f"{self.source.name(op.result)} = {text}")

    def call(self, op: Op) -> None:
        source = self.source
        arguments = ", ".join(map(source.as_numpy, op.operands))
        source.line(f"{source.names(op.results)} = {source.object(op.attributes['function'])}({arguments})")
        for result in op.results:
            if not result.type.shape:
                source.line(f"{source.name(result)} = {from_numpy(source.name(result), result.type)}")

    def loop_body(self, op: Op, body: Block, carried: list[Value]) -> None:
        self.source.line(f"if machine.stop: machine.interrupt(thread, {self.source.object(op.site)})")
        self.block(body, carried)

    def counted_loop(self, op: Op) -> None:
        source, [body] = self.source, op.regions
        (lower, upper, *initial), (counter, *carried) = op.operands, body.arguments
        self.decide(op, "a loop's bound", lower, upper)
        self.assign(carried, initial)
        with source.indented(f"for {source.name(counter)} in range({source.name(lower)}, {source.name(upper)}):"):
            self.loop_body(op, body, carried)
        self.assign(op.results, carried)

    def while_loop(self, op: Op) -> None:
        condition, body = op.regions
        self.assign(condition.arguments, op.operands)
        with self.source.indented("while True:"):
            self.block(condition)
            self.decide(op, "a loop's condition", *condition.results)
            self.source.line(f"if not {self.source.name(condition.results[0])}: break")
            self.assign(body.arguments, condition.arguments)
            self.loop_body(op, body, condition.arguments)
        self.assign(op.results, condition.arguments)

    def switch(self, op: Op) -> None:
        [which] = op.operands
        self.decide(op, "a branch", which)
        for number, region in enumerate(op.regions):
            test = f"{'elif' if number else 'if'} {self.source.name(which)} <= {number}:"
            with self.source.indented("else:" if number and region is op.regions[-1] else test):
                self.block(region, op.results)

    def target_op(self, op: Op) -> None:
        source, kind = self.source, op.signature.region
        function = partial(self.operations[op.name], **op.attributes) if op.attributes else self.operations[op.name]
        carried = op.regions[0].arguments[len(op.regions[0].arguments) - len(op.results) :] if kind == "loop" else []
        given = op.operands[: len(op.operands) - len(carried)]
        arguments = ["thread", source.object(op.site), *map(source.name, given)]
        if kind == "function":
            arguments.insert(2, source.fresh("region"))
            self.function(arguments[2], op.regions[0])
        text = f"{source.object(function)}({', '.join(arguments)})"
        if kind == "loop":
            [body] = op.regions
            self.assign(carried, op.operands[len(given) :])
            with source.indented(
                f"for ({source.names(body.arguments[: len(body.arguments) - len(carried)])}) in {text}:"
            ):
                self.loop_body(op, body, carried)
            self.assign(op.results, carried)
        elif len(op.results) == 1:
            source.line(f"{source.name(op.result)} = {text}")
        else:
            source.line(f"{source.names(op.results)} = {text}" if op.results else text)
