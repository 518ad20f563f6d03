"""Stops a launch that has passed its time limit, or that the user interrupts."""

import threading
import time

from pallasim.machine.machine import Machine

_PERIOD = 0.05  # seconds


class Watchdog:
    """Its thread lives only while launches keep coming, so that a short launch does not pay for starting one."""

    def __init__(self) -> None:
        self._machine: Machine | None = None
        self._deadline: float | None = None
        self._reason: str | None = None
        self._limit = 0.0
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self, limit: float | None) -> None:
        with self._lock:
            self._reason = None
            if limit is not None:
                self._limit, self._deadline = limit, time.monotonic() + limit
                if self._thread is None:
                    self._thread = threading.Thread(target=self._keep_watch, name="pallasim watchdog", daemon=True)
                    self._thread.start()

    def watch(self, machine: Machine) -> None:
        self._machine = machine
        machine.stop = self._reason

    def finish(self) -> str | None:
        """Why the launch was stopped, if it was."""
        with self._lock:
            self._machine = self._deadline = None
            return self._reason

    def stop(self, reason: str) -> None:
        self._reason = reason
        if machine := self._machine:
            machine.stop = reason

    def _keep_watch(self) -> None:
        while True:
            time.sleep(_PERIOD)
            with self._lock:
                if self._deadline is None:
                    self._thread = None
                    return
                if time.monotonic() > self._deadline:
                    self.stop(f"passed its time limit of {self._limit:g} s")
