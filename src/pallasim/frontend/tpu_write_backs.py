"""Ties each copy out of an `emit_pipeline` to its loop, so that a run can tell which blocks one pipeline wrote."""

import itertools
from collections.abc import Iterator

from pallasim.ir import Allocation, Block, Kernel, Op


def number_write_backs(kernel: Kernel) -> None:
    """A pipeline that also reads the array can reload a block itself, so its copies are not checked."""
    numbers = itertools.count()
    for block in (block for program in kernel.programs for block in program.body.blocks()):
        for loop in [op for op in block.ops if op.name in ("for", "while")]:
            for copy in _write_backs(loop.regions[-1]):
                if _read_in(loop, kernel).isdisjoint(copy.operands[1].roots):
                    copy.attributes["output"] = number = next(numbers)
                    block.ops.insert(block.ops.index(loop), Op("pipeline_start", [], [], copy.site, {"output": number}))
    for op in kernel.walk():  # a kernel can call the pipeline's helpers outside any loop
        op.attributes.pop("writes_back", None)


def _write_backs(block: Block) -> Iterator[Op]:
    """Those of an inner loop are an inner pipeline's."""
    for op in block.ops:
        if "writes_back" in op.attributes:
            yield op
        elif op.name == "switch":
            for region in op.regions:
                yield from _write_backs(region)


def _read_in(loop: Op, kernel: Kernel) -> set[Allocation]:
    readers = (op for op in loop.regions[-1].walk() if op.name in ("load", "dma_start", "gather_start"))
    read = {root for op in readers for root in op.operands[0].roots}
    for position, output in kernel.aliases.items():
        if not read.isdisjoint(pair := [kernel.inputs[position], kernel.outputs[output]]):
            read.update(pair)
    return read
