"""Buffers that do not fit the chip's memory.

The compiler adds register spills and its own scratch, so the sum here is a lower bound and an excess is certain.
"""

from collections.abc import Iterator

from pallasim.chips import Chip
from pallasim.findings import Finding
from pallasim.ir import Allocation, Block, Kernel, Program

_ROWS_SHOWN = 12


def check(kernel: Kernel, chip: Chip) -> Iterator[Finding]:
    if kernel.target != "tpu":
        return
    outputs = [each for position, each in enumerate(kernel.outputs) if position not in kernel.aliases.values()]
    operands = [*kernel.inputs, *outputs]
    for program in kernel.programs:
        for space, limit, code, what in _limits(kernel, program, chip):
            resident = [each for each in operands if each.type.space == space]
            buffers = peak(program.body, space, resident)
            if total_bytes(buffers) > limit:
                yield too_large(kernel, buffers, space, limit, code, what)


def _limits(kernel: Kernel, program: Program, chip: Chip) -> Iterator[tuple[str, int, str, str]]:
    yield "hbm", chip.hbm_bytes * chip.cores, "hbm-capacity", f"{chip.name} has"
    if program.core == "tensorcore":
        yield "smem", chip.smem_bytes, "smem-capacity", f"{chip.name} has"
        scoped = kernel.options.get("vmem_limit_bytes")
        if scoped and scoped < chip.vmem_bytes:
            yield "vmem", scoped, "scoped-vmem-limit", "`vmem_limit_bytes` allows"
        else:
            yield "vmem", chip.vmem_bytes, "vmem-capacity", f"{chip.name} has"


def total_bytes(buffers: list[Allocation]) -> int:
    return sum(each.padded_bytes for each in buffers)


def peak(block: Block, space: str, outer: list[Allocation]) -> list[Allocation]:
    """The buffers that are alive when the most of a memory space is in use."""
    alive, largest = list(outer), list(outer)
    for op in block.ops:
        allocation = op.attributes.get("allocation")
        if allocation and allocation.type.space == space and allocation not in alive:
            alive.append(allocation)
        elif op.name == "free":
            alive = [each for each in alive if not any(each in ref.roots for ref in op.operands)]
        if allocation or op.regions:
            largest = max(largest, list(alive), *(peak(each, space, alive) for each in op.regions), key=total_bytes)
    return largest


def format_bytes(count: int) -> str:
    unit = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**unit:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[unit]}"


def too_large(kernel: Kernel, buffers: list[Allocation], space: str, limit: int, code: str, what: str) -> Finding:
    ordered = sorted(buffers, key=lambda each: -each.padded_bytes)
    rows = [
        (
            each.name,
            f"{each.type.dtype.name}{list(each.type.shape)}",
            str(list(each.padded_shape)),
            str(each.copies),
            format_bytes(each.padded_bytes),
        )
        for each in ordered[:_ROWS_SHOWN]
    ]
    if rest := ordered[_ROWS_SHOWN:]:
        rows.append((f"{len(rest)} more", "", "", "", format_bytes(total_bytes(rest))))
    largest = ordered[0]
    locations = {kernel.site.line: kernel.site.labelled("in this launch")}
    locations[largest.site.line] = largest.site.labelled(f"`{largest.name}` takes {format_bytes(largest.padded_bytes)}")
    return Finding(
        kind="out-of-memory",
        code=code,
        message=f"`{kernel.name}` needs at least {format_bytes(total_bytes(buffers))} of {space.upper()}, "
        f"and {what} {format_bytes(limit)}",
        locations=tuple(reversed(locations.values())),
        table=(("buffer", "type", "padded to", "copies", "size"), *rows),
        help="use smaller blocks and scratch, or fewer buffers; a last dimension is padded to a whole tile",
    )
