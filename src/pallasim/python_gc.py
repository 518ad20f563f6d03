"""Holds back Python's collector of cycles while modules are imported and a kernel is lowered or run.

All make many objects. Each full collection that those set off walks all of JAX's objects too, which takes some 50 ms.
"""

import gc
import threading

_YOUNG_OBJECTS, _YOUNG_COLLECTIONS = 20_000, 200  # between collections of the first and of the second generation


class _RareCollections:
    """Holds from the first use until the last has ended, in whatever order and threads they end."""

    def __init__(self) -> None:
        self._usual = gc.get_threshold()
        self._users = 0
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                young, older, oldest = self._usual = gc.get_threshold()
                gc.set_threshold(young and max(young, _YOUNG_OBJECTS), max(older, _YOUNG_COLLECTIONS), oldest)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                gc.set_threshold(*self._usual)


rare_collections = _RareCollections()
