"""Carries Ctrl-C to a running launch, and from there to the program as a KeyboardInterrupt.

Python runs signal handlers in the main thread. That may be waiting inside XLA for the very launch that should stop,
so a second thread watches the wake-up descriptor and stops it. Or it may be running the launch itself, where XLA
would turn a KeyboardInterrupt into an ordinary error, so the handler waits until the launch has returned.
"""

import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_CALLED_BY_XLA = ("pallasim.frontend.callback", "pallasim.launch.", "pallasim.machine.")
_RETRY_SECONDS = 0.01
_PATIENT_RETRIES = 20


@contextmanager
def on_interrupt(stop_launch: Callable[[], None]) -> Iterator[None]:
    """Does nothing where Ctrl-C already has a handler, be it the program's or that of an enclosing call."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    retry: threading.Timer | None = None
    retries = 0

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal retry, retries
        retries = retries + 1 if retry else 0
        if retry:
            retry.cancel()
            retry = None
        if not _inside_launch(frame):
            raise KeyboardInterrupt
        stop_launch()
        retry = threading.Timer(_RETRY_SECONDS, os.kill, (os.getpid(), number))
        retry.start()
        if retries > _PATIENT_RETRIES:
            raise KeyboardInterrupt  # only an error gets XLA out of a compiled loop of launches

    def stop_if_handled_here() -> None:
        if signal.getsignal(signal.SIGINT) is handle:
            stop_launch()

    signal.signal(signal.SIGINT, handle)
    try:
        with _watching(stop_if_handled_here):
            yield
    finally:
        if signal.getsignal(signal.SIGINT) is handle:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if retry:
            retry.cancel()
            raise KeyboardInterrupt


def _inside_launch(innermost: FrameType | None) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(innermost))
    return any(module.startswith(_CALLED_BY_XLA) or module.endswith(".buffer_callback") for module in modules)


@contextmanager
def _watching(action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` from another thread as soon as SIGINT arrives, unless an event loop has the descriptor."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def watch() -> None:
        while 0 not in (signals := os.read(reader, 64)):
            if signal.SIGINT in signals:
                action()

    watcher = threading.Thread(target=watch, name="pallasim interrupts", daemon=True)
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
