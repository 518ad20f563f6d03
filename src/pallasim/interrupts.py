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
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import NoReturn

_CALLED_BY_XLA = ("pallasim.frontend.callback", "pallasim.launch.", "pallasim.machine.")
_CLOSING, _DELIVERED = 0, 255  # in the pipe that otherwise carries the numbers of signals
_RETRY_SECONDS = 0.01


class _Handler:
    def __init__(self, hold_launches: Callable[[bool], None]) -> None:
        self.hold_launches = hold_launches
        self.on_delivery: Callable[[], object] = lambda: None
        self._retry: threading.Timer | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._cancel_retry()
        if not _inside_launch(frame):
            self._deliver()
        self.hold_launches(True)
        self._retry = threading.Timer(_RETRY_SECONDS, os.kill, (os.getpid(), number))
        self._retry.start()

    def deliver_if_pending(self) -> None:
        if self._cancel_retry():
            self._deliver()

    def _cancel_retry(self) -> bool:
        retry, self._retry = self._retry, None
        if retry:
            retry.cancel()
        return bool(retry)

    def _deliver(self) -> NoReturn:
        self.on_delivery()
        raise KeyboardInterrupt


@contextmanager
def on_interrupt(hold_launches: Callable[[bool], None]) -> Iterator[None]:
    """`hold_launches` gets True when Ctrl-C arrives, and False once the program has its KeyboardInterrupt.

    A handler that Ctrl-C already has stays, be it the program's or that of an enclosing call.
    """
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    with ExitStack() as stack:
        if handler is signal.default_int_handler:
            handler = stack.enter_context(_handling(hold_launches))
        try:
            yield
        finally:
            if isinstance(handler, _Handler):
                handler.deliver_if_pending()


@contextmanager
def _handling(hold_launches: Callable[[bool], None]) -> Iterator[_Handler]:
    """A second thread acts as soon as SIGINT arrives, unless an event loop has the wake-up descriptor."""
    handler = _Handler(hold_launches)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def watch() -> None:
        while (number := os.read(reader, 1)[0]) != _CLOSING:
            if number in (signal.SIGINT, _DELIVERED) and signal.getsignal(signal.SIGINT) is handler:
                hold_launches(number != _DELIVERED)

    # Through the pipe, so that it comes after the signal that it answers.
    handler.on_delivery = lambda: os.write(writer, bytes([_DELIVERED]))
    watcher = threading.Thread(target=watch, name="pallasim interrupts", daemon=True)
    watcher.start()
    signal.signal(signal.SIGINT, handler)
    previous = signal.set_wakeup_fd(writer)
    if previous != -1:
        signal.set_wakeup_fd(previous)
    try:
        yield handler
    finally:
        if signal.getsignal(signal.SIGINT) is handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.set_wakeup_fd(previous)
        os.write(writer, bytes([_CLOSING]))  # closing is not enough: a forked child may hold the pipe open
        watcher.join()
        os.close(writer)
        os.close(reader)


def _inside_launch(innermost: FrameType | None) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(innermost))
    return any(module.startswith(_CALLED_BY_XLA) or module.endswith(".buffer_callback") for module in modules)
