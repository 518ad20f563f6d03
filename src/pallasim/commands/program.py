"""A user's script or module, run as `python` would run it."""

import atexit
import importlib.util
import os
import runpy
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from pallasim import streams
from pallasim.exits import FAILED
from pallasim.findings import KernelError, UsageError


@dataclass(frozen=True)
class UserProgram:
    target: str
    arguments: list[str]
    is_module: bool

    def prepare(self) -> None:
        """Sets up the import path and the arguments, and refuses a program that does not exist."""
        sys.argv = [self.target, *self.arguments]
        if not sys.flags.safe_path:
            sys.path[0] = os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.target))
        if self.is_module:
            # Only the top package: finding the rest imports it, which has to wait until it can see the chip.
            package = self.target.partition(".")[0]
            if not package or importlib.util.find_spec(package) is None:
                raise UsageError(f"no module named {self.target!r}")
        elif not os.path.exists(self.target):
            raise UsageError(f"no such script: {self.target}")
        elif not os.access(self.target, os.R_OK):
            raise UsageError(f"cannot read the script {self.target}")

    def execute(self) -> None:
        try:
            if self.is_module:
                runpy.run_module(self.target, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(os.path.abspath(self.target), run_name="__main__")
        except ImportError as error:
            if own_frames(error) is None:  # runpy found nothing to run
                raise UsageError(str(error)) from error
            raise


def finish_program(on_uncaught: Callable[[KernelError], None]) -> None:
    """What the interpreter does before it exits, so that kernels launched by threads and exit handlers are met."""
    report = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if isinstance(unraisable.exc_value, KernelError):
            on_uncaught(unraisable.exc_value)
        else:
            report(unraisable)

    sys.unraisablehook = hook
    try:
        threading._shutdown()  # type: ignore[attr-defined]  # a plain join would wait for ever on an idle pool
        atexit._run_exitfuncs()
    finally:
        sys.unraisablehook = report


def exit_status(exit: SystemExit) -> int:
    """A code that is no number is printed, as Python would."""
    if exit.code is None or isinstance(exit.code, int):
        # A shell sees only the low byte, so 256 would hide a finding as well as the program's own failure.
        return (exit.code % 256 or FAILED) if exit.code else 0
    with streams.reporting():
        print(exit.code, file=sys.stderr)
    return FAILED


def own_frames(error: BaseException) -> TracebackType | None:
    """The traceback of an error from the program's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("pallasim.commands.", "runpy")):
        frames = frames.tb_next
    return frames
