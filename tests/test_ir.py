from contextlib import nullcontext

import numpy as np
import pytest

from pallasim.findings import Location
from pallasim.garbage import roles
from pallasim.ir import INDEX, ArrayType, Block, Builder, Kernel, Program, Value, constant
from pallasim.ir.counts import deciding_counts
from pallasim.ir.dialects import SIGNATURES
from pallasim.ir.printer import format_kernel
from pallasim.ir.simplify import simplify
from pallasim.ir.solver import propagate
from pallasim.ir.verifier import MalformedIR, verify

SITE = Location("kernel.py", 3)


def kernel_of(builder):
    return Kernel("k", SITE, "tpu", [], [], {}, [Program("tensorcore", (1,), builder.block)])


def test_arithmetic_moves_before_a_broadcast_and_unused_values_go():
    builder = Builder(SITE)
    row = builder.value("iota", [], ArrayType((4,), np.dtype(np.int32)))
    builder.arithmetic("neg", row)
    builder.emit("print", [builder.arithmetic("add", builder.broadcast(row, (2, 4)), 1)], render=str)
    simplify(builder.block)
    verify(kernel_of(builder))
    assert format_kernel(kernel_of(builder)).splitlines() == [
        "k on tensorcore[1]",
        "^()",
        "  %0: int32[4] = iota()  # line 3",
        "  %1: int32[4] = add(%0, 1, written_for=(2, 4))  # line 3",
        "  %2: int32[2, 4] = broadcast(%1)  # line 3",
        "  print(%2, render=<function>)  # line 3",
    ]


@pytest.mark.parametrize(
    ("name", "operands", "problem"),
    [
        ("teleport", [], "is not an operation"),
        ("add", [constant(1)], "has 1 operands"),
        ("neg", [Value(INDEX)], "cannot see"),
        ("store", [constant(1), constant(1)], "not a ref"),
        ("neg", [constant([1, 2])], "shape"),
    ],
)
def test_the_verifier_names_what_is_wrong(name, operands, problem):
    builder = Builder(SITE)
    builder.emit(name, operands, [INDEX])
    with pytest.raises(MalformedIR, match=problem):
        verify(kernel_of(builder))


@pytest.mark.parametrize(
    ("name", "attributes", "problem"),
    [
        ("wgmma_wait", {"pending": 1}, None),
        ("wgmma_wait", {"pending": np.int64(1)}, None),
        ("wgmma_wait", {}, "lacks the attribute `pending`"),
        ("wgmma_wait", {"pending": None}, "`pending=None`, which is not of type"),
        ("wgmma_wait", {"pending": 1, "pendant": 1}, "unknown attribute `pendant`"),
        ("commit_smem", {"pending": 1}, "unknown attribute `pending`"),
        ("free", {}, None),
        ("free", {"last": "yes"}, "not of type"),
        ("use_loaded", {"numbers": [1]}, "not of type"),
        ("call", {"function": abs, "label": "abs", "garbage_rule": None}, None),
        ("call", {"function": abs, "label": "abs", "garbage_rule": 1}, "not of type"),
        ("new_array", {"removable": False}, "not of type"),
    ],
)
def test_the_verifier_checks_attributes(name, attributes, problem):
    builder = Builder(SITE)
    builder.emit(name, **attributes)
    with pytest.raises(MalformedIR, match=problem) if problem else nullcontext():
        verify(kernel_of(builder))


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_names_only_its_own_operands(name):
    signature = SIGNATURES[name]
    named = {*signature.writes, *signature.addresses, *signature.data, *signature.roles}
    assert named <= set(signature.operands.replace("*", "").split())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("for", [roles.LOOP_BOUND, roles.LOOP_BOUND, None]),
        ("semaphore_signal", [None, roles.AMOUNT, None]),
        ("window_move", [None, roles.ADDRESS, roles.ADDRESS]),
    ],
)
def test_the_roles_of_operands(name, expected):
    assert [*map(SIGNATURES[name].role, range(3))] == expected


def unknown(builder):
    return builder.value("call", [], INDEX)


def loop(builder, upper, initial, step):
    """`step` takes the counter and the carried values, and gives the next ones."""
    with builder.region(INDEX, *[INDEX] * len(initial)) as body:
        body.results = step(*body.arguments)
    return builder.emit("for", [constant(0), upper, *initial], [INDEX] * len(initial), [body])


def branch(builder, which, *results):
    return builder.emit("switch", [which], [INDEX] * len(results[0]), [Block(results=[*each]) for each in results])


def through_arithmetic(op, value, facts):
    return facts if op.signature.removable else ()


def test_facts_go_round_a_loop_and_keep_to_their_places():
    builder = Builder(SITE)
    a, b, bound = (unknown(builder) for _ in range(3))
    results = loop(
        builder, bound, [a, constant(0), constant(0), b], lambda i, w, x, y, z: [w, builder.arithmetic("neg", w), x, z]
    )
    facts = propagate(builder.block.ops, {a: "a", b: "b", bound: "n"}, through_arithmetic)
    assert [facts[each] for each in results] == [{"a"}, {"a"}, {"a"}, {"b"}]


def test_a_branch_joins_the_facts_of_its_regions():
    builder = Builder(SITE)
    a, b, which = (unknown(builder) for _ in range(3))
    either, neither = branch(builder, which, [a, constant(0)], [b, constant(1)])
    facts = propagate(builder.block.ops, {a: "a", b: "b", which: "w"}, through_arithmetic)
    assert facts[either] == {"a", "b"} and neither not in facts


def test_a_fact_passes_each_use_once():
    """It moves one place in each iteration, so sweeping the program would take as many sweeps as there are places."""
    builder, places, passed = Builder(SITE), 50, []
    source = unknown(builder)

    def shift(counter, *values):
        return [values[0], *(builder.arithmetic("neg", each) for each in values[:-1])]

    results = loop(builder, constant(9), [source, *(constant(0) for _ in range(places))], shift)
    facts = propagate(builder.block.ops, {source: "a"}, lambda op, value, facts: passed.append(op) or facts)
    assert facts[results[-1]] == {"a"} and len(passed) == places


def _decides_a_while_loop(builder, count):
    with builder.region(INDEX) as condition:
        condition.results = [builder.compare("lt", condition.arguments[0], 4)]
    with builder.region(INDEX) as body:
        body.results = [count]
    builder.emit("while", [constant(0)], [INDEX], [condition, body])


def _bounds_a_tested_counter(builder, count):
    loop(builder, count, [], lambda i: branch(builder, i, [], []))


def _is_carried_past_a_branch(builder, count):
    loop(builder, constant(4), [count], lambda i, carried: [*branch(builder, i, [], []), carried])


@pytest.mark.parametrize(
    ("use", "is_tested"),
    [
        (lambda builder, count: branch(builder, builder.compare("eq", count, 3), [], []), True),
        (_decides_a_while_loop, True),
        (_bounds_a_tested_counter, True),
        (_is_carried_past_a_branch, False),
        (lambda builder, count: builder.emit("print", [count]), False),
    ],
)
def test_which_counts_are_tested(use, is_tested):
    builder = Builder(Location("kernel.py", 2))
    builder.value("fetch_and_add", [], INDEX)
    builder.site = SITE
    use(builder, builder.value("fetch_and_add", [], INDEX))
    assert deciding_counts(kernel_of(builder)) == ({SITE} if is_tested else set())
