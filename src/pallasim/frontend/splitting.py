"""Splits an array among devices with NumPy.

JAX compiles a program to slice each new shape, which can take longer than the launch that gets the slices. The
simulated devices share the host's memory, so none is needed.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax._src import array
from jax._src.interpreters import pxla

from pallasim.frontend.devices.patches import Patches
from pallasim.frontend.own_failures import call_jax

_GUARDS = [f"jax_transfer_guard_{way}" for way in ("host_to_device", "device_to_device", "device_to_host")]


def split_arrays_on_the_host(patches: Patches) -> None:
    patches.wrap(array, "shard_device_array", _split)


def _split(split: Callable[..., Any], whole: Any, devices: Any, indices: Iterable[Any], sharding: Any) -> Any:
    # A program that guards its transfers must see the ones that it would make on the chip.
    if sharding.is_fully_replicated or any(getattr(jax.config, guard) not in (None, "allow") for guard in _GUARDS):
        return split(whole, devices, indices, sharding)
    values = np.asarray(whole)
    # JAX could adopt a view as the shard's buffer, and then the whole could no longer be donated.
    shards = [values[index].copy() for index in indices]
    return call_jax(pxla.batched_device_put, jax.typeof(whole), sharding, shards, devices, enable_x64=True)
