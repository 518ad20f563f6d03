"""Replacements of attributes in JAX that can be undone."""

import functools
import threading
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from typing import Any

from jax._src.interpreters import mlir

from pallasim.frontend.own_failures import call_jax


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
        call = functools.partial(call_jax, original)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(call, *args, **kwargs)

        self.set(owner, name, wrapped)

    def lower_on_cpu(self, primitive: Any, rule: Callable[..., Any]) -> None:
        """For a primitive that has no rule of its own for the CPU."""
        mlir.register_lowering(primitive, rule, platform="cpu")
        self.callback(mlir._platform_specific_lowerings["cpu"].pop, primitive)


class SharedPatches:
    """Holds from the first use until the last has ended, in whatever order and threads they end."""

    def __init__(self, install: Callable[[Patches], None]) -> None:
        self._install = install
        self._patches = Patches()
        self._users = 0
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                with Patches() as patches:
                    self._install(patches)
                    self._patches = patches.pop_all()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._patches.close()
