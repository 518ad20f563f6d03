"""Lowers a call whose arguments may be only shapes, and translates it for a dry run."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from pallasim.frontend.dispatch import Calls, collecting_programs
from pallasim.frontend.program.programs import Argument, as_numpy
from pallasim.frontend.survey import is_array_or_shape, lower

NamedArgument = tuple[str, Argument | None]  # with None for a shape


def lower_call(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Calls, list[NamedArgument]]:
    """Inside a simulation. The arguments are those of the translation."""
    with collecting_programs() as programs:
        refs = lower(function, arguments)
    named: list[NamedArgument] = [("a constant", each) for each in programs[-1].program.constants]
    for name, argument in zip(_names(function), arguments, strict=False):
        for path, leaf in jax.tree.leaves_with_path(argument):
            if is_array_or_shape(leaf):
                named.append((f"`{name}{jax.tree_util.keystr(path)}`", _value_of(leaf)))
    return programs[-1], [*named, *(("a ref", partial(as_numpy, each)) for each in refs)]


def _value_of(leaf: Any) -> Argument | None:
    """With the type that JAX gives it. The shape of an empty array says all that there is to say."""
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return lambda: as_numpy(jax.numpy.asarray(leaf))
    return None if leaf.size else _value_of(np.empty(leaf.shape, leaf.dtype))


def _names(function: Callable[..., Any]) -> Iterator[str]:
    """Of the positional parameters, without end."""
    rest = "args"
    try:
        parameters = [*inspect.signature(function).parameters.values()]
    except (TypeError, ValueError):  # as for a function that is written in C
        parameters = []
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL:
            rest = parameter.name
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield parameter.name
    yield from (f"{rest}[{position}]" for position in itertools.count())
