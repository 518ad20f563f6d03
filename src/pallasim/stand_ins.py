"""Plain JAX functions that users register to stand for `inline_mgpu` bodies."""

from collections.abc import Callable
from typing import Any

from pallasim.findings import UsageError

_STAND_INS: dict[Any, Callable[..., Any]] = {}


def register_inline_mgpu(body: str | Callable[..., Any], stand_in: Callable[..., Any]) -> None:
    """Simulates an `inline_mgpu` body by `stand_in`, in kernels that are compiled from now on.

    `body` is the function, or the end of its dotted name, such as "warp_any" or "my_kernels.helpers.warp_any".
    `stand_in` takes the body's arguments without the launch context, as Pallas arrays and refs, and gives its results.
    """
    if not (isinstance(body, str) or callable(body)) or not callable(stand_in):
        raise UsageError("register_inline_mgpu takes the body or its name, and then the function that stands for it")
    _STAND_INS[body] = stand_in


def stand_in_for(body: Callable[..., Any]) -> Callable[..., Any] | None:
    """The function itself counts before its names, and a longer name before a shorter one."""
    parts = f"{body.__module__}.{getattr(body, '__qualname__', '')}".replace(".<locals>", "").split(".")
    keys = [body, *(".".join(parts[start:]) for start in range(len(parts)))]
    return next((_STAND_INS[key] for key in keys if key in _STAND_INS), None)
