"""Reshapes that move elements between lanes in a way that the compiler does not implement.

JAX's hardware tests now run most reshapes that Mosaic's last public source refused, such as any split of the last
dimension. What is left here is what they still skip.
"""

from collections.abc import Iterator

from pallasim.chips import Chip
from pallasim.dtypes import BOOL, bit_width
from pallasim.findings import Finding
from pallasim.ir import Kernel, Op, Value
from pallasim.rules.inferred import likely_refusal, tensorcore_ops

_FIRST_TO_MOVE_PACKED_LANES = 6  # the generation, by `test_reshape_unfold_minor_dim_to_R2`


def check(kernel: Kernel, chip: Chip) -> Iterator[Finding]:
    # The values whose last dimension is known to lie along the lanes. That of a reduced row, for one, does not.
    along_lanes: set[Value] = set()
    for op in tensorcore_ops(kernel):
        if _fills_lanes(op, along_lanes):
            along_lanes.add(op.result)
        elif op.name == "reshape" and op.operands[0] in along_lanes and op.result.type.shape:
            yield from _check_reshape(op, chip)


def _fills_lanes(op: Op, along_lanes: set[Value]) -> bool:
    if op.signature.effect == "elementwise":
        vectors = [operand for operand in op.operands if operand.type.shape]
        return bool(vectors) and along_lanes.issuperset(vectors)
    if op.name == "load":
        view = op.operands[0].definition
        if view and view.name == "index":
            strides = view.attributes["strides"]
            if len(strides) == len(view.operands[0].type.shape) and strides[-1] is None:
                return False
        squeezed = any(root.details and any(root.details.squeezed[-1:]) for root in op.operands[0].roots)
        return bool(op.result.type.shape) and not squeezed and op.operands[0].type.space == "vmem"
    return op.name == "iota" or (op.name == "dot" and len(op.result.type.shape) > 1)


def _check_reshape(op: Op, chip: Chip) -> Iterator[Finding]:
    [source], result = op.operands, op.result.type
    if source.type.shape[-1] == 1 or result.shape[-1] != 1:
        return
    if source.definition and source.definition.name == "iota":  # how an iota of any rank is built
        return
    change = f"reshapes {source.type} to {list(result.shape)}"
    if result.dtype == BOOL:
        yield likely_refusal(
            op,
            "unsupported-shape-cast",
            "a mask cannot be given a trailing dimension",
            change,
            help="add the dimension before comparing, or convert the mask to int32 first",
            says="unsupported shape cast",
            source="`test_where_broadcasting` in JAX's ops_test.py",
        )
    elif bit_width(result.dtype) < 32 and chip.generation < _FIRST_TO_MOVE_PACKED_LANES:
        yield likely_refusal(
            op,
            "minor-dimension-insertion",
            f"{chip.name} can add a trailing dimension only to 32-bit values",
            change,
            help="convert to a 32-bit type, add the dimension, and convert back",
            says="Insertion of minor dim that is not a no-op only supported for 32-bit types",
            source="Mosaic's infer_vector_layout.cc and the reshape tests in JAX's tpu_pallas_test.py",
        )
