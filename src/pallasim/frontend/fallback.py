"""Evaluates with XLA the pure primitives that have no NumPy form."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np
from jax._src import config, core, mesh, sharding_impls
from jax._src.interpreters import mlir

from pallasim.chips import Chip
from pallasim.frontend import avals


def can_evaluate(eqn: Any) -> bool:
    lowers = eqn.primitive in mlir._lowerings or eqn.primitive in mlir._platform_specific_lowerings["cpu"]
    return lowers and not eqn.effects and not any(avals.is_ref(atom.aval) for atom in (*eqn.invars, *eqn.outvars))


class Evaluator:
    """A function from NumPy arrays to NumPy arrays. PRNG keys go in and out as their data."""

    def __init__(self, function: Callable[..., Sequence[Any]], types: Sequence[Any]) -> None:
        self._function = function
        self._types = types

    def _evaluate(self, *arrays: Any) -> list[Any]:
        operands = [
            jax.random.wrap_key_data(array, dtype=aval.dtype) if avals.is_key(aval) else array
            for array, aval in zip(arrays, self._types, strict=True)
        ]
        return [jax.random.key_data(each) if avals.is_key(each) else each for each in self._function(*operands)]

    @cached_property
    def compiled(self) -> Any:
        """Compiling inside a launch would hold up XLA's threads, so the hook asks for this beforehand."""
        types = [*map(avals.array_type, self._types)]
        with _outside_any_mesh():
            shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types]
            return jax.jit(self._evaluate).lower(*shapes).compile()

    def __call__(self, *arrays: Any) -> Sequence[np.ndarray]:
        return [np.asarray(result) for result in self.compiled(*arrays)]


@contextmanager
def _outside_any_mesh() -> Iterator[None]:
    with (
        core.eval_context(),
        config._check_vma(False),
        jax.disable_jit(False),
        mesh.use_abstract_mesh(mesh.empty_abstract_mesh),
        sharding_impls._internal_use_concrete_mesh(mesh.empty_concrete_mesh),
    ):
        yield


def evaluator(eqn: Any, chip: Chip) -> Evaluator:
    types = tuple(core.ShapedArray(atom.aval.shape, atom.aval.dtype) for atom in eqn.invars)
    return _shared_evaluator(chip, eqn.primitive, tuple(eqn.params.items()), types)


@lru_cache(maxsize=256)
def _shared_evaluator(chip: Chip, primitive: Any, params: tuple[tuple[str, Any], ...], types: Any) -> Evaluator:
    """What XLA compiles depends on the chip, since products and conversions follow it."""

    def bind(*operands: Any) -> Any:
        results = primitive.bind(*operands, **unsharded(dict(params)))
        return results if primitive.multiple_results else [results]

    return Evaluator(bind, types)


def unsharded(params: dict[str, Any]) -> dict[str, Any]:
    return {name: None if "sharding" in name else value for name, value in params.items()}
