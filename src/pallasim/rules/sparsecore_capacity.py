"""Buffers that do not fit a SparseCore's memories."""

from collections.abc import Iterator
from dataclasses import replace

from pallasim.chips import Chip
from pallasim.findings import Finding
from pallasim.ir import Allocation, Kernel, Program
from pallasim.ir.liveness import peak
from pallasim.rules.capacity import too_large, total_bytes

_CODE = "sparsecore-capacity"


def check(kernel: Kernel, chip: Chip) -> Iterator[Finding]:
    if (sparse := chip.sparse_core) is None:
        return
    for program in kernel.programs:
        if program.core == "tensorcore":
            continue
        if program.core == "scalar_subcore":
            yield from _copies_through_missing_vmem(kernel, program)
        vmem, smem = _own(program, "vmem"), _own(program, "smem")
        # The size of a subcore's SMEM is not published, only that it is the smaller.
        if total_bytes(smem) > chip.smem_bytes:
            yield too_large(kernel, smem, "smem", chip.smem_bytes, _CODE, "a subcore has less than")
        if total_bytes(vmem) > sparse.vmem_bytes:
            yield too_large(kernel, vmem, "vmem", sparse.vmem_bytes, _CODE, f"a subcore of {chip.name} has")
            continue
        # Shared VMEM is not another memory: it is spread over the subcores' own.
        together = peak(program.body, "vmem_shared")
        together += [replace(each, copies=each.copies * program.shape[1]) for each in vmem]
        limit = sparse.vmem_bytes * sparse.subcores
        if total_bytes(together) > limit:
            yield too_large(kernel, together, "vmem", limit, _CODE, "all the subcores of one SparseCore have")


def _copies_through_missing_vmem(kernel: Kernel, program: Program) -> Iterator[Finding]:
    """JAX refuses a scalar subcore's loads and stores in VMEM, but not its copies. One finding for each buffer."""
    copies = (op for op in program.body.walk() if op.name in ("dma_start", "gather_start", "scatter_start"))
    seen = {*kernel.inputs, *kernel.outputs}
    for copy in copies:
        for buffer in (root for ref in copy.named("source", "target") for root in ref.roots):
            if buffer.type.space == "vmem" and buffer.type.owner in (None, program.core) and buffer not in seen:
                seen.add(buffer)
                yield Finding(
                    kind="illegal",
                    code="sc-scalar-subcore-vmem",
                    message=f"a scalar subcore has no VMEM of its own to hold `{buffer.name}`",
                    locations=(copy.site.labelled(f"this copy uses `{buffer.name}`"),),
                    notes=("this rule is inferred from JAX's SparseCore guide; JAX's lowering accepts the kernel",),
                    severity="warning",
                    help="allocate it in `pltpu.SMEM` or `pltpu.VMEM_SHARED`, or use a `VectorSubcoreMesh`",
                )


def _own(program: Program, space: str) -> list[Allocation]:
    """Each program of a launch also names the scratch of the other kinds of core."""
    if space == "vmem" and program.core == "scalar_subcore":
        return []
    return [each for each in peak(program.body, space) if each.type.owner in (None, program.core)]
