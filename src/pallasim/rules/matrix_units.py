"""Operations on a matrix unit that the chip does not have, by their docstrings in JAX's pallas/mosaic/primitives.py."""

from collections.abc import Iterator

import numpy as np

from pallasim.chips import Chip
from pallasim.dtypes import bit_width, is_float
from pallasim.findings import Finding
from pallasim.ir import Kernel, Op

_FIRST_WITH_ACCUMULATORS = 7  # earlier generations have a result FIFO instead


def check(kernel: Kernel, chip: Chip) -> Iterator[Finding]:
    ops = [op for op in kernel.walk() if op.name in ("mxu_push", "mxu_multiply", "mxu_pop")]
    if absent := [op for op in ops if op.name != "mxu_push" and _accumulates(op) != _has_accumulators(chip)]:
        yield _wrong_generation(absent[0], chip)
        return
    for op in ops:
        if problem := _problem(op, ops, chip):
            yield Finding(
                kind="illegal",
                code="matrix-unit-operand",
                message=problem,
                locations=(op.site.labelled(f"refused for {chip.name}"),),
                help="take the number of units and the size of their operands from `pltpu.get_tpu_info()`",
            )


def _accumulates(op: Op) -> bool:
    return bool(op.named("accumulator"))


def _has_accumulators(chip: Chip) -> bool:
    return chip.generation >= _FIRST_WITH_ACCUMULATORS


def _wrong_generation(op: Op, chip: Chip) -> Finding:
    """The wording is what `ExplicitMXUTest` in JAX's tpu_pallas_test.py expects of the compiler."""
    if _has_accumulators(chip):
        lacks, use, says = "result FIFO", "`matmul_acc_lhs` and `matmul_pop`", "MatmulLhsFifoOp"
    else:
        lacks, use, says = "accumulators", "`matmul_lhs_fifo` and `matmul_pop_fifo`", "MatmulAccLhsOp"
    return Finding(
        kind="illegal",
        code="matrix-unit-generation",
        message=f"{says} not supported on TPU generations {'>=' if _has_accumulators(chip) else '<'} 7",
        locations=(op.site.labelled(f"the matrix units of {chip.name} have no {lacks}"),),
        help=f"use {use} on this chip",
    )


def _problem(op: Op, ops: list[Op], chip: Chip) -> str | None:
    mxu, size = op.attributes["mxu"], chip.mxu_size
    if not 0 <= mxu < chip.mxus:
        return f"there is no MXU {mxu}: a core of {chip.name} has {chip.mxus}"
    if (op.attributes.get("register") or 0) < 0:
        return f"there is no staging register {op.attributes['register']}"
    type = (op.result if op.name == "mxu_pop" else op.operands[0]).type
    lefts = [each.operands[0].type for each in ops if each.name == "mxu_multiply" and each.attributes["mxu"] == mxu]
    if op.name == "mxu_push":
        # The left-hand side decides the type of the product.
        depths = sorted({_depth(each.dtype, chip) for each in lefts or [type]})
        if type.shape not in [(depth, size) for depth in depths]:
            return f"a right-hand side must have the shape {(depths[0], size)}, and this one has {type.shape}"
        return None
    rows = chip.sublanes * 32 // bit_width(type.dtype)
    columns = size if op.name == "mxu_pop" else _depth(type.dtype, chip)
    if len(type.shape) != 2 or type.shape[0] % rows or type.shape[1] != columns:
        what = "a result" if op.name == "mxu_pop" else "a left-hand side"
        return f"{what} of {type.dtype.name} needs a multiple of {rows} rows and {columns} columns, not {type.shape}"
    if op.name == "mxu_pop":
        fits = not lefts or any(is_float(each.dtype) == is_float(type.dtype) for each in lefts)
        if bit_width(type.dtype) != 32 or not fits:
            return f"results are float32 for floats and int32 for integers, and this pops {type.dtype.name}"
    return None


def _depth(dtype: np.dtype, chip: Chip) -> int:
    """The length of the dimension that a product contracts."""
    return chip.mxu_size * (2 if bit_width(dtype) < 8 else 1)
