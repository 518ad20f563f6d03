"""Checks that the iterations of a `parallel_loop` are independent, where that could not be proved beforehand."""

from typing import Any

import numpy as np

from pallasim.dtypes import raw_bits
from pallasim.findings import Finding, Location
from pallasim.machine.buffers import Buffer
from pallasim.machine.steps import Mask
from pallasim.machine.views import View
from pallasim.targets.memory import ChipThread


class Claims:
    """Who first read, wrote and updated each element during one run of one loop.

    Iterations run in order, so an element that any earlier iteration has touched was first touched by an earlier one.
    A table holds `iteration * len(lines) + number`, less a constant that makes it negative, or zero for nobody.
    Native code (codegen/native/claims.py) keeps the same tables, and calls `claim` when iterations meet.
    """

    _ORIGIN = 1 << 62

    def __init__(self, core: ChipThread, site: Location, lines: tuple[Location, ...]) -> None:
        self._site = site
        self._lines = lines
        self._tables: dict[Buffer, dict[str, np.ndarray]] = {}
        self._reported: set[int] = set()

    def start(self, iteration: int) -> int:
        """Entries below this are from earlier iterations."""
        return iteration * len(self._lines) - self._ORIGIN

    def table(self, buffer: Buffer, kind: str) -> np.ndarray:
        tables = self._tables.setdefault(buffer, {})
        if kind not in tables:
            tables[kind] = np.zeros(buffer.array.shape, np.int64)
        return tables[kind]

    def conflicting(self, buffer: Buffer, kind: str) -> dict[str, np.ndarray]:
        """The tables of the accesses that one of `kind` must not meet."""
        tables = self._tables.get(buffer, {})
        return {other: tables[other] for other in sorted(tables) if other != kind or kind == "writes"}

    def claim(
        self, core: ChipThread, iteration: int, index: int, view: View, value: Any, kind: str, number: int
    ) -> None:
        start = self.start(iteration)
        for other, table in self.conflicting(view.buffer, kind).items():
            if number not in self._reported:
                first = _first(view, table)
                if first < start and other == kind and value is not None:
                    # Iterations may leave the same bytes in one place, as when they set a flag.
                    changed = raw_bits(view.read()) != raw_bits(np.asarray(value, view.dtype))
                    first = _first(view.derive(Mask(changed)), table)
                if first < start:
                    self._reported.add(number)
                    core.machine.report(self._dependence(index, view, kind, number, other, first, iteration), core)
        table, where = view.locate(self.table(view.buffer, kind))
        table[where] = np.minimum(table[where], start + number)

    def _dependence(
        self, index: int, view: View, kind: str, number: int, other: str, first: int, iteration: int
    ) -> Finding:
        earlier, line = divmod(first + self._ORIGIN, len(self._lines))
        gap = iteration - earlier
        who = "the iteration before" if gap == 1 else f"an iteration {gap} before"
        action = "is read by one and written by another" if "reads" in (kind, other) else "is written by two of them"
        return Finding(
            kind="data-race",
            code="parallel-loop-dependence",
            message=f"the iterations of a `parallel_loop` are not independent: `{view.buffer.name}` {action}",
            locations=(
                self._lines[number].labelled(f"at index {index}, {kind} {view}"),
                self._lines[line].labelled(f"{who} {other} some of the same elements"),
                self._site.labelled("the compiler may overlap and reorder these iterations"),
            ),
            help="use `pl.loop`, pass the value through `carry=`, or give each iteration its own elements",
        )


def _first(view: View, table: np.ndarray) -> int:
    table, where = view.locate(table)
    return int(table[where].min(initial=0))


def _claim(core: ChipThread, site: Location, claims: Claims, *operands: Any, **attributes: Any) -> None:
    claims.claim(core, *operands, **attributes)


OPERATIONS = {"claims": Claims, "claim": _claim}
