"""Runs IR that a test has built by hand, in any tier, the way a launch does."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

from pallasim.codegen import costs, regions
from pallasim.codegen.native.compiled import CompiledRegion
from pallasim.dtypes import is_float, raw_bits
from pallasim.findings import Location
from pallasim.frontend.devices import find_chip
from pallasim.ir import INDEX, Allocation, ArrayType, Block, Builder, Kernel, Program, RefType, Value, constant
from pallasim.ir.verifier import verify
from pallasim.launch.executable import Executable
from pallasim.launch.runs import Runner
from pallasim.launch.watchdog import Watchdog
from pallasim.machine.machine import Conditions, Machine
from pallasim.targets.target import Operands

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
    """A TPU kernel in which each operation gets a line of its own, and each ref is an input aliased to an output."""

    def __init__(self, cores=1):
        super().__init__(Location("sketch.py", 0))
        self.cores, self.core = cores, Value(INDEX)
        self.outputs = {}  # by input

    def emit(self, *arguments, **attributes):
        self.site = Location("sketch.py", self.site.line + 1)
        return super().emit(*arguments, **attributes)

    def ref(self, shape, dtype, space="vmem"):
        name, type = f"ref{len(self.outputs)}", RefType(shape, np.dtype(dtype), space)
        given, made = (Value(type, roots=frozenset([Allocation(name, type, self.site)])) for _ in range(2))
        self.outputs[given] = made
        return given

    def scratch(self, shape, dtype):
        return self.alloc(Allocation("scratch", RefType(shape, np.dtype(dtype), "vmem"), self.site))

    def semaphores(self, count, holds="regular"):
        type = RefType((count,), np.dtype(object), "semaphore", holds=holds)
        array = self.alloc(Allocation("semaphores", type, self.site))
        return [self.index(array, [constant(number)]) for number in range(count)]

    def shapes(self):
        return [(each.type.shape, each.type.dtype) for each in self.outputs]

    def store(self, ref, value):
        self.emit("store", [ref, value])

    def peer(self, core):
        return self.value("peer", [constant(core), None], INDEX, kind="tensorcore", logical=False)

    def signal(self, semaphore, core, amount=1):
        self.emit("semaphore_signal", [semaphore, constant(amount), self.peer(core)])

    def wait(self, semaphore, amount=1):
        self.emit("semaphore_wait", [semaphore, constant(amount)], decrement=True)

    def pause(self, unused_semaphore):
        """A core that polls lets the others run."""
        self.value("semaphore_read", [unused_semaphore], INDEX)

    @contextmanager
    def on_core(self, number):
        with self.region() as body:
            yield
        self.emit("switch", [self.compare("eq", self.core, number)], [], [Block(), body])

    def compile(self):
        self.block.arguments = [Value(INDEX), self.core, *self.outputs, *self.outputs.values()]
        inputs, outputs = ([min(ref.roots) for ref in refs] for refs in (self.outputs, self.outputs.values()))
        aliases, program = {n: n for n in range(len(inputs))}, Program("tensorcore", (self.cores,), self.block)
        kernel = Kernel("sketch", self.site, "tpu", inputs, outputs, aliases, [program])
        verify(kernel)
        # A TPU would flush subnormal numbers, and so leave the arithmetic on them untested.
        return Executable(kernel, replace(find_chip("tpu-v6e"), platform="gpu"), [])


@dataclass
class Result:
    machine: Machine
    buffers: list


def run(executable, arrays, prepare=lambda machine, buffers: None, seed=0):
    """`prepare` can change the buffers before each attempt."""
    target, attempts = executable.target, []

    def execution(machine, job):
        made = target.execution(machine, job)
        attempts.append([made.buffers.operands[0][each].buffer for each in job.kernel.outputs])
        prepare(machine, attempts[-1])
        return made

    runner = Runner(executable, {0: Operands(arrays, [*map(np.empty_like, arrays)])}, Watchdog(), {}, threads=1)
    with mock.patch.object(executable, "target", replace(target, execution=execution)):
        return Result(runner.run(Conditions(seed=seed)), attempts[-1])


def evaluate(name, cases):
    """The result of each case, which is a function of a builder and loaded values, and the arrays to load."""
    sketch, operands, positions = Sketch(), [], []
    for build, arrays in cases:
        value = build(sketch, *(sketch.load(sketch.ref(array.shape, array.dtype)) for array in arrays))
        sketch.store(sketch.ref(value.type.shape, value.type.dtype), value)
        operands += arrays
        operands += [np.zeros(*each) for each in sketch.shapes()[len(operands) :]]
        positions.append(len(operands) - 1)
    with tier(name):
        result = run(sketch.compile(), operands)
    assert not list(result.machine.findings)
    return [result.buffers[position].array for position in positions]


def typed(shape, dtype):
    return ArrayType(tuple(shape), np.dtype(dtype))


def bits(array):
    """Every NaN counts as the same one: which operand's payload survives is the compiler's choice."""
    array = np.asarray(array)
    if is_float(array.dtype):
        with np.errstate(invalid="ignore"):
            array = np.where(array != array, np.array(np.nan).astype(array.dtype), array)
    return raw_bits(array)
