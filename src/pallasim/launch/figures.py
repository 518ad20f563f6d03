"""A launch's figures, from its kernel's buffers and a recorder's counts."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Literal

from pallasim.chips import Chip
from pallasim.dtypes import bit_width
from pallasim.events import Launch, Line, MappedBuffer, MemorySpace, Traffic
from pallasim.findings import Location
from pallasim.ir import Allocation, Kernel, gpu_resources
from pallasim.ir.liveness import peak
from pallasim.launch.workloads import Workload
from pallasim.ordering.traffic import READ, WRITTEN, Tally


def describe(kernel: Kernel, chip: Chip) -> Launch:
    """What is known without a run."""
    inputs, outputs = (", ".join(map(_type, operands)) for operands in (kernel.inputs, kernel.outputs))
    spaces = _gpu_memory(kernel, chip) if kernel.target == "gpu" else _tpu_memory(kernel, chip)
    memory = tuple(space for space in spaces if space.used)
    lines = frozenset((op.site.file, op.site.line) for op in kernel.walk() if op.site != kernel.site)
    return Launch(kernel.name, kernel.site, chip.name, kernel.mesh.size, f"({inputs}) → ({outputs})", memory, lines)


def measure(
    described: Launch, kernel: Kernel, chip: Chip, parts: Iterable[tuple[Workload, int]], tally: Tally, devices: int
) -> Launch:
    """`parts` has each workload with the number of times that it ran, on so many of the mesh's devices."""
    flops = vector_flops = 0
    bf16_flops = 0.0
    executed: set[Line] = set()
    for workload, times in parts:
        if times:
            executed |= workload.lines
            flops += times * workload.flops
            bf16_flops += times * workload.bf16_flops
            vector_flops += times * workload.vector_flops
            for column, sizes in ((READ, workload.read), (WRITTEN, workload.written)):
                for name, size in sizes.items():
                    tally.operands[name][column] += times * size
    names = [*(each.name for each in (*kernel.inputs, *kernel.outputs)), *tally.operands]
    operands = {name: Traffic(*tally.operands[name]) for name in names if name in tally.operands}
    copies: Counter[Location] = Counter()
    idle_copies: Counter[tuple[Location, Location]] = Counter()
    for start, count in tally.copies.items():
        copies[start.site] += count
    for (start, wait), count in tally.idle_copies.items():
        idle_copies[start.site, wait.site] += count
    # A TPU's peaks are those of one core. Devices work side by side, and the slowest takes at least the mean.
    units = kernel.mesh.size * (chip.cores if chip.platform == "tpu" else 1)
    return replace(
        described,
        flops=flops,
        vector_flops=vector_flops,
        compute_seconds=bf16_flops / (chip.bf16_ops_per_second * units),
        memory_seconds=_least_bytes(kernel, operands, devices) / (chip.bytes_per_second * units),
        operands=operands,
        copies=copies,
        idle_copies=idle_copies,
        executed=frozenset(executed),
    )


def _least_bytes(kernel: Kernel, operands: dict[str, Traffic], devices: int) -> int:
    """A GPU's cache can serve whatever is read or written again. A TPU has none."""
    if kernel.target == "tpu":
        return sum(each.bytes_read + each.bytes_written for each in operands.values())
    sizes = {each.name: devices * _data_bytes(each) for each in (*kernel.inputs, *kernel.outputs)}
    return sum(
        min(each.bytes_read - each.refetched_bytes, sizes.get(name, 0)) + min(each.bytes_written, sizes.get(name, 0))
        for name, each in operands.items()
    )


def _type(buffer: Allocation) -> str:
    return str(buffer.type).partition(">")[2]


def _data_bytes(buffer: Allocation) -> int:
    return math.prod(buffer.type.shape) * bit_width(buffer.type.dtype) // 8


def _space(
    name: str,
    capacity: int,
    buffers: list[Allocation],
    size: Callable[[Allocation], int] = lambda each: each.padded_bytes,
    data: Callable[[Allocation], int] = _data_bytes,
    unit: Literal["bytes", "columns"] = "bytes",
) -> MemorySpace:
    mapped = [
        MappedBuffer(each.name, _type(each), each.copies, data(each), size(each) // each.copies) for each in buffers
    ]
    return MemorySpace(name, capacity, unit, tuple(mapped))


def _gpu_memory(kernel: Kernel, chip: Chip) -> Iterator[MemorySpace]:
    yield _space("SMEM of a block", chip.smem_bytes, gpu_resources.smem_peak(kernel), gpu_resources.smem_size)
    if chip.tmem_columns:
        buffers, size = gpu_resources.tmem_peak(kernel), gpu_resources.tmem_size
        yield _space("TMEM of a block", chip.tmem_columns, buffers, size, lambda each: each.details.columns, "columns")


def _tpu_memory(kernel: Kernel, chip: Chip) -> Iterator[MemorySpace]:
    for program in kernel.programs:
        if program.core == "tensorcore":
            limit = min(kernel.options.get("vmem_limit_bytes") or chip.vmem_bytes, chip.vmem_bytes)
            vmem = "VMEM" if limit == chip.vmem_bytes else "VMEM, up to vmem_limit_bytes"
            spaces = [(vmem, "vmem", limit), ("SMEM", "smem", chip.smem_bytes)]
        elif program.core == "vector_subcore" and (sparse := chip.sparse_core):
            spaces = [
                ("VMEM of a subcore", "vmem", sparse.vmem_bytes),
                ("Shared VMEM of a SparseCore", "vmem_shared", sparse.vmem_bytes * sparse.subcores),
            ]
        else:
            continue
        for name, space, capacity in spaces:
            buffers = peak(program.body, space, kernel.operands_in(space))
            own = [each for each in buffers if space == "vmem_shared" or each.type.owner in (None, program.core)]
            yield _space(name, capacity, own)
