"""Turns one program into one Python function."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pallasim.codegen import dataflow, garbage_reach
from pallasim.codegen.emitter import TieredEmitter, fragment
from pallasim.codegen.expressions import expression
from pallasim.codegen.garbage_pass import with_marks
from pallasim.codegen.source import Source
from pallasim.ir import Block, Kernel, Program
from pallasim.ir.simplify import remove_unused

# What each of a target's operations does: a function of the thread, the site, the operands and the attributes.
Operations = Mapping[str, Callable[..., Any]]

_LARGEST_FOLDED = 1 << 20  # elements; a constant lives as long as the kernel does


def compile_program(
    kernel: Kernel, program: Program, operations: Operations, inputs_hold_garbage: bool = False
) -> Callable[..., None]:
    """The function takes the thread, and then the arguments of the program's body."""
    return compile_body(kernel, following_garbage(kernel, program.body, operations, inputs_hold_garbage), operations)


def following_garbage(kernel: Kernel, body: Block, operations: Operations, inputs_hold_garbage: bool) -> Block:
    _fold_constants(body, operations)
    reachable = garbage_reach.reachable(body, garbage_reach.clean_allocations(kernel, inputs_hold_garbage))
    return with_marks(body, reachable, partial(fragment, kernel.name, operations))


def compile_body(kernel: Kernel, body: Block, operations: Operations) -> Callable[..., None]:
    remove_unused(body, set())
    source = Source()
    TieredEmitter(source, Analysis(kernel, body, operations)).function("program", body)
    source.run(kernel.name)
    return source.namespace["program"]


def _fold_constants(body: Block, operations: Operations) -> None:
    source = Source()
    for op in body.walk():
        pure = op.signature.effect in ("pure", "elementwise") and op.name not in ("call", "undefined_unless")
        if not pure or op.name in operations or dataflow.is_folded(op):
            continue
        small = op.name == "broadcast" or math.prod(op.result.type.shape) <= _LARGEST_FOLDED
        if small and all(operand.constant is not None for operand in op.operands):
            op.result.constant = source.evaluate(expression(source, op))


class Analysis:
    """What both tiers need to know of a program."""

    def __init__(self, kernel: Kernel, body: Block, operations: Operations) -> None:
        self.name = kernel.name
        self.body = body
        self.operations = operations
        aliased = [(kernel.inputs[position], kernel.outputs[output]) for position, output in kernel.aliases.items()]
        self.writable = kernel.written.union(*aliased)
        self.fragment = partial(fragment, kernel.name, operations)
