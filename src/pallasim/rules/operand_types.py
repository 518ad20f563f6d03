"""Arithmetic on types that a TensorCore has no instruction for."""

from collections.abc import Iterator

from pallasim.chips import Chip
from pallasim.dtypes import BOOL, bit_width, is_integer
from pallasim.findings import Finding
from pallasim.ir import Kernel, Op, Value
from pallasim.rules.inferred import likely_refusal, tensorcore_ops

# JAX's hardware tests assert that each of these is refused for narrow scalars. The values are MLIR's names.
_SCALAR_OPERATIONS = {
    "add": "addi",
    "and": "andi",
    "div": "divsi",
    "max": "maxsi",
    "min": "minsi",
    "mul": "muli",
    "or": "ori",
    "shift_left": "shli",
    "shift_right_arithmetic": "shrsi",
    "shift_right_logical": "shrui",
    "sub": "subi",
    "xor": "xori",
}


def check(kernel: Kernel, chip: Chip) -> Iterator[Finding]:
    folded: set[Value] = set()  # what the compiler works out before it looks at types
    for op in tensorcore_ops(kernel):
        if op.signature.effect == "elementwise" and all(x.constant is not None or x in folded for x in op.operands):
            folded.add(op.result)
        elif op.name == "dot":
            yield from _check_product(op, chip)
        elif op.name in _SCALAR_OPERATIONS:
            yield from _check_arithmetic(op)


def _check_product(op: Op, chip: Chip) -> Iterator[Finding]:
    types = [operand.type for operand in op.operands]
    if any(len(type.shape) < 2 or 1 in type.shape[-2:] for type in types):  # may be done without the matrix unit
        return
    if all(is_integer(type.dtype) for type in types):
        refused = [type for type in types if chip.generation < 5 or bit_width(type.dtype) > 8]
    else:
        refused = [type for type in types if type.dtype.name == "float8_e4m3b11fnuz" and chip.generation in (4, 7)]
    if refused:
        yield likely_refusal(
            op,
            "matmul-operand-type",
            f"{chip.name} cannot multiply matrices of {refused[0].dtype.name}",
            f"multiplies {types[0]} by {types[1]}",
            help="convert the operands to bfloat16 or float32 in the kernel",
            says="Unsupported matmul RHS type on target" if types[1] in refused else "Bad lhs type",
            source="XLA's error E2001, `TpuInfo.is_matmul_supported` and the chips that JAX's hardware tests skip",
        )


def _check_arithmetic(op: Op) -> Iterator[Finding]:
    dtype = op.result.type.dtype
    if dtype == BOOL or not is_integer(dtype) or bit_width(dtype) >= 32 or _is_trivial(op):
        return
    if not op.attributes.get("written_for", op.result.type.shape):
        what, says = "scalars", f"Only i32 arith.{_SCALAR_OPERATIONS[op.name]} is supported"
    elif op.name == "add" and bit_width(dtype) < 16:
        what, says = "vectors", "Only vector<i16> and vector<i32> are supported"
    else:
        return
    yield Finding(
        kind="illegal",
        code="narrow-integer-arithmetic",
        message=f"a TensorCore has no `{op.name}` for {what} of {dtype.name}",
        locations=(op.site.labelled(f"computes in {dtype.name}"),),
        help="convert to int32, compute, and convert back",
        notes=(f"the TPU's compiler says \"Not implemented: {says}\", as JAX's tpu_pallas_test.py asserts",),
    )


def _is_trivial(op: Op) -> bool:
    """Whether the compiler may simplify the operation away, as it does `x + 0` and `x * 1`."""
    trivial = (0, 1) if op.name in ("mul", "div") else (0,)
    return any(isinstance(operand.constant, int) and operand.constant in trivial for operand in op.operands)
