"""Carries Ctrl-C, and signals that end the process, to a running launch and from there to the program.

Python runs signal handlers in the main thread. That may be waiting inside XLA for the very launch that should stop,
so a second thread watches the wake-up descriptor and stops it. Or it may be running the launch itself, which has yet
to say where it was, so the handler waits until the call into XLA has returned.
"""

import os
import select
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

# Only a signal that has its default handler is taken: one that the program handles or ignores stays its own.
_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
}
_CLOSING = 0  # in the pipe that otherwise carries the numbers of signals


class Interrupts:
    def __init__(self, hold_launches: Callable[[bool], None], before_death: Callable[[str], object]) -> None:
        """`hold_launches` gets True when a signal arrives, and False once the program has its KeyboardInterrupt."""
        self._hold_launches = hold_launches
        self._before_death = before_death
        self._users = self._calls = 0
        self._pending: signal.Signals | None = None
        self._watcher: threading.Thread | None = None
        self._reader = self._writer = -1
        self._reading = threading.RLock()
        os.register_at_fork(after_in_child=self._release_signals)

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Only the main thread can change handlers. Those that another has to leave in place act as the defaults do."""
        if not _in_main_thread():
            yield
            return
        if self._watcher is None:
            self._start()
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users and _in_main_thread():
                self._stop()

    def __enter__(self) -> None:
        """Surrounds a call into XLA. A signal that arrives in the meantime takes effect at the end."""
        if _in_main_thread():
            self._calls += 1

    def __exit__(self, *_: object) -> None:
        if _in_main_thread():
            self._calls -= 1
            if self._pending and not self._calls:
                self._deliver(self._pending)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._hold_launches(True)
        if self._pending in (None, signal.SIGINT):
            self._pending = signal.Signals(number)
        if not self._calls:
            self._deliver(self._pending)

    def _deliver(self, number: signal.Signals) -> None:
        self._pending = None
        if number == signal.SIGINT:
            with self._reading:
                self._read()  # or the watcher could hold launches again for the signal that is answered here
                self._hold_launches(False)
            raise KeyboardInterrupt
        signal.signal(number, signal.SIG_DFL)
        try:
            self._before_death(number.name)
        finally:
            signal.raise_signal(number)

    def _start(self) -> None:
        self._reader, self._writer = os.pipe()
        for end in (self._reader, self._writer):
            os.set_blocking(end, False)
        self._watcher = threading.Thread(target=self._watch, name="pallasim interrupts", daemon=True)
        self._watcher.start()
        for number, default in _DEFAULTS.items():
            if signal.getsignal(number) is default:
                signal.signal(number, self)
        if (previous := signal.set_wakeup_fd(self._writer)) != -1:
            signal.set_wakeup_fd(previous)  # an event loop has it

    def _stop(self) -> None:
        if watcher := self._watcher:
            self._release_signals()
            os.write(self._writer, bytes([_CLOSING]))  # closing is not enough: a forked child may hold the pipe open
            watcher.join()
            os.close(self._writer)
            os.close(self._reader)

    def _release_signals(self) -> None:
        if self._watcher:
            self._watcher = None
            for number, default in _DEFAULTS.items():
                if signal.getsignal(number) is self:
                    signal.signal(number, default)
            if (current := signal.set_wakeup_fd(-1)) != self._writer:
                signal.set_wakeup_fd(current)

    def _watch(self) -> None:
        pipe = select.poll()
        pipe.register(self._reader, select.POLLIN)
        numbers = b""
        while _CLOSING not in numbers and pipe.poll()[0][1] == select.POLLIN:
            with self._reading:
                numbers = self._read()
                if any(number in _DEFAULTS and signal.getsignal(number) is self for number in numbers):
                    self._hold_launches(True)

    def _read(self) -> bytes:
        with suppress(BlockingIOError):
            return os.read(self._reader, select.PIPE_BUF)
        return b""


def _in_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
