"""The operations that only a SparseCore has."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pallasim.findings import Location
from pallasim.machine import access
from pallasim.machine.shadow import ATOMIC, Access
from pallasim.machine.views import View
from pallasim.targets.tpu import sparsecore_loops, sparsecore_streams, sparsecore_sync
from pallasim.targets.tpu.cores import Core

_SCANS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def _scan(core: Core, site: Location, x: np.ndarray, operation: str) -> np.ndarray:
    return _SCANS[operation].accumulate(x, -1, x.dtype)


def _store_add(core: Core, site: Location, ref: View, value: np.ndarray, written_as: Any = None) -> None:
    if ref.buffer.shared or ref.buffer.in_flight:
        access.check(Access(core, site, ref, ATOMIC))
    access.accumulate(core, site, ref, value)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "scan": _scan,
    "store_add": _store_add,
    **sparsecore_loops.OPERATIONS,
    **sparsecore_streams.OPERATIONS,
    **sparsecore_sync.OPERATIONS,
}
