"""Carries Ctrl-C to a running launch.

Python runs signal handlers in the main thread, which may be waiting inside XLA for the very launch that should stop.
The wake-up descriptor is written at once, so a second thread can act on it.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_interrupt(action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` from another thread at each Ctrl-C, unless someone else already watches for signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def watch() -> None:
        while signals := os.read(reader, 64):
            if signal.SIGINT in signals and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                action()
            if 0 in signals:
                return

    watcher = threading.Thread(target=watch, name="pallasim-interrupts", daemon=True)
    watcher.start()
    previous = signal.set_wakeup_fd(writer)
    if previous != -1:
        signal.set_wakeup_fd(previous)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        os.write(writer, bytes(1))  # closing is not enough: a forked child may hold the pipe open
        watcher.join()
        os.close(writer)
        os.close(reader)
