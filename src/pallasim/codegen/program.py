"""Turns one program into one Python function."""

import math
from collections.abc import Callable
from functools import partial

from pallasim.codegen import dataflow, garbage_reach
from pallasim.codegen.costs import Costs
from pallasim.codegen.emitter import fragment, python_function
from pallasim.codegen.expressions import expression
from pallasim.codegen.facts import Operations, ProgramFacts
from pallasim.codegen.garbage_pass import with_marks
from pallasim.codegen.native import forms
from pallasim.codegen.source import Source
from pallasim.ir import Block, Kernel
from pallasim.ir.simplify import merge_repeats, remove_unused, sink_views

_LARGEST_FOLDED = 1 << 20  # elements; a constant lives as long as the kernel does


def following_garbage(kernel: Kernel, body: Block, operations: Operations, inputs_hold_garbage: bool) -> Block:
    _fold_constants(body, operations)
    reachable = garbage_reach.reachable(body, garbage_reach.clean_allocations(kernel, inputs_hold_garbage))
    return with_marks(body, reachable, partial(fragment, kernel.name, operations))


def compile_body(kernel: Kernel, body: Block, operations: Operations) -> Callable[..., None]:
    """The function takes the thread, and then the arguments of the body."""
    _fold_constants(body, operations)
    merge_repeats(body)
    remove_unused(body, set())
    sink_views(body)
    facts = ProgramFacts(kernel, body, operations, partial(fragment, kernel.name, operations), Costs(forms.has_form))
    return python_function(facts, body)


def _fold_constants(body: Block, operations: Operations) -> None:
    source = Source()
    for op in body.walk():
        pure = op.signature.effect in ("pure", "elementwise") and op.name not in ("call", "undefined_unless")
        if not pure or "guards" in op.attributes or op.name in operations or dataflow.is_folded(op):
            continue
        small = op.name == "broadcast" or math.prod(op.result.type.shape) <= _LARGEST_FOLDED
        if small and all(operand.constant is not None for operand in op.operands):
            op.result.constant = source.evaluate(expression(source, op))
