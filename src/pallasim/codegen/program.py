"""Turns one program into one Python function."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pallasim.codegen import dataflow
from pallasim.codegen.emitter import Emitter, TieredEmitter
from pallasim.codegen.expressions import expression
from pallasim.codegen.source import Source
from pallasim.ir import INDEX, Block, Kernel, Op, Program, Value
from pallasim.machine.garbage import BOUND, COMPARED

# What each of a target's operations does: a function of the thread, the site, the operands and the attributes.
Operations = Mapping[str, Callable[..., Any]]

_LARGEST_FOLDED = 1 << 20  # elements; a constant lives as long as the kernel does


def compile_program(kernel: Kernel, program: Program, operations: Operations) -> Callable[..., None]:
    """The function takes the thread, and then the arguments of the program's body."""
    _fold_constants(program.body, operations)
    source = Source()
    TieredEmitter(source, Analysis(kernel, program.body, operations)).function("program", program.body)
    source.run(kernel.name)
    return source.namespace["program"]


def _fold_constants(body: Block, operations: Operations) -> None:
    source = Source()
    for op in body.walk():
        pure = op.signature.effect in ("pure", "elementwise") and op.name != "call" and op.name not in operations
        if not pure or dataflow.is_folded(op) or any(operand.constant is None for operand in op.operands):
            continue
        if op.name == "broadcast" or math.prod(op.result.type.shape) <= _LARGEST_FOLDED:
            op.result.constant = source.evaluate(expression(source, op))


class Analysis:
    """What both tiers need to know of a program."""

    def __init__(self, kernel: Kernel, body: Block, operations: Operations) -> None:
        self.name = kernel.name
        self.body = body
        self.operations = operations
        aliased = [(kernel.inputs[position], kernel.outputs[output]) for position, output in kernel.aliases.items()]
        self.writable = kernel.written.union(*aliased)
        self._from_memory = dataflow.values_from_memory(body)

    def decisions(self, op: Op) -> list[tuple[str, Value]]:
        """The operands that garbage could decide but must not, each with its role."""
        if op.name == "for":
            return self._doubtful(BOUND, op.operands[:2])
        if op.name == "switch":
            return self._doubtful("a branch", op.operands)
        if op.name in ("eq", "ne") and all(each.type == INDEX for each in op.operands):
            return [(COMPARED, each) for each in op.operands] if self._doubtful(COMPARED, op.operands) else []
        return self._doubtful("an address", op.named(*op.signature.addresses))

    def condition_decisions(self, loop: Op) -> list[tuple[str, Value]]:
        return self._doubtful("a loop's condition", loop.regions[0].results)

    def _doubtful(self, role: str, values: Sequence[Value]) -> list[tuple[str, Value]]:
        return [(role, value) for value in values if value in self._from_memory and value.constant is None]

    def fragment(self, ops: list[Op], inputs: list[Value], outputs: list[Value]) -> Callable[..., Any]:
        """A function from the thread and the inputs to the outputs, for what native code leaves to Python."""
        source = Source()
        emitter = Emitter(source, self)
        with source.indented(f"def fragment(thread, {source.names(inputs)}):"):
            for op in ops:
                emitter.op(op)
            source.line(f"return ({source.names(outputs)})")
        source.run(self.name)
        return source.namespace["fragment"]
