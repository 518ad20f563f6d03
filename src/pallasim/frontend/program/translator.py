"""Translates XLA's part of a program, with the rules of kernels where an operation means the same in both."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from pallasim.chips import Chip
from pallasim.findings import Location
from pallasim.frontend import avals
from pallasim.frontend.translator import Rule, Translator, Unsupported, register_in
from pallasim.ir import Allocation, DeviceMesh, RefType, Value, constant

_RULES: dict[str, Rule] = {}
in_programs = partial(register_in, _RULES)


class CannotEvaluate(Exception):
    """The value of an operation is needed that only XLA's own run could give."""


class ProgramTranslator(Translator):
    def __init__(self, chip: Chip, site: Location, launches: Mapping[Any, Any]) -> None:
        super().__init__(chip, "xla", DeviceMesh(), site, {})
        self.launches = launches

    def rule_for(self, primitive: Any) -> Rule | None:
        return _RULES.get(primitive.name) or super().rule_for(primitive)

    def give_up(self, eqn: Any, operands: Sequence[Value], gap: Unsupported) -> list[Value]:
        """Its results may hold any garbage that its operands do. Following stops only if their values matter."""

        def fail(*arrays: np.ndarray) -> None:
            raise CannotEvaluate(f"it cannot evaluate {gap.what}")

        types = [avals.array_type(var.aval) for var in eqn.outvars]
        return self.emit("call", operands, types, function=fail, label=eqn.primitive.name) if types else []

    def array(self, shape: Sequence[int], dtype: np.dtype, value: Value | None = None) -> Value:
        """A ref, for taking a value apart or putting one together."""
        allocation = Allocation("", RefType(tuple(shape), dtype, "hbm"), self.site)
        if value is None:
            return self.value("new_array", [], allocation.type, allocation=allocation, removable=True)
        return self.value("as_ref", [value], allocation.type, allocation=allocation, removable=True)

    def joint_index(self, names: Sequence[Any]) -> tuple[Value, int]:
        """This device's position among those along several axes of the mesh, and their number."""
        index, count = constant(0), 1
        for name in names:
            size = self.mesh.shape[self.mesh.names.index(name)]
            index, count = self.arithmetic("add", self.arithmetic("mul", index, size), self.axes[name]), count * size
        return index, count
