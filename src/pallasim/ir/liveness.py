"""Which buffers are alive together."""

from collections.abc import Callable, Sequence

from pallasim.ir.nodes import Block
from pallasim.ir.types import Allocation


def peak(
    block: Block,
    space: str,
    outer: Sequence[Allocation] = (),
    size: Callable[[Allocation], int] = lambda each: each.padded_bytes,
) -> list[Allocation]:
    """The buffers that are alive when the most of a memory space is in use. Those of `outer` are from the start."""
    alive, largest = list(outer), list(outer)
    for op in block.ops:
        allocation = op.attributes.get("allocation")
        if allocation and allocation.type.space == space and allocation not in alive:
            alive.append(allocation)
        elif op.name == "free":
            alive = [each for each in alive if not any(each in ref.roots for ref in op.operands)]
        if allocation or op.regions:
            nested = (peak(region, space, alive, size) for region in op.regions)
            largest = max(largest, list(alive), *nested, key=lambda buffers: sum(map(size, buffers)))
    return largest
