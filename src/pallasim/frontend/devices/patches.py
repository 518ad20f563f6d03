"""Replacements of attributes in JAX that can be undone."""

import functools
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from typing import Any

from jax._src.interpreters import mlir


class Patches(ExitStack):
    """Closing undoes every replacement, the latest first."""

    def set(self, owner: object, name: str, value: object) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def set_item(self, table: MutableMapping[Any, Any], key: object, value: object) -> None:
        self.callback(table.__setitem__, key, table[key])
        table[key] = value

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Routes calls of a function or method through `wrapper`, which gets the original as its first argument."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.set(owner, name, wrapped)

    def lower_on_cpu(self, primitive: Any, rule: Callable[..., Any]) -> None:
        """For a primitive that has no rule of its own for the CPU."""
        mlir.register_lowering(primitive, rule, platform="cpu")
        self.callback(mlir._platform_specific_lowerings["cpu"].pop, primitive)
