"""Operations that JAX defines only for a `VectorSubcoreMesh`, by their docstrings in pallas/mosaic/sc_primitives.py."""

from collections.abc import Iterator

from pallasim.chips import Chip
from pallasim.findings import Finding
from pallasim.ir import Kernel


def check(kernel: Kernel, chip: Chip) -> Iterator[Finding]:
    for program in kernel.programs:
        for op in program.body.walk() if program.core == "scalar_subcore" else ():
            if op.name in ("subcore_barrier", "fetch_and_add"):
                yield Finding(
                    kind="illegal",
                    code="sc-needs-vector-subcore",
                    message=f"`{op.name}` is only for vector subcores",
                    locations=(op.site.labelled("runs on a scalar subcore"),),
                    help="use a `VectorSubcoreMesh`, or have scalar subcores meet on a semaphore",
                )
