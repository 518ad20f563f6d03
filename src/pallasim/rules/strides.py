"""Loads and stores that skip lanes. The hardware strides over rows only."""

from collections.abc import Iterator

from pallasim.chips import Chip
from pallasim.findings import Finding
from pallasim.ir import Kernel
from pallasim.rules.inferred import likely_refusal, tensorcore_ops


def check(kernel: Kernel, chip: Chip) -> Iterator[Finding]:
    for op in tensorcore_ops(kernel):
        view = op.operands[0].definition if op.name in ("load", "store") else None
        if view is None or view.name != "index" or view.operands[0].type.space != "vmem":
            continue
        strides = view.attributes["strides"]
        if len(strides) == len(view.operands[0].type.shape) and (strides[-1] or 1) > 1:
            yield likely_refusal(
                op,
                "strided-last-dimension",
                f"this {op.name} has a stride along the last dimension",
                f"takes one element in {strides[-1]}",
                help="stride along an earlier dimension: transpose or reshape the array before the kernel",
                says="Not Implemented: Stride on last dim is not 1",
                source="`test_non_singular_stride` in JAX's pallas_error_handling_test.py",
            )
