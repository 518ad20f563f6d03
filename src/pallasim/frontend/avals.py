"""JAX's abstract values as IR types."""

from typing import Any

import numpy as np
from jax._src import core, dtypes, state
from jax._src.pallas import core as pallas_core

from pallasim.dtypes import OBJECT
from pallasim.ir import ArrayType, RefType

CORE_KINDS = {"tc": "tensorcore", "sc_scalar_subcore": "scalar_subcore", "sc_vector_subcore": "vector_subcore"}
_SPACES = {"any": "hbm", "host": "hbm", "device": "hbm", "error": "smem", "index": "smem", "key": "smem"}
_SEMAPHORES = {"dma_sem": "dma", "semaphore": "regular", "barrier_semaphore": "regular"}


def is_ref(aval: Any) -> bool:
    return isinstance(aval, state.AbstractRef)


def is_semaphore(aval: Any) -> bool:
    return aval.dtype.name in _SEMAPHORES


def is_key(aval: Any) -> bool:
    return bool(dtypes.issubdtype(aval.dtype, dtypes.prng_key))


def array_type(aval: Any) -> ArrayType:
    """A PRNG key is its data: trailing dimensions of uint32."""
    physical = core.physical_aval(core.ShapedArray(aval.shape, aval.dtype))
    return ArrayType(tuple(map(int, physical.shape)), np.dtype(physical.dtype))


def space_of(space: Any, default: str) -> tuple[str, str | None]:
    """The memory space's name, and the kind of core that owns it if the space says."""
    owner = None
    if isinstance(space, pallas_core.CoreMemorySpace):
        space, owner = space.memory_space, CORE_KINDS[space.mesh.core_type.value]
    if hasattr(space, "mxu_id"):
        return "accumulator", owner
    name = "default" if space is None else space.name.lower()
    return (default if name == "default" else _SPACES.get(name, name)), owner


def ref_type(aval: Any, default_space: str) -> RefType:
    space, owner = space_of(getattr(aval, "memory_space", None), default_space)
    if holds := _SEMAPHORES.get(aval.dtype.name):
        return RefType(tuple(aval.shape), OBJECT, "semaphore", owner, holds)
    physical = array_type(aval)
    return RefType(physical.shape, physical.dtype, space, owner)
