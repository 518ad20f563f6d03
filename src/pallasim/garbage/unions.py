"""Numbers for sets of trails, for an element that depends on the garbage of several.

A key is the upper half of a code. It names one trail, or a set of such keys. The sets hold only numbers, so all
simulations share them.
"""

import threading
from collections.abc import Iterable

CERTAIN = 1  # of a set: whether any of its trails can be
NUMBER_SHIFT = 2
IS_SET = 1 << 30
COMPUTED = 1 << 31  # of a set: whether all of its trails are

_sets: list[frozenset[int]] = []
_keys: dict[frozenset[int], int] = {}
_lock = threading.Lock()


def number_in(key: int) -> int:
    return key % IS_SET >> NUMBER_SHIFT


def members(key: int) -> frozenset[int]:
    if not key & IS_SET:
        return frozenset([key] if key else [])
    found = _sets[number_in(key)]
    return found if key & CERTAIN else frozenset(each & ~CERTAIN for each in found)


def key_of(keys: Iterable[int]) -> int:
    """For keys of single trails. Of none at all, it is zero."""
    found = frozenset(keys)
    if len(found) < 2:
        return sum(found)
    with _lock:
        if found not in _keys:
            flags = CERTAIN * any(each & CERTAIN for each in found) | COMPUTED * all(each & COMPUTED for each in found)
            _keys[found] = len(_sets) << NUMBER_SHIFT | IS_SET | flags
            _sets.append(found)
        return _keys[found]
