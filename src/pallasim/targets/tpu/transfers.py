"""Races inside a pipeline whose input and output share an array.

With two buffers, a block is fetched during the step before its own and written back during the step after, so a
step cannot read what either of the two steps before it wrote.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from pallasim.findings import Finding
from pallasim.ir import Allocation
from pallasim.machine.threads import Thread


class _Transfer(NamedTuple):
    fetch: bool
    step: int  # at whose start the window moved
    block: Allocation
    indices: tuple[int, ...]
    elements: np.ndarray


class Transfers:
    def __init__(self) -> None:
        self.step = 0
        self._latest: deque[_Transfer] = deque(maxlen=4)

    def drain(self) -> None:
        self._latest.clear()

    def add(
        self, thread: Thread, block: Allocation, indices: tuple[int, ...], elements: np.ndarray, fetch: bool
    ) -> None:
        new = _Transfer(fetch, self.step, block, indices, elements)
        for old in self._latest:
            read, write = (new, old) if fetch else (old, new)
            if old.fetch != fetch and 0 <= read.step - write.step <= 1 and np.shares_memory(elements, old.elements):
                thread.machine.report(_race(read, write), thread)
        self._latest.append(new)


def _race(read: _Transfer, write: _Transfer) -> Finding:
    return Finding(
        kind="data-race",
        code="prefetch-before-write-back",
        message=f"`{read.block.name}` is fetched while `{write.block.name}`, its alias, is still being written back",
        locations=(
            read.block.site.labelled(f"fetches block {read.indices} one step ahead"),
            write.block.site.labelled(f"writes block {write.indices} back one step later"),
        ),
        help="carry the values in scratch memory, or leave two steps between writing a block and reading it",
    )
