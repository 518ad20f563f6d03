"""A `pl.RefUnion` on a TPU.

Where its members lie is the compiler's choice, so each is a buffer of its own, and writing to one group of members
spoils all the other groups (the docstring of `RefUnion` in JAX's pallas/core.py).
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from pallasim.ir import Allocation, Block, Op, Value
from pallasim.ir.nodes import insert_before


@dataclass(frozen=True)
class Union:
    """The `details` of a union's own allocation, which holds nothing."""

    groups: list[list[Allocation]]

    @property
    def members(self) -> list[Allocation]:
        return [member for group in self.groups for member in group]

    def share_memory(self) -> None:
        """Only the largest group counts against capacity."""
        largest = max(self.groups, key=lambda group: sum(member.padded_bytes for member in group))
        for member in self.members:
            member.copies = int(member in largest)


def guard_members(body: Block, members: dict[Value, list[Value]]) -> None:
    """`members` has the refs to the members of each union. Adds a `use_member` before every access to one."""
    others: dict[Allocation, list[Value]] = {}
    for union, refs in members.items():
        [allocation] = union.roots
        for group in allocation.details.groups:
            others |= dict.fromkeys(group, [ref for ref in refs if ref.roots.isdisjoint(group)])  # noqa: RUF024
    # As in `where(first, 0, ref[...])`, a value that is only selected from need not be used at all.
    needed = Counter(operand for op in body.walk() if op.name != "select" for operand in op.operands)
    needed.update(result for block in body.blocks() for result in block.results)

    def uses(op: Op) -> Iterator[Op]:
        if op.name == "free":
            op.operands = [ref for each in op.operands for ref in members.get(each, [each])]
        for ref, writes in _accesses(op) if op.name != "load" or needed[op.result] else ():
            peer = op.named("peer") if writes and op.name == "dma_start" else []
            for root in ref.roots & others.keys():
                operands = [ref, peer[0] if peer else None, *others[root]]
                yield Op("use_member", operands, [], op.site, {"member": root, "writes": writes})

    insert_before(body, uses)


def _accesses(op: Op) -> Iterator[tuple[Value, bool]]:
    if op.name in ("load", "dma_start"):
        yield op.operands[0], False
    if op.name in ("store", "dma_start"):
        yield op.named(*op.signature.writes)[0], True
