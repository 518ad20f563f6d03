"""The releases of JAX whose internals pallasim knows."""

import jax

from pallasim.findings import UsageError

OLDEST = (0, 10, 2)
NEWEST_SERIES = (0, 12)


def require_supported_jax() -> None:
    version = tuple(jax.__version_info__)
    if version < OLDEST or version[:2] > NEWEST_SERIES:
        oldest, newest = (".".join(map(str, bound)) for bound in (OLDEST, NEWEST_SERIES))
        raise UsageError(f"pallasim needs JAX {oldest} to {newest}.x, but JAX {jax.__version__} is installed")
