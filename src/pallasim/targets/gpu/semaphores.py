"""Semaphores, which are counters in GMEM."""

from collections.abc import Callable
from typing import Any

from pallasim.ir import Op, Value
from pallasim.targets.common import read_semaphore
from pallasim.targets.expander import Expander


def _signal(ex: Expander, op: Op) -> None:
    semaphore, amount, _ = op.operands
    ex.count(semaphore, amount)
    ex.log(op.name, semaphore, amount)


def _read(ex: Expander, op: Op) -> Value:
    """A thread that polls never waits, and what it polls for may have to come from a block that has yet to start."""
    ex.call(lambda thread, site: thread.cluster.grid.admit())
    return read_semaphore(ex, op)


EXPANSIONS: dict[str, Callable[..., Any]] = {
    "semaphore_signal": _signal,
    "semaphore_wait": lambda ex, op: ex.wait_on_semaphore(*op.operands, **op.attributes),
    "semaphore_read": _read,
}
