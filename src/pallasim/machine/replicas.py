"""Writes that repeat each other.

A SparseCore kernel that does not split its work along an axis of its mesh runs in full on every core of that axis,
as the examples in JAX's SparseCore guide do. The cores then send the same bytes to the same place from the same line,
and every order gives the same result. That is a race by luck of the values, so it is a warning and not an error.
"""

from typing import Any

import numpy as np

from pallasim.dtypes import raw_bits
from pallasim.findings import Finding
from pallasim.machine.races import describe
from pallasim.machine.shadow import WRITE, Access, Shadow
from pallasim.machine.steps import Mask
from pallasim.machine.views import View

# Unlike a write, it is not ordered after what it overwrites, so it must not take that write's place in the shadow.
REWRITE = "rewrites"


def changed_part(view: View, value: Any) -> View | None:
    """The elements to which writing `value` would give other bits, if there are any."""
    changed = raw_bits(view.read()) != raw_bits(np.asarray(value, view.dtype))
    return view.derive(Mask(changed)) if changed.any() else None


def without_replicas(shadow: Shadow, write: Access, value: Any, conflicts: list[Access]) -> list[Access]:
    """Drops, with a warning, the writes that other threads made at the same line and that `write` only repeats."""
    replicas = {
        other
        for other in conflicts
        if other.kind in (WRITE, REWRITE) and other.site == write.site and other.thread is not write.thread
    }
    if not replicas:
        return conflicts
    if changed := changed_part(write.view, value):
        replicas.difference_update(shadow.conflicts(changed, WRITE, write.thread.clock))
    remaining = [other for other in conflicts if other not in replicas]
    if not remaining:  # a write that is reported does replace the others, so races do not pile up
        write.kind = REWRITE
        write.thread.machine.report(_replicated(conflicts[0], write), write.thread)
    return remaining


def _replicated(first: Access, second: Access) -> Finding:
    return Finding(
        kind="data-race",
        code="replicated-write",
        message=f"several threads write the same bytes to `{second.view.buffer.name}`, with nothing to order them",
        locations=(describe(second),),
        notes=(f"{first.thread.name} writes them too",),
        severity="warning",
        help="split the work along every axis of the mesh, or use a smaller mesh; it is only safe while they agree",
    )
