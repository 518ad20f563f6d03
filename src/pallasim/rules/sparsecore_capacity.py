"""Buffers that do not fit a SparseCore's memories."""

from collections.abc import Iterator
from dataclasses import replace

from pallasim.chips import Chip
from pallasim.findings import Finding
from pallasim.ir import Allocation, Kernel, Program
from pallasim.rules.capacity import peak, too_large, total_bytes

_CODE = "sparsecore-capacity"


def check(kernel: Kernel, chip: Chip) -> Iterator[Finding]:
    if (sparse := chip.sparse_core) is None:
        return
    for program in kernel.programs:
        if program.core == "tensorcore":
            continue
        vmem, smem = _own(program, "vmem"), _own(program, "smem")
        # The size of a subcore's SMEM is not published, only that it is the smaller.
        if total_bytes(smem) > chip.smem_bytes:
            yield too_large(kernel, smem, "smem", chip.smem_bytes, _CODE, "a subcore has less than")
        if total_bytes(vmem) > sparse.vmem_bytes:
            yield too_large(kernel, vmem, "vmem", sparse.vmem_bytes, _CODE, f"a subcore of {chip.name} has")
            continue
        # Shared VMEM is not another memory: it is spread over the subcores' own.
        together = peak(program.body, "vmem_shared", [])
        together += [replace(each, copies=each.copies * program.shape[1]) for each in vmem]
        limit = sparse.vmem_bytes * sparse.subcores
        if total_bytes(together) > limit:
            yield too_large(kernel, together, "vmem", limit, _CODE, "all the subcores of one SparseCore have")


def _own(program: Program, space: str) -> list[Allocation]:
    """Each program of a launch also names the scratch of the other kinds of core."""
    if space == "vmem" and program.core == "scalar_subcore":
        return []
    return [each for each in peak(program.body, space, []) if each.type.owner in (None, program.core)]
