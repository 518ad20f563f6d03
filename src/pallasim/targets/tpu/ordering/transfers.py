"""Races on an array that a pipeline shares with its own other side, or with the kernel's copies.

With two buffers, a block is fetched during the step before its own and written back during the step after. So each
transfer is placed in the step during which it runs, and those of one step are unordered.
"""

from typing import NamedTuple

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.ir import Allocation
from pallasim.ordering.races import describe
from pallasim.ordering.shadow import READ, Access
from pallasim.ordering.threads import ClockedThread


class _Transfer(NamedTuple):
    reads: bool
    elements: np.ndarray
    cause: Access | tuple[Allocation, tuple[int, ...]]  # a copy of the kernel's, or a block and its indices

    def location(self) -> Location:
        if isinstance(self.cause, Access):
            return describe(self.cause)
        block, indices = self.cause
        doing = "fetches block {} of `{}` a step ahead" if self.reads else "writes block {} of `{}` back a step later"
        return block.site.labelled(doing.format(indices, block.name))


class Transfers:
    def __init__(self) -> None:
        self.drain()

    def drain(self) -> None:
        self._last_step: list[_Transfer] = []
        self._blocks: list[_Transfer] = []  # of this step, at whose start the windows moved
        self._copies: list[_Transfer] = []

    def next_step(self) -> None:
        self._last_step, self._blocks, self._copies = [*self._blocks, *self._copies], [], []

    def add_block(
        self, thread: ClockedThread, block: Allocation, indices: tuple[int, ...], elements: np.ndarray, fetch: bool
    ) -> None:
        new = _Transfer(fetch, elements, (block, indices))
        # A fetch also comes too early for the write-back that starts as its step does.
        _check(thread, new, [*self._blocks, *self._last_step] if fetch else self._blocks)
        self._blocks.append(new)

    def add_copy(self, side: Access) -> None:
        if side.view.array is not None:
            new = _Transfer(side.kind is READ, side.view.array, side)
            _check(side.thread, new, [each for each in self._blocks if not each.reads])
            self._copies.append(new)


def _check(thread: ClockedThread, new: _Transfer, others: list[_Transfer]) -> None:
    for old in others:
        if not (new.reads and old.reads) and np.shares_memory(new.elements, old.elements):
            finding = Finding(
                kind="data-race",
                code="prefetch-before-write-back",
                message="two transfers can touch the same part of an aliased array at once",
                locations=(new.location(), old.location()),
                help="carry the values in scratch memory, or leave two steps between writing a block and reading it",
            )
            thread.analysis.report(finding, thread)
