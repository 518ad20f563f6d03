"""Finds the atomic adds whose result changes what a subcore does next."""

from collections.abc import Iterable, Set

from pallasim.findings import Location
from pallasim.ir.kernel import Kernel
from pallasim.ir.nodes import Op, Value
from pallasim.ir.solver import propagate


def deciding_counts(kernel: Kernel) -> frozenset[Location]:
    """The sites of the `fetch_and_add` operations on whose result a branch or a `while` loop depends."""
    ops = list(kernel.walk())
    sources = {op.result: [op.site] for op in ops if op.name == "fetch_and_add"}
    counts = propagate([op for program in kernel.programs for op in program.body.ops], sources, _computed_from)
    return frozenset(site for op in ops for value in _tested(op) for site in counts.get(value, ()))


def _computed_from(op: Op, value: Value, sites: Set[Location]) -> Iterable[Location]:
    """A loop's counter and all that it carries depend on its bounds."""
    return sites if op.signature.removable or op.regions else ()


def _tested(op: Op) -> Iterable[Value]:
    return op.operands if op.name == "switch" else op.regions[0].results if op.name == "while" else ()
