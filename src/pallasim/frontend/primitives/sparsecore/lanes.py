"""Arithmetic across the lanes of a vector: scans, counts, sorts and packing."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jax._src.pallas.mosaic import sc_primitives as sc

from pallasim.dtypes import BOOL, INT32, is_float
from pallasim.frontend import avals
from pallasim.frontend.primitives.sparsecore.overrides import on_sparsecore
from pallasim.frontend.translator import Rule, Translator, translates
from pallasim.garbage import rules
from pallasim.garbage.marks import merged
from pallasim.garbage.step import Step
from pallasim.ir import INDEX, ArrayType, Value, constant


def iota(tr: Translator, size: int) -> Value:
    return tr.value("iota", [], ArrayType((size,), INT32))


def where(tr: Translator, mask: Value, value: Value, other: Value | Any) -> Value:
    other = other if isinstance(other, Value) else constant(other, value.type.dtype)
    return tr.value("select", [mask, value, other], value.type)


def scan(tr: Translator, operation: str, x: Value) -> Value:
    return tr.value("scan", [x], x.type, operation=operation)


def _in_numpy(tr: Translator, eqn: Any, function: Any, rule: Any, *operands: Value) -> list[Value]:
    types = [avals.array_type(var.aval) for var in eqn.outvars]
    return tr.emit("call", operands, types, function=function, label=eqn.primitive.name, garbage_rule=rule)


@on_sparsecore("cumsum")
def _cumsum(general: Rule, tr: Translator, eqn: Any, x: Value) -> Any:
    return scan(tr, "sum", x) if len(x.type.shape) == 1 and not eqn.params["reverse"] else general(tr, eqn, x)


@translates(sc.masked_cumsum_p)
def _masked_cumsum(tr: Translator, eqn: Any, x: Value, mask: Value) -> Value:
    return scan(tr, "sum", where(tr, mask, x, 0))


@translates(sc.masked_cummax_p, sc.masked_cummin_p)
def _masked_extreme(tr: Translator, eqn: Any, x: Value, mask: Value) -> Value:
    """Lanes before the first that the mask selects pass through."""
    dtype, largest = x.type.dtype, eqn.primitive is sc.masked_cummax_p
    low, high = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    running = scan(tr, "max" if largest else "min", where(tr, mask, x, low if largest else high))
    begun = tr.convert(scan(tr, "max", tr.convert(mask, INT32)), BOOL)
    return where(tr, begun, running, x)


def _in_every_lane(tr: Translator, eqn: Any, operation: str, x: Value) -> Value:
    return tr.broadcast(tr.value("reduce", [x], INDEX, operation=operation, axes=(0,)), tr.result_type(eqn).shape)


@translates(sc.all_reduce_population_count_p)
def _population_count(tr: Translator, eqn: Any, mask: Value) -> Value:
    return _in_every_lane(tr, eqn, "sum", tr.convert(mask, INT32))


@translates(sc.all_reduce_ffs_p)
def _first_set(tr: Translator, eqn: Any, mask: Value) -> Value:
    [size] = mask.type.shape
    return _in_every_lane(tr, eqn, "min", where(tr, mask, iota(tr, size), size))


def _count_duplicates(x: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A lane that is masked off has a count of 1 and is no value's last occurrence."""
    same = (x[..., :, None] == x[..., None, :]) & mask[..., :, None] & mask[..., None, :]
    return np.tril(same, -1).sum(-1, dtype=INT32) + 1, mask & ~np.triu(same, 1).any(-1)


@translates(sc.scan_count_p)
def _scan_count(tr: Translator, eqn: Any, x: Value, mask: Value) -> list[Value]:
    return _in_numpy(tr, eqn, _count_duplicates, _garbage_in_counts, where(tr, mask, x, 0), mask)


def _garbage_in_counts(step: Step) -> list[np.ndarray]:
    """A count looks only at earlier lanes, and whether it is the last of its value at all of them."""
    lanes = replace(step, codes=[merged(*step.codes)])
    counts = [rules.running(-1)(replace(lanes, results=[each])) for each in step.results]
    return [
        whole if each.dtype == BOOL else part
        for each, whole, part in zip(step.results, rules.along(-1)(step), counts, strict=True)
    ]


def _sort(descending: bool, keys: np.ndarray, values: np.ndarray, *mask: np.ndarray) -> list[np.ndarray]:
    """Stable in both directions. Lanes that are masked off go last, in their own order."""
    rank = (-keys if is_float(keys.dtype) else ~keys) if descending else keys
    order = np.lexsort((np.where(mask[0], rank, 0), ~mask[0])) if mask else np.argsort(rank, kind="stable")
    return [each[order] for each in (keys, values, *mask)]


def _garbage_after_sort(sort: Any, step: Step) -> list[np.ndarray]:
    """Garbage moves with its lane, unless it decides the order."""
    keys, _, *mask = map(step.value, range(len(step.codes)))
    if np.where(mask[0] if mask else True, step.codes[0], 0).any() or any(each.any() for each in step.codes[2:]):
        return rules.along(-1)(step)
    order = sort(keys, np.arange(len(keys)), *mask)[1]
    return [step.spread(position)[order] for position in range(len(step.codes))]


@translates(sc.masked_sort_p)
def _sort_key_val(tr: Translator, eqn: Any, *operands: Value) -> list[Value]:
    sort = partial(_sort, eqn.params["descending"])
    return _in_numpy(tr, eqn, sort, partial(_garbage_after_sort, sort), *operands)


@translates(getattr(sc, "bitcast_p", None))
def _bitcast(tr: Translator, eqn: Any, x: Value) -> Value:
    return tr.value("bitcast", [x], tr.result_type(eqn), axis=-1)


@translates(sc.pack_p)
def _pack(tr: Translator, eqn: Any, *halves: Value) -> Value:
    """Interleaved lanes alternate between the two halves. Compressed, one half follows the other."""
    result, [size] = tr.result_type(eqn), halves[0].type.shape
    axis = int(eqn.params["format"] is sc.PackFormat.INTERLEAVED)
    parts = [tr.reshape(tr.convert(half, result.dtype), (size, 1) if axis else (1, size)) for half in halves]
    pairs = tr.value("concatenate", parts, ArrayType((size, 2) if axis else (2, size), result.dtype), axis=axis)
    return tr.reshape(pairs, result.shape)


@translates(sc.unpack_p)
def _unpack(tr: Translator, eqn: Any, packed: Value) -> list[Value]:
    result = tr.result_type(eqn)
    [size] = result.shape
    flat = tr.convert(tr.reshape(packed, (2 * size,)), result.dtype)
    interleaved = eqn.params["format"] is sc.PackFormat.INTERLEAVED
    halves = [slice(n, 2 * size, 2) if interleaved else slice(n * size, (n + 1) * size, 1) for n in range(2)]
    return [tr.value("slice", [flat], result, key=(half,)) for half in halves]
