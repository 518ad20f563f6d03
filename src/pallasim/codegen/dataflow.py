"""What the code generator can leave out, worked out from a program's values."""

from pallasim.codegen.expressions import SHARES_MEMORY
from pallasim.ir import Allocation, Block, Value


def values_from_memory(body: Block) -> set[Value]:
    """The values that garbage could decide. All others are the same in every run of a launch."""
    found: set[Value] = set()
    size = -1
    while size != len(found):
        size = len(found)
        for op in body.walk():
            if op.regions:
                # Carried values mix with each other; a counter depends on bounds, which are checked themselves.
                skipped = 2 if op.name == "for" else 0
                inputs = [*op.operands[skipped:], *(result for region in op.regions for result in region.results)]
                if not found.isdisjoint(inputs):
                    found.update(op.results)
                    for region in op.regions:
                        found.update(region.arguments[len(region.arguments) - len(op.results) :])
            elif not (op.signature.removable or op.name == "multiple_of") or not found.isdisjoint(op.operands):
                found.update(result for result in op.results if not result.type.dtype.hasobject and not result.roots)
    return found


def loads_without_copy(body: Block, written: frozenset[Allocation]) -> set[Value]:
    """The loaded values that can be views of their buffer, because it cannot change while they are in use."""
    found: set[Value] = set()
    for block in (body, *(region for op in body.walk() for region in op.regions)):
        origins: dict[Value, Value] = {}
        fresh: set[Value] = set()  # nothing has been able to write since these were loaded
        for op in block.ops:
            if op.regions:
                fresh.clear()
            used = [*op.operands]
            for region in op.regions:
                used += [*region.results, *(value for inner in region.walk() for value in inner.operands)]
                used += [value for inner in region.walk() for nested in inner.regions for value in nested.results]
            sources = {origins[value] for value in used if value in origins}
            blocks = op.signature.effect == "effect" and op.name != "store"
            found -= sources if blocks else sources - fresh
            if op.name == "load":
                found.add(op.result)
                if not written.isdisjoint(op.operands[0].roots):
                    origins[op.result] = op.result
                    fresh.add(op.result)
            elif op.signature.effect == "effect":
                fresh.clear()
            elif sources and (op.name in SHARES_MEMORY or op.name in ("select", "convert")):
                if len(sources) == 1:
                    origins.update(dict.fromkeys(op.results, *sources))
                else:
                    found -= sources
        found -= {origins[value] for value in block.results if value in origins}
    return found
