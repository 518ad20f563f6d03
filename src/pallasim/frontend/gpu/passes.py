"""What can only be settled once a whole program is translated."""

from collections import defaultdict

from pallasim.frontend.gpu import tmem_loads
from pallasim.ir import Block, Op, Value
from pallasim.ir.dialects.gpu import ASYNCHRONOUS
from pallasim.ir.simplify import simplify

_ONLY_WINDS_UP = frozenset(["free", "wait_copies", "commit_copies", "wgmma_wait", "wait_load_tmem"])


def finish(body: Block) -> None:
    simplify(body)
    _allocate_logical_shapes(body)
    _note_accesses(body)
    _mark_last_scopes(body, last=True)
    tmem_loads.mark_uses(body)


def _allocate_logical_shapes(body: Block) -> None:
    """Before 0.12, JAX allocates the tiles and untiles them at each use. Such a buffer is stored untiled instead."""
    users: dict[Value, list[Op]] = defaultdict(list)
    for op in body.walk():
        for operand in op.operands if op.name != "free" else ():
            users[operand].append(op)
    replacements: dict[Value, Value] = {}
    for op in body.walk():
        if op.name == "alloc" and all(user.name == "transpose_ref" for user in users[op.result]):
            views = [view for user in users[op.result] for view in users[user.result]]
            if all("untiles" in view.attributes for view in views) and len({view.result.type for view in views}) == 1:
                op.result.type = op.attributes["allocation"].type = views[0].result.type
                replacements.update({view.result: op.result for view in views})
    for op in body.walk():
        op.operands = [replacements.get(operand, operand) for operand in op.operands]


def _note_accesses(body: Block) -> None:
    """Only where an engine uses the same SMEM can a load or a store lack a fence."""
    engines = [op for op in body.walk() if op.name in ASYNCHRONOUS]
    used = {root for op in engines for ref in op.operands if ref for root in ref.roots if root.type.space == "smem"}
    refills = [op for op in engines if op.attributes.get("by_hand")]
    refilled = {root for op in refills for ref in op.named("target") for root in ref.roots}
    for block in body.blocks():
        ops = []
        for op in block.ops:
            if op.name in ("load", "store", "atomic"):
                writes = op.name != "load"
                if not op.operands[0].roots.isdisjoint(used if writes else refilled):
                    ops.append(Op("note_access", op.operands[:1], [], op.site, {"writes": writes}, scope=op.scope))
            ops.append(op)
        block.ops = ops


def _mark_last_scopes(block: Block, last: bool) -> bool:
    """Tells whether the block's start still counts as last. A loop that comes round again shows at run time."""
    for op in reversed(block.ops):
        if op.name == "free":
            op.attributes["last"] = last
        if op.regions:
            last = all([_mark_last_scopes(region, last) for region in op.regions])
        elif not (op.signature.removable or op.name in _ONLY_WINDS_UP):
            last = False
    return last
