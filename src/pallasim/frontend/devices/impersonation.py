"""Which chip the process shows now. Impersonations nest, and the latest holds in every thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax

from pallasim.chips import Chip
from pallasim.frontend.devices import attributes, backend, casts, compilation, products, topology
from pallasim.frontend.devices.patches import Patches


@dataclass(frozen=True, eq=False)
class _Role:
    chip: Chip
    devices: int | None


# Part of the key of JAX's tracing, lowering and executable caches. Unlike an option, it is not in `jax.config.values`.
_cache_key = jax.make_user_context(None)
_roles: list[_Role] = []
_patches = Patches()
_lock = threading.Lock()


def current_chip() -> Chip | None:
    return _roles[-1].chip if _roles else None


@contextmanager
def impersonate(chip: Chip, devices: int | None = None) -> Iterator[None]:
    """Shows `devices` devices of `chip`: by default as many as an enclosing call shows, or one for each CPU device."""
    if devices is not None:
        backend.request_devices(devices)
    elif _roles:
        devices = _roles[-1].devices
    role = _Role(chip, devices)
    try:
        with _lock:
            _roles.append(role)
            _play_latest()
        yield
    finally:
        with _lock:
            _roles.remove(role)
            _play_latest()


def _play_latest() -> None:
    key = (_roles[-1].chip.name, _roles[-1].chip.precision, _roles[-1].devices) if _roles else None
    if key == _cache_key.get_global():
        return  # another thread may be tracing, and must not see the CPU even for a moment
    _patches.close()
    _cache_key.set_global(key)
    if _roles:
        chip, devices = _roles[-1].chip, _roles[-1].devices
        backend.install(_patches, chip, devices)
        attributes.install(_patches, chip)
        topology.install(_patches, chip)
        compilation.install(_patches, chip)
        products.install(_patches, chip)
        casts.install(_patches, chip)
    backend.forget_lookups()
