"""Tells JAX's refusal of a kernel from a failure of pallasim's own code, which runs in the midst of JAX's.

Code that only passes a call on to JAX does so through `call_jax`. An error is JAX's if it arose below such a call, with
no other code of ours in between.
"""

import os
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from jax._src import config, source_info_util

_FRONT_END = os.path.dirname(__file__) + os.sep


def call_jax(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def whole_tracebacks() -> AbstractContextManager[None]:
    """JAX otherwise removes its own frames, which `own_failure` needs."""
    return config.traceback_filtering("off")


def own_failure(error: BaseException) -> BaseException | None:
    """The first cause of `error`, if pallasim is to blame for it."""
    first = error
    while cause := error.__cause__:
        error = cause
        # JAX adds this one to show where an equation was traced. It was never raised.
        if not isinstance(error, source_info_util.JaxStackTraceBeforeTransformation):
            first = error
    codes = [frame.f_code for frame, _ in traceback.walk_tb(first.__traceback__)]
    ours = [code for code in codes if code.co_filename.startswith(_FRONT_END)]
    # If the traceback ends at the call, JAX's function no longer takes those arguments.
    return first if ours and (ours[-1] is not call_jax.__code__ or codes[-1] is ours[-1]) else None
