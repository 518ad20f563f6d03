"""Random programs give the same values, findings and garbage in both tiers, whatever their faults."""

import itertools
import random
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from ir_programs import Sketch, bits, run, tier, typed

from pallasim.dtypes import BOOL, FLOAT32, INT32, is_float, unsigned
from pallasim.garbage.marks import CLEAN
from pallasim.ir import INDEX, PREDICATE, constant
from pallasim.ir.independence import guard_iterations
from pallasim.machine import stored_marks

ROWS, COLUMNS = 4, 160
DTYPES = [INT32, FLOAT32, jnp.dtype("bfloat16")]
SHAPES = [(), (), (16,), (16,), (3, 72)]
STATES = ["idle", "idle", "unwritten", "half written", "source", "target"]


class RandomProgram(Sketch):
    """Loops, branches and copies over eight buffers.

    With `faulty`, indices may leave them, promises may be false, and buffers may be unwritten or have a copy in flight.
    """

    def __init__(self, seed, faulty):
        super().__init__()
        self.random, self.faulty = random.Random(seed), faulty
        self.refs = [self.ref((ROWS, COLUMNS), dtype) for dtype in DTYPES * 2]
        self.packed = self.ref((2 * ROWS, COLUMNS), DTYPES[2])
        self.table = self.ref((ROWS, COLUMNS), INT32, "hbm")
        self.semaphore, background = self.semaphores(2, "dma")
        self.states = self.random.choices(STATES if faulty else ["idle"], k=8)
        in_flight = [
            self.start_copy(ref, state, background)
            for ref, state in zip(self.outputs, self.states, strict=True)
            if state in ("source", "target")
        ]
        self.visible = []
        self.counted_loop(0)
        self.statements(0)
        for part in in_flight:
            self.emit("dma_wait", [part, background])

    def start_copy(self, ref, role, semaphore):
        part = self.index(ref, [constant(1), (constant(30), constant(30), 1)])
        self.store(other := self.scratch((30,), ref.type.dtype), constant(np.arange(30), ref.type.dtype))
        self.emit("dma_start", [*((part, other) if role == "source" else (other, part)), semaphore, None, None])
        return part

    def copy(self):
        """It goes by way of scratch, since its two ends may overlap."""
        type = typed(self.random.choice(SHAPES[2:]), self.random.choice(DTYPES))
        source, target = (self.view(type, 2, may_mask=False) for _ in range(2))
        stops = [source, scratch := self.scratch(type.shape, type.dtype), target]
        for ends in [*itertools.pairwise(stops)][self.faulty and self.random.random() < 0.2 :]:
            self.emit("dma_start", [*ends, self.semaphore, None, None])
            self.emit("dma_wait", [scratch, self.semaphore])
        if self.faulty and self.random.random() < 0.3:
            self.emit("discard", [source])
        self.emit("free", [scratch])

    def gather(self):
        """The table is the one ref that nothing writes, so that its rows need not be logged."""
        indices = self.position(ROWS, self.random.choice([2, 4]), (16,))
        rows = self.value("slice", [indices], typed((3,), INT32), key=(slice(3),))
        if self.random.random() < 0.5:
            self.store(in_memory := self.scratch((3,), INT32), rows)
            rows = in_memory
        target = self.index(self.refs[0], [(self.position(2, 2), constant(3), 1)])
        self.emit("gather_start", [self.table, target, rows, self.semaphore], add=False, ignored=None)
        self.emit("dma_wait", [target, self.semaphore])

    def any_type(self):
        return typed(self.random.choice(SHAPES), self.random.choice(DTYPES))

    def pick(self, type, depth=0):
        """An earlier value of this type, or a new one."""
        known = [value for value in self.visible if value.type == type]
        if known and self.random.random() < 0.3 + 0.2 * depth:
            return self.random.choice(known[-4:])
        if depth > 3:
            return constant(
                np.reshape(self.random.choices(range(-9, 40), k=int(np.prod(type.shape))), type.shape), type.dtype
            )
        self.visible.append(self.compute(type, depth + 1))
        return self.visible[-1]

    def compute(self, type, depth):
        choose, shape, dtype = self.random.choice, type.shape, type.dtype
        if dtype == BOOL:
            compared = typed(shape, choose(DTYPES))
            return self.value(choose(["lt", "ge", "ne"]), [self.pick(compared, depth) for _ in "xy"], type)
        match choose(["load", "load", "arithmetic", "arithmetic", "select", "convert", "reshaping", "function"]):
            case "load":
                return self.load(self.view(type, depth))
            case "arithmetic":
                names = ["add", "sub", "mul", "max", "div", *(["min"] if is_float(dtype) else ["xor", "shift_left"])]
                other = self.pick(typed(choose([shape, ()]), dtype), depth)
                return self.arithmetic(choose(names), self.pick(type, depth), other)
            case "select":
                which = self.pick(typed(choose([shape, ()]), BOOL), depth)
                return self.value("select", [which, self.pick(type, depth), self.pick(type, depth)], type)
            case "convert":
                return self.convert(self.pick(typed(shape, choose(DTYPES)), depth), dtype)
            case "function" if is_float(dtype):
                x = self.pick(type, depth)
                return self.arithmetic("atan2", x, x) if choose([0, 0, 1]) else self.arithmetic("tanh", x)
        return self.rearranged(type, depth)

    def rearranged(self, type, depth):
        shape, dtype = type.shape, type.dtype
        if not shape:
            x = self.pick(typed(self.random.choice(SHAPES[2:]), dtype), depth)
            return self.value("reduce", [x], type, operation="sum", axes=tuple(range(len(x.type.shape))))
        x, last = self.pick(type, depth), len(shape) - 1
        match self.random.randrange(6):
            case 0:
                return self.broadcast(self.pick(typed((), dtype), depth), shape)
            case 1:
                return self.value("slice", [x], type, key=(slice(None, None, -1),) * len(shape))
            case 2:
                parts = [
                    ((*[slice(None)] * last, part), size)
                    for part, size in [(slice(5, None), shape[-1] - 5), (slice(5), 5)]
                ]
                parts = [self.value("slice", [x], typed((*shape[:-1], size), dtype), key=key) for key, size in parts]
                return self.value("concatenate", parts, type, axis=last)
            case 3:
                flipped = typed((4, int(np.prod(shape)) // 4), dtype)
                return self.reshape(
                    self.value("transpose", [self.reshape(x, flipped.shape[::-1])], flipped, permutation=(1, 0)), shape
                )
            case 4:
                return self.value("roll", [x, self.pick(INDEX, depth)], type, axis=last)
        return self.value("scan", [x], type, operation=self.random.choice(["sum", "max"]))

    def position(self, limit, depth, shape=()):
        """Below `limit`, unless it is a fault."""
        value = self.pick(typed(shape, INT32), depth)
        if self.faulty and self.random.random() < 0.1:
            return self.random.choice([value, self.arithmetic("rem", value, limit + 2)])
        value = self.arithmetic("rem", self.arithmetic("and", value, 0xFFFF), limit)
        if not shape and self.random.random() < 0.1:
            return self.value("multiple_of", [value], INDEX, divisors=(2 if self.faulty else 1,))
        return value

    def view(self, type, depth, may_mask=True):
        ref, shape = self.random.choice([each for each in self.refs if each.type.dtype == type.dtype]), type.shape
        form = self.random.choice(["plain", "plain", "plain", "nested", "strided", "gather", "reshaped", "reshaped"])
        if len(shape) == 2:
            row = self.position(ROWS - shape[0] + 1, depth), constant(shape[0]), 1
        else:
            row = self.position(ROWS, depth, shape if form == "gather" else ())
        if form == "reshaped":
            ref = self.disguised(ref)
        if not shape or (form == "gather" and len(shape) == 1):
            column = self.position(COLUMNS, depth, shape)
        else:
            stride = 2 if form == "strided" else 1
            column = self.position(COLUMNS - (shape[-1] - 1) * stride, depth), constant(shape[-1]), stride
        if form == "nested" and len(shape) < 2:
            view = self.index(self.index(ref, [row]), [column])
        else:
            view = self.index(ref, [row, column])
        if shape and may_mask and self.random.random() < 0.2:
            return self.value("mask_ref", [view, self.pick(typed(shape, BOOL), depth)], view.type)
        return view

    def disguised(self, ref):
        """A view of the same shape and type, made by a detour."""
        type, dtype = ref.type, ref.type.dtype
        match self.random.randrange(6):
            case 4:
                ref = self.value("reshape_ref", [ref], replace(type, shape=(COLUMNS, ROWS)))
                return self.value("transpose_ref", [ref], type, permutation=(1, 0))
            case 5 if dtype == INT32:
                return self.value("bitcast_ref", [self.packed], type, axis=0)
            case 0:
                ref = self.value("reshape_ref", [ref], replace(type, shape=(2, 2, COLUMNS)))
            case 1:
                ref = self.value("transpose_ref", [ref], replace(type, shape=(COLUMNS, ROWS)), permutation=(1, 0))
            case 2:
                other = self.value("bitcast_ref", [ref], replace(type, dtype=unsigned(dtype)), axis=0)
                return self.value("bitcast_ref", [other], type, axis=0)
            case 3:
                parts = replace(type, shape=(ROWS * dtype.itemsize, COLUMNS), dtype=np.dtype(np.uint8))
                return self.value("bitcast_ref", [self.value("bitcast_ref", [ref], parts, axis=0)], type, axis=0)
        return self.value("reshape_ref", [ref], type)

    def statements(self, nesting):
        for _ in range(self.random.randint(1, 2)):
            if nesting < 2 and self.random.random() < 0.5:
                self.random.choice([self.counted_loop, self.while_loop, self.branch])(nesting)
            if self.random.random() < 0.4:
                self.random.choice([self.copy, self.copy, self.gather])()
            type = self.visible[-1].type if self.visible and self.visible[-1].type.dtype != BOOL else self.any_type()
            value = self.pick(type)
            self.emit(self.random.choice(["store", "store", "store_add"]), [self.view(type, 2), value])

    def body(self, nesting, arguments, results):
        outer = len(self.visible)
        with self.region(*arguments) as block:
            self.visible += block.arguments
            self.statements(nesting + 1)
            block.results = [self.pick(type) for type in results]
        del self.visible[outer:]
        return block

    def counted_loop(self, nesting):
        types = [self.any_type()] * self.random.randint(0, 2)
        upper = self.random.choice([constant(5), self.arithmetic("and", self.pick(INDEX, 2), 7)])
        operands = [constant(1), upper, *(self.pick(type, 2) for type in types)]
        self.visible += self.emit("for", operands, types, [self.body(nesting, [INDEX, *types], types)])
        if self.faulty and self.random.random() < 0.3:  # promises that the iterations are independent
            loop = self.block.ops[-1]
            self.block.ops[-1:-1] = guard_iterations(loop, loop.regions[0].arguments[0])

    def while_loop(self, nesting):
        types = [INDEX, self.any_type()]
        operands = [self.arithmetic("and", self.pick(INDEX, 2), 3), self.pick(types[1], 2)]
        with self.region(*types) as condition:
            condition.results = [self.value("lt", [condition.arguments[0], constant(4)], PREDICATE)]
        body = self.body(nesting, types, types[1:])
        outer, self.block = self.block, body
        body.results.insert(0, self.arithmetic("add", body.arguments[0], 1))
        self.block = outer
        self.visible += self.emit("while", operands, types, [condition, body])

    def branch(self, nesting):
        types, which = [self.any_type()], self.pick(self.random.choice([INDEX, PREDICATE]), 1)
        self.visible += self.emit("switch", [which], types, [self.body(nesting, [], types) for _ in range(2)])


def stored_codes(buffer):
    return np.broadcast_to(stored_marks.read(buffer.view(), lambda: CLEAN), buffer.array.shape).tolist()


def observe(name, seed, faulty):
    """All that a run leaves behind."""
    program, numbers = RandomProgram(seed, faulty), np.random.default_rng(seed)
    arrays = [(numbers.normal(size=shape) * 50).astype(dtype) for shape, dtype in program.shapes()]

    def prepare(machine, buffers):
        for buffer, state in zip(buffers, program.states, strict=True):
            if state == "unwritten":
                buffer.forget()
            elif state == "half written":
                buffer.mark_unwritten(buffer.view().index((3, ...)))

    with tier(name):
        result = run(program.compile(), arrays, prepare)
    machine, buffers = result.machine, result.buffers
    return {
        "findings": list(machine.findings),
        "out of range": machine.garbage.out_of_range,
        "deciding": machine.garbage.deciding,
        "marks": [buffer.missing and stored_codes(buffer) for buffer in buffers],
        "values": [bits(buffer.array).tolist() for buffer in buffers],
        "written": [(buffer.missing, buffer.missing and buffer.written_mask().tolist()) for buffer in buffers],
    }


def observe_both(seed, faulty):
    return observe("python", seed, faulty), observe("native" if seed % 3 else "optimized", seed, faulty)


@pytest.mark.parametrize("seed", range(25))
def test_correct_programs(seed):
    python, native = observe_both(seed, faulty=False)
    assert not python["findings"]
    assert [key for key in python if python[key] != native[key]] == []


def test_faulty_programs():
    found, decisions = set(), 0
    for seed in range(100):
        python, native = observe_both(seed, faulty=True)
        assert [key for key in python if python[key] != native[key]] == [], f"seed {seed}"
        found |= {name for finding in python["findings"] for name in (finding.kind, finding.code)}
        decisions += len(python["deciding"])
    assert found >= {"data-race", "out-of-bounds", "broken-contract", "parallel-loop-dependence"}
    assert decisions
