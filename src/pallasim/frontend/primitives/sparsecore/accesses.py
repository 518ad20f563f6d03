"""Loads and stores: plain, atomic, gathered and compressed. Each keeps how it was written, for the legality rules."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax._src.pallas.mosaic import sc_primitives as sc
from jax._src.state import indexing

from pallasim.dtypes import INT32
from pallasim.frontend.primitives.refs import accessed, masked
from pallasim.frontend.primitives.sparsecore.lanes import iota, scan, where
from pallasim.frontend.primitives.sparsecore.overrides import on_sparsecore
from pallasim.frontend.translator import Rule, Translator, translates
from pallasim.garbage import causes
from pallasim.garbage.marks import poison
from pallasim.ir import RefType, Value
from pallasim.ir.dialects.sparsecore import DirectAccess

Form = Literal["plain", "masked", "atomic", "indexed"]

# Older versions refuse only HBM and shared VMEM, and leave other memory that a core cannot reach to the compiler.
_LISTS_ALLOWED_SPACES = jax.__version_info__ >= (0, 12)


def _note(tr: Translator, eqn: Any, transforms: Sequence[Any] | None, stores: bool, form: Form) -> None:
    """Records how the access that was just emitted was written. Its ref is the equation's first operand."""
    op, transforms = tr.block.ops[-1], list(transforms or ())
    type = op.operands[0].type
    assert isinstance(type, RefType)
    foreign = type.owner not in (None, tr.core_kind)
    if form == "indexed":
        reachable = type.space == "vmem" and not foreign
    elif _LISTS_ALLOWED_SPACES:
        own = ("smem", "vmem") if tr.core_kind == "vector_subcore" else ("smem",)
        reachable = type.space in own and not foreign
    else:
        anywhere = getattr(eqn.invars[0].aval.memory_space, "name", "").lower() in ("any", "host")
        reachable = type.space not in ("hbm", "vmem_shared") or foreign or anywhere
    space = type.space.upper() + (f" of a {type.owner}".replace("_", " ") if foreign else "")
    if form != "indexed" and transforms and isinstance(last := transforms[-1], indexing.NDIndexer):
        shape, subscript = last.shape, last.indices
    else:
        shape, subscript = type.shape, tuple(indexing.Slice(0, size) for size in type.shape)
    parts = [
        (_known(each.size), each.start, each.stride) if isinstance(each, indexing.Slice) else (0, each, 1)
        for each in subscript
    ]
    op.attributes["written_as"] = DirectAccess(
        stores,
        form,
        space,
        reachable,
        tuple(map(_known, shape)),
        sizes=tuple(size for size, _, _ in parts),
        starts=tuple(_known(start) for _, start, _ in parts),
        strides=tuple(int(stride) for _, _, stride in parts),
    )


def _known(index: Any) -> int | None:
    index = index.constant if isinstance(index, Value) else index
    return int(index) if isinstance(index, int | np.integer) else None


@on_sparsecore("get")
def _get(general: Rule, tr: Translator, eqn: Any, ref: Value, *leaves: Value) -> Any:
    value = general(tr, eqn, ref, *leaves)
    _note(tr, eqn, eqn.params["tree"].unflatten(leaves), stores=False, form="plain")
    return value


@on_sparsecore("swap")
def _swap(general: Rule, tr: Translator, eqn: Any, ref: Value, value: Value, *leaves: Value) -> Any:
    old = general(tr, eqn, ref, value, *leaves)
    _note(tr, eqn, eqn.params["tree"].unflatten(leaves), stores=True, form="plain")
    return old


def _undefined_where_off(tr: Translator, value: Value, mask: Value | None) -> Value:
    if mask is None:
        return value
    return tr.undefined_unless(where(tr, mask, value, poison(value.type.dtype)), mask, causes.MASKED_LANES)


def _under(mask: Value | None, value: Value) -> Value:
    """`value` for a use that keeps only the lanes of `mask`. Garbage that is never made need not be followed."""
    op = value.definition
    if (
        op
        and op.name == "undefined_unless"
        and op.operands[1] is mask
        and op.attributes["cause"] is causes.MASKED_LANES
    ):
        return op.operands[0].definition.operands[1]
    return value


@on_sparsecore("select_n")
def _select(general: Rule, tr: Translator, eqn: Any, which: Value, *cases: Value) -> Any:
    return general(tr, eqn, which, *cases[:-1], _under(which, cases[-1]))


def _at_lanes(tr: Translator, ref: Value, indices: Sequence[Value], mask: Value | None) -> Value:
    """The index of a lane that is masked off is not an address, so garbage in it decides nothing."""
    indices = [tr.convert(each, INT32) for each in indices]
    return masked(tr, tr.index(ref, [each if mask is None else where(tr, mask, each, 0) for each in indices]), mask)


def _compressed(tr: Translator, ref: Value, mask: Value | None) -> Value:
    """The lanes that the mask selects, in order, meet the first elements of each row of the ref."""
    if mask is None or not ref.type.shape:
        return masked(tr, ref, mask)
    shape = ref.type.shape
    rows = [
        tr.broadcast(tr.reshape(iota(tr, size), (size,) + (1,) * (len(shape) - axis - 1)), shape)
        for axis, size in enumerate(shape[:-1])
    ]
    columns = tr.arithmetic("sub", scan(tr, "sum", tr.convert(mask, INT32)), 1)
    return _at_lanes(tr, ref, [*rows, columns], mask)


def _transforms_and_mask(eqn: Any, leaves: Sequence[Value]) -> tuple[Any, Value | None]:
    if eqn.params["has_mask"]:
        return eqn.params["tree"].unflatten(leaves[:-1]), leaves[-1]
    return eqn.params["tree"].unflatten(leaves), None


@translates(sc.load_p)
def _load_expanded(tr: Translator, eqn: Any, ref: Value, *leaves: Value) -> Value:
    transforms, mask = _transforms_and_mask(eqn, leaves)
    value = tr.load(_compressed(tr, accessed(tr, ref, transforms), mask))
    _note(tr, eqn, transforms, stores=False, form="masked")
    return _undefined_where_off(tr, value, mask)


@translates(sc.swap_p)
def _store_compressed_or_add(tr: Translator, eqn: Any, ref: Value, value: Value, *leaves: Value) -> Value:
    """No public function returns the old value."""
    transforms, mask = _transforms_and_mask(eqn, leaves)
    lanes = _compressed(tr, accessed(tr, ref, transforms), mask)
    tr.emit("store_add" if eqn.params["add"] else "store", [lanes, _under(mask, value)])
    _note(tr, eqn, transforms, stores=True, form="atomic" if mask is None else "masked")
    return value


@translates(sc.gather_p)
def _load_gather(tr: Translator, eqn: Any, *leaves: Value) -> Value:
    ref, transforms, indices, mask = eqn.params["tree"].unflatten(leaves)
    value = tr.load(_at_lanes(tr, accessed(tr, ref, transforms), indices, mask))
    _note(tr, eqn, (), stores=False, form="indexed")
    return _undefined_where_off(tr, value, mask)


@translates(sc.scatter_p)
def _store_scatter(tr: Translator, eqn: Any, *leaves: Value) -> None:
    ref, transforms, indices, value, mask = eqn.params["tree"].unflatten(leaves)
    lanes = _at_lanes(tr, accessed(tr, ref, transforms), indices, mask)
    tr.emit("store_add" if eqn.params["add"] else "store", [lanes, _under(mask, value)])
    _note(tr, eqn, (), stores=True, form="indexed")
