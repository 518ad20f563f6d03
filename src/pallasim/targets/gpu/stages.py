"""The shadow of a pipeline's buffer, in which engines take turns on a few stages.

Each refill makes what was done to its stage irrelevant, so the accesses that matter stay few and need no table.
"""

import numpy as np

from pallasim.machine.clocks import Clock
from pallasim.machine.shadow import WRITE, Access, Shadow
from pallasim.machine.views import View

_MOST_ACCESSES = 48


class StageShadow(Shadow):
    __slots__ = ()

    def admit(self, work: Access, clock: Clock) -> bool:
        """Records `work` if it plainly races with nothing. Otherwise the general check has to look."""
        view, kind, recent = work.view, work.kind, self.recent
        if self._table is not None or self._rows or view.array is None or len(recent) > _MOST_ACCESSES:
            return False
        kept = []
        for other in recent:
            if clock.get(other.slot, 0) < other.time:
                if (kind is WRITE or other.kind is not kind) and np.shares_memory(view.array, other.view.array):
                    return False
            elif (kind is WRITE or (other.slot == work.slot and other.kind is kind)) and (
                view.parent is None or _covers(view, other.view)
            ):
                continue
            kept.append(other)
        kept.append(work)
        self.recent = kept
        return True


def _covers(view: View, other: View) -> bool:
    """Whether `other` was made from the same elements as `view`, by the same steps and perhaps by further ones."""
    while other.parent is not None:
        if _same(view, other):
            return True
        other = other.parent
    return False


def _same(view: View, other: View) -> bool:
    if view.parent is None or other.parent is None:
        return view is other
    return view.step == other.step and _same(view.parent, other.parent)
