"""Runs IR that a test has built by hand, in any tier, on buffers that the test has set up."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np

from pallasim.codegen import costs, regions
from pallasim.codegen.native.compiled import CompiledRegion
from pallasim.codegen.program import compile_program
from pallasim.dtypes import is_float, raw_bits
from pallasim.findings import Location
from pallasim.ir import Allocation, ArrayType, Builder, Kernel, Program, RefType, Value
from pallasim.ir.verifier import verify
from pallasim.machine.buffers import Buffer
from pallasim.machine.machine import Machine, Settings
from pallasim.machine.threads import Thread
from pallasim.targets import target_named

TIERS = ("python", "native", "optimized")


@contextmanager
def tier(name):
    """Makes native code seem free or useless, and checks that it ran or did not."""
    with (
        mock.patch.object(costs, "saving", return_value=-1e18 if name == "python" else 1e18),
        mock.patch.object(regions, "OPTIMIZE_AFTER", 0 if name == "optimized" else np.inf),
        mock.patch.object(CompiledRegion, "run", autospec=True, side_effect=CompiledRegion.run) as run,
    ):
        yield
    assert run.called == (name != "python")


class Sketch(Builder):
    """Each operation gets a line of its own."""

    def __init__(self):
        super().__init__(Location("sketch.py", 0))
        self.allocations = []

    def emit(self, *arguments, **attributes):
        self.site = Location("sketch.py", self.site.line + 1)
        return super().emit(*arguments, **attributes)

    def ref(self, shape, dtype):
        allocation = Allocation(f"ref{len(self.allocations)}", RefType(shape, np.dtype(dtype), "vmem"), self.site)
        self.allocations.append(allocation)
        self.block.arguments.append(Value(allocation.type, roots=frozenset([allocation])))
        return self.block.arguments[-1]

    def shapes(self):
        return [(each.type.shape, each.type.dtype) for each in self.allocations]

    def store(self, ref, value):
        self.emit("store", [ref, value])

    def compile(self, aliases=None):
        program = Program("tensorcore", (1,), self.block)
        kernel = Kernel("sketch", self.site, "tpu", self.allocations, self.allocations, aliases or {}, [program])
        verify(kernel)
        return compile_program(kernel, program, target_named("tpu").operations, inputs_hold_garbage=True)


@dataclass
class Result:
    machine: Machine
    buffers: list


def run(function, buffers, prepare=lambda thread: None, settings=None):
    machine = Machine(settings or Settings())
    thread = Thread(machine, "core")

    def body():
        prepare(thread)
        function(thread, *(buffer.view() for buffer in buffers))

    machine.scheduler.spawn(thread, body)
    machine.run()
    return Result(machine, buffers)


def evaluate(name, cases):
    """The result of each case, which is a function of a builder and loaded values, and the arrays to load."""
    sketch, buffers, results = Sketch(), [], []
    for build, arrays in cases:
        value = build(sketch, *(sketch.load(sketch.ref(array.shape, array.dtype)) for array in arrays))
        buffers += [Buffer("x", array.copy(), initialized=True) for array in arrays]
        buffers += [Buffer("scratch", np.empty(*each)) for each in sketch.shapes()[len(buffers) :]]
        sketch.store(sketch.ref(value.type.shape, value.type.dtype), value)
        results.append(np.empty(value.type.shape, value.type.dtype))
        buffers.append(Buffer("out", results[-1]))
    with tier(name):
        assert not list(run(sketch.compile(), buffers).machine.findings)
    return results


def typed(shape, dtype):
    return ArrayType(tuple(shape), np.dtype(dtype))


def bits(array):
    """Every NaN counts as the same one: which operand's payload survives is the compiler's choice."""
    array = np.asarray(array)
    if is_float(array.dtype):
        with np.errstate(invalid="ignore"):
            array = np.where(array != array, np.array(np.nan).astype(array.dtype), array)
    return raw_bits(array)
