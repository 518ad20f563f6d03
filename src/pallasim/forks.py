"""Brings the findings of forked children, which inherit the open simulations, back to the process that opened them."""

import os
import pickle
import struct
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass

from pallasim.findings import Finding

_LENGTH = struct.Struct("Q")


@dataclass(frozen=True)
class ChildFindings:
    run: int  # the number of the run that the child inherited
    findings: list[Finding]
    launches: int


class ForkLog:
    """A file that children append to after each launch, since they may be killed at any time."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._offset = 0
        self._unclaimed: list[ChildFindings] = []
        self._lock = threading.Lock()

    def write(self, run: int, findings: list[Finding], launches: int) -> None:
        data = pickle.dumps(ChildFindings(run, findings, launches))
        self._file.write(_LENGTH.pack(len(data)) + data)

    def take(self, wanted: Callable[[int], bool]) -> list[ChildFindings]:
        """Removes and returns the entries of the wanted runs."""
        with self._lock:
            while entry := self._next():
                self._unclaimed.append(entry)
            taken = [each for each in self._unclaimed if wanted(each.run)]
            self._unclaimed = [each for each in self._unclaimed if not wanted(each.run)]
        return taken

    def _next(self) -> ChildFindings | None:
        """None also while a child is in the middle of one."""
        header = os.pread(self._file.fileno(), _LENGTH.size, self._offset)
        if len(header) < _LENGTH.size:
            return None
        [length] = _LENGTH.unpack(header)
        data = os.pread(self._file.fileno(), length, self._offset + _LENGTH.size)
        if len(data) < length:
            return None
        self._offset += _LENGTH.size + length
        return pickle.loads(data)

    def __del__(self) -> None:
        self._file.close()
