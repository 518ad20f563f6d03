import numpy as np
import pytest

from pallasim.findings import Location
from pallasim.ir import INDEX, ArrayType, Builder, Kernel, Program, Value, constant
from pallasim.ir.printer import format_kernel
from pallasim.ir.simplify import simplify
from pallasim.ir.verifier import MalformedIR, verify

SITE = Location("kernel.py", 3)


def kernel_of(builder):
    return Kernel("k", SITE, "tpu", [], [], {}, [Program("tensorcore", (1,), builder.block)])


def test_arithmetic_moves_before_a_broadcast_and_unused_values_go():
    builder = Builder(SITE)
    row = builder.value("iota", [], ArrayType((4,), np.dtype(np.int32)))
    builder.arithmetic("neg", row)
    builder.emit("print", [builder.arithmetic("add", builder.broadcast(row, (2, 4)), 1)])
    simplify(builder.block)
    verify(kernel_of(builder))
    assert format_kernel(kernel_of(builder)).splitlines() == [
        "k on tensorcore[1]",
        "^()",
        "  %0: int32[4] = iota()  # line 3",
        "  %1: int32[4] = add(%0, 1, written_for=(2, 4))  # line 3",
        "  %2: int32[2, 4] = broadcast(%1)  # line 3",
        "  print(%2)  # line 3",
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
