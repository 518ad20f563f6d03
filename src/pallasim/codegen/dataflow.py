"""What the code generator can leave out, worked out from a program's values."""

from collections import Counter
from collections.abc import Iterable

from pallasim.codegen.elementwise import ROWS
from pallasim.ir import Allocation, Block, Op, Value

# The result of any other operation may share memory with an operand.
_MAKE_NEW_ARRAYS = frozenset([*ROWS, "reduce", "dot", "concatenate", "roll", "garbage_of"]) - {"select"}


def is_folded(op: Op) -> bool:
    return bool(op.results) and op.results[0].constant is not None


def free_values(ops: Iterable[Op]) -> list[Value]:
    """What the operations and their regions use but do not define, apart from constants."""
    free: dict[Value, None] = {}
    defined: set[Value] = set()

    def use(values: Iterable[Value | None]) -> None:
        for value in values:
            if value and value.constant is None and value not in defined:
                free[value] = None

    def visit(ops: Iterable[Op]) -> None:
        for op in ops:
            use(op.operands)
            for region in op.regions:
                defined.update(region.arguments)
                visit(region.ops)
                use(region.results)
            defined.update(op.results)

    visit(ops)
    return list(free)


def last_uses(block: Block) -> dict[Value, int]:
    """The position of the last operation that uses each value. The block's results are used after all of them."""
    last = {
        value: position
        for position, op in enumerate(block.ops)
        for value in (free_values([op]) if op.regions else op.operands)
    }
    return last | dict.fromkeys(block.results, len(block.ops))


def indexing_without_view(body: Block) -> set[Op]:
    """The `index` operations that only loads and stores of their own block use."""
    uses = Counter(operand for op in body.walk() for operand in op.operands)
    found: set[Op] = set()
    for block in body.blocks():
        accessed = Counter(op.operands[0] for op in block.ops if op.name in ("load", "store"))
        accessed.update(op.operands[1] for op in block.ops if op.name == "mark")
        found.update(op for op in block.ops if op.name == "index" and uses[op.result] == accessed[op.result])
    return found


def loads_without_copy(body: Block, written: frozenset[Allocation]) -> set[Value]:
    """The loaded values that can be views of their buffer, because it cannot change while they are in use."""
    found: set[Value] = set()
    for block in body.blocks():
        origins: dict[Value, Value] = {}
        fresh: set[Value] = set()  # nothing has been able to write since these were loaded
        for op in block.ops:
            if op.regions:
                fresh.clear()
            used = free_values([op]) if op.regions else op.operands
            sources = {origins[value] for value in used if value in origins}
            # A view keeps its mask or its indices for as long as it lives, and so may whatever waits.
            keeps = op.signature.effect in ("effect", "view") and op.name != "store"
            found -= sources if keeps else sources - fresh
            if op.name == "load":
                found.add(loaded := op.results[0])
                if not written.isdisjoint(op.operands[0].roots):
                    origins[loaded] = loaded
                    fresh.add(loaded)
            elif op.signature.effect == "effect":
                fresh.clear()
            elif sources and op.name not in _MAKE_NEW_ARRAYS:
                if len(sources) == 1:
                    origins.update(dict.fromkeys(op.results, *sources))
                else:
                    found -= sources
        found -= {origins[value] for value in block.results if value in origins}
    return found
