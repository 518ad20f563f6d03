"""A loaded value does not change when its buffer does, although both tiers avoid copying where they can."""

from dataclasses import replace

import numpy as np
import pytest
from ir_programs import TIERS, Sketch, run, tier

from pallasim.dtypes import BOOL, FLOAT32, INT32
from pallasim.ir import INDEX, PREDICATE, ArrayType, constant

SHAPE = (4, 128)
X = np.arange(1, 513, dtype=np.int32).reshape(SHAPE)


def unknown(sketch, value, dtype=INT32):
    """A scalar that no pass can see through."""
    return sketch.convert(sketch.arithmetic("mul", sketch.load(sketch.one), value), dtype)


def carried(sketch, x, count):
    with sketch.region(INDEX, x.type) as body:
        body.results = body.arguments[1:]
    return sketch.emit("for", [constant(0), unknown(sketch, count), x], [x.type], [body])[0]


def branched(sketch, make):
    regions = []
    for _ in range(2):
        with sketch.region() as region:
            region.results = [make()]
        regions.append(region)
    return sketch.emit("switch", [unknown(sketch, 1)], [regions[0].results[0].type], regions)[0]


def transposed(sketch, x):
    return sketch.value("transpose", [x], replace(x.type, shape=x.type.shape[::-1]), permutation=(1, 0))


def through(name, dtype, **attributes):
    def route(sketch, ref):
        other = sketch.value(name, [sketch.load(ref)], ArrayType(SHAPE, dtype), **attributes)
        return sketch.value(name, [other], ArrayType(SHAPE, INT32), **attributes)

    return route


def unary(name, **attributes):
    return lambda sketch, ref: sketch.value(name, [sketch.load(ref)], ArrayType(SHAPE, INT32), **attributes)


# Each gives the value of the ref, by a route on which NumPy may hand back the same memory.
ROUTES = {
    "load": lambda sketch, ref: sketch.load(ref),
    "reshape": lambda sketch, ref: sketch.reshape(sketch.reshape(sketch.load(ref), (512,)), SHAPE),
    "broadcast": lambda sketch, ref: sketch.reshape(sketch.broadcast(sketch.load(ref), (1, *SHAPE)), SHAPE),
    "transpose": lambda sketch, ref: transposed(sketch, transposed(sketch, sketch.load(ref))),
    "slice": unary("slice", key=(slice(None),)),
    "convert": unary("convert"),
    "reduce": unary("reduce", operation="max", axes=()),
    "call": unary("call", function=lambda x: [x], label="identity"),
    "multiple_of": unary("multiple_of", divisors=(1,)),
    "concatenate": unary("concatenate", axis=0),
    "reinterpret": through("reinterpret", FLOAT32),
    "bitcast": through("bitcast", FLOAT32, axis=0),
    "add": lambda sketch, ref: sketch.arithmetic("add", sketch.load(ref), 0),
    "select": lambda sketch, ref: sketch.value(
        "select", [unknown(sketch, 1, BOOL), sketch.load(ref), sketch.load(ref)], ArrayType(SHAPE, INT32)
    ),
    "empty loop": lambda sketch, ref: carried(sketch, sketch.load(ref), 0),
    "loop": lambda sketch, ref: carried(sketch, sketch.load(ref), 2),
    "load in a branch": lambda sketch, ref: branched(sketch, lambda: sketch.load(ref)),
    "through a branch": lambda sketch, ref: (lambda x: branched(sketch, lambda: x))(sketch.load(ref)),
}

CHANGES = {
    "store": lambda sketch, ref: sketch.store(ref, constant(0)),
    "add": lambda sketch, ref: sketch.emit("store_add", [ref, constant(X)]),
    "in a branch": lambda sketch, ref: branched(sketch, lambda: sketch.store(ref, constant(0)) or constant(0)),
}


def outcome(name, build, aliased=False):
    """What `build` gives, from a ref to `X` and a ref through which to change it."""
    sketch = Sketch()
    source, out, sketch.one = sketch.ref(SHAPE, INT32), sketch.ref(SHAPE, INT32), sketch.ref((), INT32)
    sketch.store(out, build(sketch, source, sketch.outputs[source] if aliased else source))
    with tier(name):
        return run(sketch.compile(), [X, X * 0, np.array(1, np.int32)]).buffers[1].array


@pytest.mark.parametrize("name", TIERS)
@pytest.mark.parametrize("route", ROUTES)
def test_whatever_the_route(name, route):
    for change, aliased in [*((each, False) for each in CHANGES.values()), (CHANGES["store"], True)]:

        def build(sketch, source, target, change=change):
            value = ROUTES[route](sketch, source)
            change(sketch, target)
            return value

        np.testing.assert_array_equal(outcome(name, build, aliased), X)


@pytest.mark.parametrize("name", TIERS)
def test_a_view_keeps_the_indices_that_it_was_given(name):
    def build(sketch, source, target):
        table = sketch.index(source, [constant(0)])
        sketch.store(table, constant(np.arange(128)[::-1]))
        view = sketch.index(source, [constant(1), sketch.load(table)])
        sketch.store(table, constant(0))
        return sketch.load(view)

    np.testing.assert_array_equal(outcome(name, build)[0], X[1, ::-1])


@pytest.mark.parametrize("name", TIERS)
@pytest.mark.parametrize("operation", ["store", "store_add"])
def test_a_store_may_overlap_what_it_stores(name, operation):
    def build(sketch, source, target):
        rows = sketch.load(sketch.index(source, [(constant(0), constant(3), 1)]))
        sketch.emit(operation, [sketch.index(source, [(constant(1), constant(3), 1)]), rows])
        return sketch.load(source)

    np.testing.assert_array_equal(outcome(name, build)[1:], X[:3] + X[1:] * (operation == "store_add"))


@pytest.mark.parametrize("name", TIERS)
def test_a_while_loop_that_overwrites_the_buffer(name):
    def build(sketch, source, target):
        x = sketch.load(source)
        with sketch.region() as condition:
            first = sketch.load(sketch.index(source, [constant(0), constant(0)]))
            condition.results = [sketch.value("lt", [first, constant(4)], PREDICATE)]
        with sketch.region() as body:
            sketch.store(source, sketch.arithmetic("add", sketch.load(source), x))
        sketch.emit("while", [], [], [condition, body])
        return sketch.load(source)

    np.testing.assert_array_equal(outcome(name, build), 4 * X)
