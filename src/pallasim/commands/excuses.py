"""Keeps a checked program going, and honest, once its kernels have returned placeholders instead of results.

Its assertions on them would stop it before its later kernels, and what it prints from them could pass for real.
"""

import ast
import builtins
import functools
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from types import CodeType
from typing import Any, TextIO
from unittest import mock

import numpy as np

from pallasim.findings import Location

MARK = "[kernels not run] "
_EXCUSE = "__pallasim_excuse__"
_COMPARISONS = (
    "assert_allclose",
    "assert_almost_equal",
    "assert_array_almost_equal",
    "assert_array_equal",
    "assert_array_less",
    "assert_equal",
)


class Excuses:
    def __init__(self, apply: Callable[[], bool]) -> None:
        """`apply` says whether there are placeholders yet."""
        self.apply = apply
        self.passed_over: dict[Location, None] = {}

    @contextmanager
    def granted(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(redirect_stdout(_MarkedStream(sys.stdout, self.apply)))
            stack.enter_context(redirect_stderr(_MarkedStream(sys.stderr, self.apply)))
            for name in _COMPARISONS:
                stack.enter_context(mock.patch.object(np.testing, name, self._lenient(getattr(np.testing, name))))
            stack.enter_context(mock.patch.object(builtins, _EXCUSE, self._excuse, create=True))
            stack.enter_context(mock.patch.object(runpy, "compile", _compile_with_excuses, create=True))
            yield

    def _excuse(self) -> bool:
        """Whether the assertion in the calling frame is passed over. One in traced code is about shapes, and holds."""
        from pallasim.frontend.survey import is_tracing

        if not self.apply() or is_tracing():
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
            if not self._excuse():
                comparison(*arguments, **keywords)

        return compare


def _compile_with_excuses(source: bytes, path: str, mode: str) -> CodeType:
    """Turns `assert x` into `assert x or excuse()`, so that a kernel which `x` launches is still met."""
    # Not `ast.parse`, whose frame would pass for the place of a syntax error.
    tree: Any = compile(source, path, mode, ast.PyCF_ONLY_AST, dont_inherit=True)
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert):
            excuse = ast.Call(ast.Name(_EXCUSE, ast.Load()), [], [])
            node.test = ast.copy_location(ast.BoolOp(ast.Or(), [node.test, excuse]), node)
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
