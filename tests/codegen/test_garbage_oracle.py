"""Holds the tracking of garbage to an oracle, which runs random programs on many values of garbage.

Run this file as a script for the rate at which tracking reports a dependence that the oracle does not find.
"""

import random
from dataclasses import replace

import numpy as np
import pytest
from ir_programs import Sketch, run, tier, typed

from pallasim.dtypes import BFLOAT16, BOOL, FLOAT32, INT32, bit_width, differences, is_float
from pallasim.ir import INDEX, constant
from pallasim.products import Product

SHAPE = (4, 4)
INT8 = np.dtype(np.int8)
TYPES = [FLOAT32, INT32, BFLOAT16, INT8]
FOR_FLOATS = ["add", "sub", "mul", "mul", "max", "min", "abs", "neg", "exp", "floor", "tanh", "sign"]
FOR_INTEGERS = ["add", "sub", "mul", "max", "neg", "and", "and", "or", "xor", "not", "population_count"]
UNARY = {"abs", "neg", "exp", "floor", "tanh", "sign", "not", "population_count"}


class RandomKernel(Sketch):
    """Its buffers are half garbage. Every value is a 4 by 4 matrix, and all that are left at the end are stored."""

    def __init__(self, seed, length=9):
        super().__init__()
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.refs = [self.ref(SHAPE, dtype) for dtype in TYPES * 2]
        self.pool = [self.load(ref) for ref in self.refs]
        for _ in range(length):
            self.step(depth=0)
        for value in self.pool[len(self.refs) :]:
            self.store(self.ref(SHAPE, value.type.dtype), value)

    def pick(self, *dtypes):
        choices = [each for each in self.pool if each.type.dtype in dtypes]
        if not choices or self.random.random() < 0.25:
            return constant(self.numbers.choice([0, 0, 1, 2, -1, 15], SHAPE), dtypes[0])
        return self.random.choice(choices[-3:])

    def step(self, depth):
        kinds = [self.compute] * 4 + [self.choose, self.move, self.combine, self.repack, self.through_memory]
        kinds += [self.loop] * (depth == 0)
        self.pool.append(self.random.choice(kinds)(self.random.choice(TYPES), depth))

    def compute(self, dtype, depth):
        if self.random.random() < 0.15:
            return self.convert(self.pick(self.random.choice(TYPES)), dtype)
        if not is_float(dtype) and self.random.random() < 0.25:
            name = self.random.choice(["shift_left", "shift_right_logical", "shift_right_arithmetic"])
            count = self.random.choice([self.pick(dtype), constant(self.random.randrange(bit_width(dtype)), dtype)])
            return self.arithmetic(name, self.pick(dtype), count)
        name = self.random.choice(FOR_FLOATS if is_float(dtype) else FOR_INTEGERS)
        return self.arithmetic(name, *(self.pick(dtype) for _ in range(1 if name in UNARY else 2)))

    def mask(self):
        if self.random.random() < 0.5:
            return constant(self.numbers.random(SHAPE) < 0.5, BOOL)
        dtype = self.random.choice(TYPES)
        test = self.compare(self.random.choice(["lt", "ge", "eq", "ne"]), self.pick(dtype), self.pick(dtype))
        return self.arithmetic(self.random.choice(["and", "or"]), test, self.mask())

    def choose(self, dtype, depth):
        return self.select(self.mask(), self.pick(dtype), self.pick(dtype))

    def move(self, dtype, depth):
        x, axis = self.pick(dtype), self.random.randrange(2)
        row = self.value("slice", [x], typed((1, 4), dtype), key=(slice(3, 4),))
        return self.random.choice(
            [
                lambda: self.value("transpose", [x], x.type, permutation=(1, 0)),
                lambda: self.value("roll", [x, constant(1)], x.type, axis=axis),
                lambda: self.broadcast(self.reshape(row, (4, 1)), SHAPE),
                lambda: self.value("concatenate", [row] * 4, x.type, axis=0),
            ]
        )()

    def combine(self, dtype, depth):
        if self.random.random() < 0.5:
            operation, axes = self.random.choice(["sum", "max"]), (self.random.randrange(2),)
            line = self.value("reduce", [self.pick(dtype)], typed((4,), dtype), operation=operation, axes=axes)
            return self.broadcast(line, SHAPE)
        result = FLOAT32 if is_float(dtype) else INT32
        dimensions = ((self.random.randrange(2),), (self.random.randrange(2),)), ((), ())
        operands = self.pick(dtype), self.pick(dtype)
        return self.value("dot", operands, typed(SHAPE, result), dimensions=dimensions, product=Product(result))

    def repack(self, dtype, depth):
        """Packs rows into words, changes the words' bits, and unpacks them."""
        x = self.pick(dtype)
        if is_float(dtype):  # a zero times finite garbage counts as clean, whatever its sign
            x = self.arithmetic("add", x, 0) if x.definition and x.definition.name != "load" else x
        words = self.value("bitcast", [x], typed((bit_width(dtype) // 8, 4), INT32), axis=0)
        name, operand = self.random.choice([("and", 0xFFFF), ("and", -0x10000), ("shift_left", 16), ("or", 0xFF)])
        return self.value("bitcast", [self.arithmetic(name, words, operand)], x.type, axis=0)

    def through_memory(self, dtype, depth):
        ref = self.random.choice([each for each in self.refs if each.type.dtype == dtype])
        form = self.random.choice(["row", "masked", "bytes"])
        if form == "masked":
            self.store(self.value("mask_ref", [ref, self.mask()], ref.type), self.pick(dtype))
        elif form == "row":
            row = self.value("slice", [self.pick(dtype)], typed((1, 4), dtype), key=(slice(0, 1),))
            self.store(self.index(ref, [(constant(self.random.randrange(4)), constant(1), 1)]), row)
        else:
            parts = replace(ref.type, shape=(4 * dtype.itemsize, 4), dtype=INT8)
            first = constant(self.random.randrange(parts.shape[0] - 3))
            view = self.index(self.value("bitcast_ref", [ref], parts, axis=0), [(first, constant(4), 1)])
            self.store(view, self.pick(INT8))
        return self.load(ref)

    def loop(self, dtype, depth):
        """It swaps two carried values each time."""
        initial, outer = [self.pick(dtype), self.pick(dtype)], len(self.pool)
        with self.region(INDEX, *(each.type for each in initial)) as body:
            self.pool += body.arguments[1:]
            for _ in range(3):
                self.step(depth + 1)
            body.results = [self.pick(dtype), body.arguments[1]]
        del self.pool[outer:]
        return self.emit("for", [constant(0), constant(3), *initial], [each.type for each in initial], [body])[1]


def garbage(numbers, dtype):
    """Random bits, or a few values that are likely to equal each other and the program's constants."""
    if numbers.random() < 0.3:
        return numbers.integers(0, 256, (*SHAPE, dtype.itemsize), np.uint8).view(dtype)[..., 0]
    values = [0, 1, -1, 2, 15, 3, -100, 100, *([np.nan, np.inf, -np.inf, 0.5] if is_float(dtype) else [])]
    return np.broadcast_to(numbers.choice(values, SHAPE if numbers.random() < 0.7 else ()), SHAPE).astype(dtype)


def compare(seed, name, tries):
    """Which elements of all buffers are marked as garbage, and which the oracle has seen change."""
    kernel, numbers = RandomKernel(seed), np.random.default_rng(seed)
    types = [dtype for _, dtype in kernel.shapes()]
    start = [numbers.integers(-2, 4, SHAPE).astype(dtype) for dtype in types]
    unwritten = [np.broadcast_to(numbers.random(SHAPE if seed % 2 else (4, 1)) < 0.35, SHAPE) for _ in types]

    def unwrite(machine, buffers):
        for buffer, missing in zip(buffers, unwritten, strict=True):
            buffer.mark_unwritten(buffer.view().checked((*missing.nonzero(), ...)))

    with tier(name):
        tracked = run(kernel.compile(), start, unwrite)
    assert not list(tracked.machine.findings)
    marked = [~buffer.written_mask() for buffer in tracked.buffers]
    changed, first = np.zeros_like(marked), None
    with tier("python"):
        executable = kernel.compile()
        for _ in range(tries):
            arrays = [
                np.where(missing, garbage(numbers, x.dtype), x) for x, missing in zip(start, unwritten, strict=True)
            ]
            arrays = [buffer.array for buffer in run(executable, arrays).buffers]
            first = first or arrays
            changed |= np.array([*map(differences, first, arrays)])
    return np.array(marked)[len(kernel.refs) :], changed[len(kernel.refs) :]


@pytest.mark.parametrize(("name", "seeds"), [("python", range(250)), ("native", range(250, 290))])
def test_no_dependence_is_missed_and_few_are_made_up(name, seeds):
    results = [compare(seed, name, tries=30) for seed in seeds]
    assert [seed for seed, (marked, changed) in zip(seeds, results, strict=True) if (changed & ~marked).any()] == []
    marked, changed = (sum(each.sum() for each in side) for side in zip(*results, strict=True))
    assert changed > 0.85 * marked


if __name__ == "__main__":
    results = [compare(seed, "python", tries=400) for seed in range(1000)]
    marked, changed = (np.concatenate(side) for side in zip(*results, strict=True))
    print(f"{marked.size} elements, {marked.sum()} marked, {(changed & ~marked).sum()} missed")
    print(f"{(marked & ~changed).sum() / marked.sum():.1%} of the marked ones never changed")
