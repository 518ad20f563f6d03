"""Keeps a checked program going, and honest, once its kernels have returned placeholders instead of results.

Its assertions on them would stop it before its later kernels, and what it prints from them could pass for real.
"""

import ast
import builtins
import functools
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from types import CodeType
from typing import Any, TextIO

import numpy as np

from pallasim.findings import Location

MARK = "[kernels not run] "
_SKIP = "__pallasim_skip_assertion__"
_COMPARISONS = (
    "assert_allclose",
    "assert_almost_equal",
    "assert_array_almost_equal",
    "assert_array_equal",
    "assert_array_less",
    "assert_equal",
)


class PlaceholderMode:
    def __init__(self, is_on: Callable[[], bool]) -> None:
        """`is_on` says whether there are placeholders yet."""
        self.is_on = is_on
        self.passed_over: dict[Location, None] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        from pallasim.frontend.devices.patches import Patches

        with Patches() as patches:
            patches.enter_context(redirect_stdout(_MarkedStream(sys.stdout, self.is_on)))
            patches.enter_context(redirect_stderr(_MarkedStream(sys.stderr, self.is_on)))
            for name in _COMPARISONS:
                patches.set(np.testing, name, self._lenient(getattr(np.testing, name)))
            patches.set(builtins, _SKIP, self._skips_assertion)
            patches.set(runpy, "compile", _compile_with_skips)
            yield

    def _skips_assertion(self) -> bool:
        """Whether the assertion in the calling frame is passed over. One in traced code is about shapes, and holds."""
        from pallasim.frontend.survey import is_tracing

        if not self.is_on() or is_tracing():
            return False
        frame = sys._getframe(1)
        while frame.f_code.co_filename == __file__ and frame.f_back:
            frame = frame.f_back
        self.passed_over[Location(frame.f_code.co_filename, frame.f_lineno)] = None
        return True

    def _lenient(self, comparison: Callable[..., None]) -> Callable[..., None]:
        """A comparison of placeholders means nothing, whether it would fail or not."""

        @functools.wraps(comparison)
        def compare(*arguments: Any, **keywords: Any) -> None:
            if not self._skips_assertion():
                comparison(*arguments, **keywords)

        return compare


def _compile_with_skips(source: bytes, path: str, mode: str) -> CodeType:
    """Turns `assert x` into `assert x or skip()`, so that a kernel which `x` launches is still met."""
    # Not `ast.parse`, whose frame would pass for the place of a syntax error.
    tree: Any = compile(source, path, mode, ast.PyCF_ONLY_AST, dont_inherit=True)
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert):
            skip = ast.Call(ast.Name(_SKIP, ast.Load()), [], [])
            node.test = ast.copy_location(ast.BoolOp(ast.Or(), [node.test, skip]), node)
    code: CodeType = compile(ast.fix_missing_locations(tree), path, mode, dont_inherit=True)
    return code


class _MarkedStream:
    """Starts each line with `MARK` while `marking()` holds."""

    def __init__(self, stream: TextIO, marking: Callable[[], bool]) -> None:
        self._stream = stream
        self._marking = marking
        self._line_is_marked = False

    def write(self, text: str) -> int:
        for part in text.splitlines(keepends=True):
            if self._marking() and not self._line_is_marked:
                self._stream.write(MARK)
                self._line_is_marked = True
            self._stream.write(part)
            self._line_is_marked &= not part.endswith("\n")
        self._stream.flush()
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
