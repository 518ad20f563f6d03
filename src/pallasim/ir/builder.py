"""Appends operations to a block."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from pallasim.dtypes import BOOL, INT32, is_integer
from pallasim.findings import Location
from pallasim.ir.nodes import Block, Op, Value
from pallasim.ir.types import Allocation, ArrayType, RefType, Type

# An index, an array of indices, or a slice's start, size and stride.
Position = Value | tuple[Value, Value, int]


def constant(value: Any, dtype: np.dtype = INT32) -> Value:
    array = np.asarray(value).astype(dtype)
    if array.ndim:
        return Value(ArrayType(array.shape, dtype), array)
    return Value(ArrayType((), dtype), bool(array) if dtype == BOOL else int(array) if is_integer(dtype) else array[()])


class Builder:
    def __init__(self, site: Location) -> None:
        self.block = Block()
        self.site = site
        self.scope = ""

    def emit(
        self,
        name: str,
        operands: Sequence[Value | None] = (),
        types: Sequence[Type] = (),
        regions: Sequence[Block] = (),
        /,
        **attributes: Any,
    ) -> list[Value]:
        op = Op(name, list(operands), [], self.site, attributes, list(regions), self.scope)
        op.results = [Value(each, definition=op) for each in types]
        if "allocation" in attributes:
            op.result.roots = frozenset([attributes["allocation"]])
        elif types and isinstance(types[0], RefType):
            op.result.roots = frozenset().union(*(operand.roots for operand in operands if operand))
        self.block.ops.append(op)
        return op.results

    def value(self, name: str, operands: Sequence[Value | None], result: Type, /, **attributes: Any) -> Value:
        return self.emit(name, operands, [result], **attributes)[0]

    @contextmanager
    def region(self, *types: Type) -> Iterator[Block]:
        outer, self.block = self.block, Block([Value(each) for each in types])
        try:
            yield self.block
        finally:
            self.block = outer

    def arithmetic(self, name: str, *operands: Value | int) -> Value:
        """An elementwise operation whose result has its first operand's element type."""
        values = _as_values(operands)
        return self._elementwise(name, values, values[0].type.dtype)

    def compare(self, name: str, *operands: Value | int) -> Value:
        return self._elementwise(name, _as_values(operands), BOOL)

    def select(self, predicate: Value, if_true: Value, if_false: Value) -> Value:
        return self._elementwise("select", [predicate, if_true, if_false], if_true.type.dtype)

    def undefined_unless(self, value: Value, valid: Value, cause: Any) -> Value:
        return self.value("undefined_unless", [value, valid], value.type, cause=cause)

    def _elementwise(self, name: str, values: list[Value], dtype: np.dtype) -> Value:
        return self.value(name, values, ArrayType(np.broadcast_shapes(*(each.type.shape for each in values)), dtype))

    def convert(self, value: Value, dtype: np.dtype) -> Value:
        if value.type.dtype == dtype:
            return value
        return self.value("convert", [value], ArrayType(value.type.shape, dtype))

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        return self._with_shape("reshape", value, tuple(shape))

    def broadcast(self, value: Value, shape: Sequence[int]) -> Value:
        return self._with_shape("broadcast", value, tuple(shape))

    def _with_shape(self, name: str, value: Value, shape: tuple[int, ...]) -> Value:
        return value if value.type.shape == shape else self.value(name, [value], ArrayType(shape, value.type.dtype))

    def alloc(self, allocation: Allocation) -> Value:
        return self.value("alloc", [], allocation.type, allocation=allocation)

    def index(self, ref: Value, positions: Sequence[Position]) -> Value:
        positions = list(positions)
        while positions and _is_whole(positions[-1], ref.type.shape[len(positions) - 1]):
            positions.pop()
        if not positions:
            return ref
        operands = [value for each in positions for value in (each[:2] if isinstance(each, tuple) else [each])]
        strides = tuple(each[2] if isinstance(each, tuple) else None for each in positions)
        shape = _indexed_shape(positions) + ref.type.shape[len(positions) :]
        return self.value("index", [ref, *operands], replace(ref.type, shape=shape), strides=strides)

    def reshape_ref(self, ref: Value, shape: Sequence[int]) -> Value:
        return self.value("reshape_ref", [ref], replace(ref.type, shape=tuple(map(int, shape))))

    def transpose_ref(self, ref: Value, permutation: Sequence[int]) -> Value:
        shape = tuple(ref.type.shape[axis] for axis in permutation)
        return self.value("transpose_ref", [ref], replace(ref.type, shape=shape), permutation=tuple(permutation))

    def load(self, ref: Value, **attributes: Any) -> Value:
        return self.value("load", [ref], ArrayType(ref.type.shape, ref.type.dtype), **attributes)


def _as_values(operands: Sequence[Value | int]) -> list[Value]:
    """Numbers get the element type of the first value."""
    dtype = next(operand.type.dtype for operand in operands if isinstance(operand, Value))
    return [operand if isinstance(operand, Value) else constant(operand, dtype) for operand in operands]


def positions_of(op: Op) -> list[Position]:
    """The positions that an `index` operation was built from."""
    values = iter(op.operands[1:])
    return [next(values) if step is None else (next(values), next(values), step) for step in op.attributes["strides"]]


def _is_whole(position: Position, size: int | None) -> bool:
    if size is None or not isinstance(position, tuple):
        return False
    return (position[0].constant, position[1].constant, position[2]) == (0, size, 1)


def _indexed_shape(positions: Sequence[Position]) -> tuple[Any, ...]:
    """As in NumPy, arrays of indices put their shape where they stand, or first if a slice separates them."""
    sizes = [each[1].constant for each in positions if isinstance(each, tuple)]
    indexed = {axis: each.type.shape for axis, each in enumerate(positions) if isinstance(each, Value)}
    at = min(indexed) if indexed and max(indexed) - min(indexed) < len(indexed) else 0
    return (*sizes[:at], *np.broadcast_shapes(*indexed.values()), *sizes[at:])
