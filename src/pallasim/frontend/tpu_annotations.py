"""Replaces `annotate` operations with checks of their promises (the docstring of `pltpu.annotate`).

`no_store` promises that the kernel never stores to the ref. `no_hazard_no_deps` lets the compiler reorder loads and
stores between two memory barriers, except a store that needs a load's value. Copies, semaphores and control flow are
taken to be such barriers, as the kernels of tokamax use them. The other annotations are always sound.
"""

from collections.abc import Iterator, Sequence

from pallasim.ir import Allocation, Block, HandleType, Op, Value
from pallasim.ir.solver import propagate

_ACCESSES = ("load", "store", "store_add")
_NO_BARRIER = frozenset([*_ACCESSES, "alloc", "multiple_of", "claims", "claim", "use_member", "prng_seed", "prng_bits"])


def check_annotations(body: Block) -> None:
    before: dict[Op, list[Op]] = {}
    _check_no_store(body, before)
    for stretch in _stretches(body):
        _check_no_dependences(stretch, before)
    plain: dict[Value, Value] = {}
    for op in body.walk():
        op.operands = [plain.get(operand, operand) for operand in op.operands]
        if op.name == "annotate":
            plain[op.result] = op.operands[0]
    for block in body.blocks():
        for check in (check for op in block.ops for check in before.get(op, ())):
            check.operands = [plain.get(operand, operand) for operand in check.operands]
        block.ops = [each for op in block.ops for each in (*before.get(op, ()), op) if each.name != "annotate"]


def _check_no_store(body: Block, before: dict[Op, list[Op]]) -> None:
    promises = [op for op in body.walk() if op.name == "annotate" and op.attributes["no_store"]]
    stores = [op for op in body.walk() if op.name in ("store", "store_add")]
    contested = _roots(promises) & _roots(stores)
    for op in (*promises, *stores):
        if not contested.isdisjoint(op.operands[0].roots):
            before[op] = [Op("check_no_store", op.operands[:1], [], op.site, {"stores": op.name != "annotate"})]


def _roots(ops: Sequence[Op]) -> set[Allocation]:
    return {root for op in ops for root in op.operands[0].roots}


def _is_barrier(op: Op) -> bool:
    if op.name == "for" and "unrolled" in op.attributes:
        return any(map(_is_barrier, op.regions[0].ops))
    return not (op.signature.removable or op.name in _NO_BARRIER or op.name.startswith("mxu_"))


def _stretches(block: Block) -> Iterator[list[Op]]:
    """The runs of operations between barriers."""
    stretch: list[Op] = []
    for op in block.ops:
        if _is_barrier(op):
            yield stretch
            stretch = []
            for region in op.regions:
                yield from _stretches(region)
        else:
            stretch.append(op)
    yield stretch


def _drops_dependences(ref: Value) -> bool:
    op = ref.definition
    if op is None or op.signature.effect != "view":
        return False
    return bool(op.attributes.get("no_deps")) or any(_drops_dependences(each) for each in op.operands if each.roots)


def _check_no_dependences(stretch: list[Op], before: dict[Op, list[Op]]) -> None:
    accesses = [op for op in Block(ops=stretch).walk() if op.name in _ACCESSES]
    annotated = [op for op in accesses if _drops_dependences(op.operands[0])]
    contested = _roots(annotated) & _roots([op for op in accesses if op.name != "load"])
    accesses = [op for op in accesses if not contested.isdisjoint(op.operands[0].roots)]
    if not accesses:
        return
    start = Op("reorderable_accesses", [], [], accesses[0].site, {"lines": tuple(op.site for op in accesses)})
    start.results = [Value(HandleType("accesses"), definition=start)]
    before.setdefault(stretch[0], []).insert(0, start)
    loads = {op.result: [number] for number, op in enumerate(accesses) if op.name == "load"}
    needs = propagate(stretch, loads, lambda op, value, numbers: numbers)
    for number, op in enumerate(accesses):
        after = frozenset[int]().union(*(needs.get(operand, ()) for operand in op.operands))
        attributes = {"number": number, "stores": op.name != "load", "annotated": op in annotated, "after": after}
        before.setdefault(op, []).append(Op("check_order", [start.result, op.operands[0]], [], op.site, attributes))
