"""Remembers each XLA program that could return garbage, and has it judged after each call."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Protocol

import jax
import numpy as np
from jax._src import core
from jax.extend.core import ClosedJaxpr

from pallasim.chips import Chip
from pallasim.frontend import avals
from pallasim.frontend.translator import opened
from pallasim.ir import Kernel

Argument = Callable[[], np.ndarray]
Translation = tuple[Kernel, dict[Any, Any]]  # with a place for what the judge compiles from it


class Judge(Protocol):
    def begin_call(self) -> Any:
        """Gives its record of a call, on which `meets_garbage` can be set."""

    def end_call(
        self, call: Any, translate: Callable[[], Translation], arguments: Sequence[Argument], marks: Sequence[Any]
    ) -> dict[int, Any]:
        """Gives the marks of the results that hold garbage, by position."""


# By the id of an array that a program returned with garbage in it: the judge that knows its trails, and its marks.
_returned: dict[int, tuple[weakref.ref[Any], Any]] = {}


def equations(jaxpr: Any) -> Iterator[Any]:
    """All of them, but not those of kernels. A jaxpr that is called from many places counts once."""
    waiting = [opened(jaxpr)[0]]
    seen: set[int] = set()
    while waiting:
        for eqn in waiting.pop().eqns:
            yield eqn
            if eqn.primitive.name not in ("pallas_call", "mpmd_map"):
                inner = [each for each in core.jaxprs_in_params(eqn.params) if id(each) not in seen]
                seen.update(map(id, inner))
                waiting += inner


def launch_key(primitive: Any, params: dict[str, Any], operands: Sequence[Any]) -> Any:
    """JAX lowers equal equations once, so it has already hashed these."""
    return primitive, frozenset(params.items()), tuple((aval.shape, aval.dtype) for aval in operands)


class Program:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.launches: dict[Any, Any] = {}  # what the simulator prepared, by `launch_key`
        self._jaxpr: Any = None
        self._result_names: Sequence[str | None] = ()
        self._donated: Sequence[bool] = ()
        self._makes_empty_arrays = False

    def describe(
        self, jaxpr: Any, result_names: Sequence[str | None] | None, donated: Sequence[bool], makes_empty_arrays: bool
    ) -> None:
        # JAX keeps an executable for as long as its jaxpr lives, so this must not be the same object.
        self._jaxpr, self._result_names = ClosedJaxpr(opened(jaxpr)[0].replace(), jaxpr.consts), result_names or ()
        self._donated, self._makes_empty_arrays = donated, makes_empty_arrays

    @cached_property
    def _translation(self) -> Translation:
        from pallasim.frontend.program.translation import translate_program

        return translate_program(self._jaxpr, self.chip, self.launches, self._result_names), {}

    def call(
        self, judge: Judge, record: Any, executable: Any, arguments: Sequence[Any], run: Callable[..., Any]
    ) -> Any:
        """Runs the executable, whose arguments and results include those of its refs."""
        kept = [each for position, each in enumerate(arguments) if position in executable.kept_var_idx]
        kept += executable.mut.in_mut if executable.mut else ()
        marks = [_marks_of(each, judge) for each in kept]
        record.meets_garbage |= self._makes_empty_arrays or any(marks)
        # What the call may overwrite has to be copied before anyone knows whether it will be needed.
        saved = [
            np.array(_as_numpy(each)).view if lost or isinstance(each, jax.Ref) else partial(_as_numpy, each)
            for each, lost in zip(kept, self._donated, strict=False)
        ]
        results = run(*arguments)
        returned = judge.end_call(record, lambda: self._translation, saved, marks)
        refs = executable.mut.out_mut if executable.mut else [None] * len(results)
        for result, position in zip(results, (at for at, ref in enumerate(refs) if ref is None), strict=True):
            if position in returned:
                _returned[id(result)] = weakref.ref(judge), returned[position]
                weakref.finalize(result, _returned.pop, id(result), None)
        return results


def _marks_of(argument: Any, judge: Judge) -> Any:
    owner, marks = _returned.get(id(argument), (None, 0))
    return marks if owner and owner() is judge else 0


def _as_numpy(argument: Any) -> np.ndarray:
    array = argument._refs._buf if isinstance(argument, jax.Ref) else argument
    if isinstance(array, jax.Array) and not isinstance(array.dtype, np.dtype):
        array = array._base_array if avals.is_key(array) else array._data  # type: ignore[attr-defined]
    return np.asarray(array)
