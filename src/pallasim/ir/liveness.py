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
    alive = dict.fromkeys(outer)
    used = most = sum(map(size, alive))
    largest = list(alive)
    for op in block.ops:
        allocation = op.attributes.get("allocation")
        if allocation and allocation.type.space == space and allocation not in alive:
            alive[allocation] = None
            used += size(allocation)
            if used > most:
                most, largest = used, list(alive)
        elif op.name == "free":
            for each in {root for ref in op.operands for root in ref.roots} & alive.keys():
                del alive[each]
                used -= size(each)
        for region in op.regions:
            nested = peak(region, space, list(alive), size)
            if (total := sum(map(size, nested))) > most:
                most, largest = total, nested
    return largest
