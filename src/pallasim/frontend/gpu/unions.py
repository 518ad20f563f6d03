"""A `RefUnion` is one buffer of its narrowest member's type, and each member is a view of a part of it."""

import math
from typing import Any

import jax
import numpy as np
from jax._src.pallas.mosaic_gpu import lowering
from jax.experimental.mosaic.gpu import tcgen05

from pallasim.dtypes import bit_width
from pallasim.findings import Location
from pallasim.frontend.primitives.refs import bitcast_ref
from pallasim.frontend.translator import Translator
from pallasim.ir import Allocation, RefType, Value, constant
from pallasim.ir.dialects.gpu import TensorMemory, UnionMember

_LANES, _CELL_BITS, _TILE_ROWS = 128, 32, 8


def _extent(aval: Any) -> tuple[int, Any]:
    """Its bytes of SMEM or columns of TMEM, and from JAX 0.12 on, where in them each member starts."""
    if not hasattr(lowering, "_smem_ref_union_layout"):
        return aval.shape[-1], None
    layout = getattr(lowering, f"_{aval.memory_space.value}_ref_union_layout")(aval)
    return layout[0], layout[-1]


def allocation(name: str, aval: Any, site: Location) -> Allocation:
    members: list[Any] = [getattr(each, "ref", each) for each in jax.tree.leaves(aval.refs)]
    dtype = min((np.dtype(each.dtype) for each in members), key=bit_width)
    size, _ = _extent(aval)
    if aval.memory_space.value == "smem":
        return Allocation(name, RefType((size * 8 // bit_width(dtype),), dtype, "smem"), site)
    type = RefType((_LANES, size * _CELL_BITS // bit_width(dtype)), dtype, "tmem")
    return Allocation(name, type, site, details=TensorMemory(size, members[0].collective))


def order_of(offset: int, shape: tuple[int, ...], dtype: Any, transform: object) -> tuple[object, ...]:
    """In SMEM, where an element lies does not depend on how many rows follow it."""
    return offset, shape[1:], dtype, transform


def member(tr: Translator, union: Value, aval: Any, transform: Any) -> tuple[Value, UnionMember]:
    _, offsets = _extent(aval)
    described = transform if offsets is None else jax.tree.leaves(aval.refs)[transform.idx]
    offset = transform.offset if offsets is None else offsets[transform.idx]
    shape, dtype = tuple(described.shape), np.dtype(described.dtype)
    place = transform.alias_group_idx, offset
    unit, width = bit_width(union.type.dtype), bit_width(dtype)

    def part(ref: Value, start: int, count: int, stride: int = 1) -> Value:
        whole = [(constant(0), constant(size), 1) for size in ref.type.shape[:-1]]
        return tr.index(ref, [*whole, (constant(start), constant(count), stride)])

    if len(union.type.shape) == 1:
        elements = part(union, offset * 8 // unit, math.prod(shape) * width // unit)
        # Under warpgroup semantics, the compiler chooses a tiling for whatever has whole tiles.
        may_be_tiled = tr.options["semantics"] == "Warpgroup" and len(shape) > 1 and not shape[-2] % _TILE_ROWS
        tiling = order_of(offset, shape, dtype, "inferred") if may_be_tiled else ()
        return tr.reshape_ref(bitcast_ref(tr, elements, dtype, 0), shape), UnionMember(place, tiling)
    *batch, rows, columns = shape
    cells = math.prod(batch) * described.layout.cols_in_shape((rows, columns), width)
    lanes = bitcast_ref(tr, part(union, offset * _CELL_BITS // unit, cells * _CELL_BITS // unit), dtype, 1)
    packing = described.layout.vector_length
    lanes = part(lanes, 0, cells * packing, _CELL_BITS // width // packing)
    # Other layouts than a row to a lane get the right columns, though not the hardware's order within them.
    lanes = tr.reshape_ref(part(lanes, 0, math.prod(shape) // _LANES), (rows, *batch, columns))
    order = (*range(1, len(batch) + 1), 0, len(batch) + 1)
    is_plain = rows == _LANES and described.layout == tcgen05.tmem_default_layout(packing)
    layout = () if is_plain else (offset, shape, dtype, described.layout)
    return tr.transpose_ref(lanes, order), UnionMember(place, layout)
