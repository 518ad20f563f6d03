"""Lowers a call whose arguments may be only shapes, and translates it for a dry run."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax

from pallasim.frontend.dispatch import Calls, collecting_programs
from pallasim.frontend.program.programs import Argument, as_numpy
from pallasim.frontend.survey import is_array_or_shape, lower

NamedArgument = tuple[str, Argument | None]  # with None for a shape


def lower_call(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Calls, list[NamedArgument]]:
    """Inside a simulation. The arguments are those of the translation, apart from refs that it closes over."""
    with collecting_programs() as programs:
        lower(function, arguments)
    named: list[NamedArgument] = [("a constant", each) for each in programs[-1].program.constants]
    for name, argument in zip(_names(function), arguments, strict=False):
        for path, leaf in jax.tree.leaves_with_path(argument):
            if is_array_or_shape(leaf):
                value = None if isinstance(leaf, jax.ShapeDtypeStruct) else partial(_as_jax_takes_it, leaf)
                named.append((f"`{name}{jax.tree_util.keystr(path)}`", value))
    return programs[-1], named


def _as_jax_takes_it(array: Any) -> Any:
    return as_numpy(jax.numpy.asarray(array))


def _names(function: Callable[..., Any]) -> Iterator[str]:
    """Of the positional parameters, without end."""
    rest = "args"
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            rest = parameter.name
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield parameter.name
    yield from (f"{rest}[{position}]" for position in itertools.count())
