"""A simple view that holds all the elements which an access can touch, in every iteration of a loop."""

from collections.abc import Mapping

import numpy as np

from pallasim.dtypes import INT32
from pallasim.ir import Block, Builder, Op, RefType, Value, constant
from pallasim.ir.builder import Position, positions_of

_Bounds = tuple[Value, Value]  # the least and the greatest, in a type so wide that they never wrap around
_WIDE, _RANGE = np.dtype(np.int64), np.iinfo(INT32)


def rough_view(builder: Builder, ref: Value, loop: Op | None, opaque: Mapping[Value, Op]) -> Value | None:
    """The view is made before the loop. None where the ref is as simple."""
    footprint = _Footprint(builder, loop)
    steps = []
    while ref not in opaque and (step := ref.definition) and step.signature.effect == "view":
        if step.name == "choose_ref":
            return None
        steps.append(step)
        ref = step.operands[0]
    for step in reversed(steps):
        if step.name == "mask_ref":
            return ref
        if any(each in footprint.varying or each.type.shape for each in step.operands[1:]):
            return builder.index(ref, footprint.positions(step))
        ref = (
            builder.value(step.name, [ref, *step.operands[1:]], step.result.type, **step.attributes)
            if loop
            else step.result
        )
    # A loop's access may be skipped.
    return ref if loop else None


class _Footprint:
    def __init__(self, builder: Builder, loop: Op | None) -> None:
        self._builder = builder
        inside = [*Block(ops=[loop]).walk()] if loop else []
        self.varying = {each for op in inside for each in op.results if each.constant is None}
        self.varying.update(each for op in inside for region in op.regions for each in region.arguments)
        self._counted = {op.regions[0].arguments[0]: op for op in inside if op.name == "for"}
        self._known: dict[Value, _Bounds | None] = {}

    def positions(self, step: Op) -> list[Position]:
        b, ref, positions = self._builder, step.operands[0], list[Position]()
        assert isinstance(ref.type, RefType)
        for position, size in zip(positions_of(step), ref.type.shape, strict=False):
            if size is None:
                break
            start, count, stride = (position, constant(1), 1) if isinstance(position, Value) else position
            first, counts = self._bounds(start), self._bounds(count)
            if first and counts:
                reach = b.arithmetic("add", b.arithmetic("mul", b.arithmetic("sub", counts[1], 1), stride), 1)
                low = b.arithmetic("max", first[0], 0)
                high = b.arithmetic("min", b.arithmetic("add", first[1], reach), size)
                count = b.arithmetic("max", b.arithmetic("sub", high, low), 0)
                positions.append((b.convert(low, INT32), b.convert(count, INT32), 1))
            else:
                positions.append((constant(0), constant(size), 1))
        return positions

    def _bounds(self, value: Value) -> _Bounds | None:
        if value.type.shape or value.type.dtype != INT32:
            return None
        if value not in self._known:
            fixed = None if value in self.varying else self._builder.convert(value, _WIDE)
            self._known[value] = (fixed, fixed) if fixed else self._derive(value)
        return self._known[value]

    def _unless_wrapped(self, low: Value, high: Value) -> _Bounds:
        """A result that wraps around can be anything, and a clamp or a branch may still keep the access in range."""
        b = self._builder
        fits = b.arithmetic("and", b.compare("ge", low, _RANGE.min), b.compare("le", high, _RANGE.max))
        return b.select(fits, low, constant(_RANGE.min, _WIDE)), b.select(fits, high, constant(_RANGE.max, _WIDE))

    def _derive(self, value: Value) -> _Bounds | None:
        b, op = self._builder, self._counted.get(value) or value.definition
        if value in self._counted:
            lower, upper = map(self._bounds, self._counted[value].operands[:2])
            return lower and upper and (lower[0], b.arithmetic("sub", upper[1], 1))
        if op and op.name == "decide":  # if it is garbage, that is reported, and where the access lands means nothing
            return self._bounds(op.operands[1])
        if not op or op.name not in ("add", "sub", "mul", "min", "max", "multiple_of"):
            return None
        operands = [bounds for bounds in map(self._bounds, op.operands) if bounds]
        if len(operands) < len(op.operands):
            return None
        if op.name == "multiple_of":
            return operands[0]
        left, right = operands
        if op.name == "mul":
            corners = [b.arithmetic("mul", x, y) for x in dict.fromkeys(left) for y in dict.fromkeys(right)]
            low = high = corners[0]
            for corner in corners[1:]:
                low, high = b.arithmetic("min", low, corner), b.arithmetic("max", high, corner)
            return self._unless_wrapped(low, high)
        right = right[::-1] if op.name == "sub" else right
        ends = b.arithmetic(op.name, left[0], right[0]), b.arithmetic(op.name, left[1], right[1])
        return ends if op.name in ("min", "max") else self._unless_wrapped(*ends)
