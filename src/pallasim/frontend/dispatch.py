"""Makes a computation that holds a launch finish before its call returns.

Otherwise a launch whose result is never read could run after its simulation had ended, and its findings would be
lost. JAX 0.12 runs every computation with a host callback this way by itself.
"""

from typing import Any

import jax
from jax._src.interpreters import pxla

from pallasim.frontend.devices.patches import Patches


def make_launches_synchronous(patches: Patches) -> None:
    if jax.__version_info__ < (0, 12):
        patches.wrap(pxla.ExecuteReplicated, "__init__", _stay_off_the_fast_path)
        patches.wrap(pxla.ExecuteReplicated, "_handle_token_bufs", _await_completion)


def _stay_off_the_fast_path(initialize: Any, executable: Any, *arguments: Any, **keywords: Any) -> None:
    """JAX's dispatch in C++ keeps no token to wait for."""
    initialize(executable, *arguments, **keywords)
    executable.has_unordered_effects |= executable.has_host_callbacks


def _await_completion(handle: Any, executable: Any, buffers: Any, token: Any) -> None:
    if executable.has_host_callbacks:
        token.block_until_ready()
    handle(executable, buffers, token)
