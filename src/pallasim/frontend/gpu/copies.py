"""Asynchronous copies, atomics, and accesses to all GPUs at once."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
from jax._src.pallas.mosaic_gpu import pipeline
from jax._src.state.indexing import Slice

from pallasim.dtypes import BOOL, FLOAT32, INT32, is_float
from pallasim.frontend.gpu.alignment import check_window
from pallasim.frontend.gpu.translator import GpuTranslator, count_of, predicate_of, translates, unflatten
from pallasim.frontend.primitives.refs import resolve
from pallasim.frontend.source_lines import called_from
from pallasim.frontend.translator import as_value
from pallasim.ir import PREDICATE, ArrayType, Value, constant

# JAX 0.11 lowers a copy whose predicate is false to an arrival that announces no bytes.
_SKIPPED_COPIES_ARRIVE = jax.__version_info__ < (0, 12)


def _merged(tr: GpuTranslator, indexers: Sequence[Any]) -> list[Any]:
    """A position for each dimension, where a slice is its start and its size."""
    positions: list[Any] = [(constant(0), size) for size in indexers[0].shape]
    for indexer in indexers:
        sliced = [axis for axis, position in enumerate(positions) if isinstance(position, tuple)]
        for axis, index in zip(sliced, indexer.indices, strict=True):
            is_slice = isinstance(index, Slice)
            start = tr.arithmetic("add", positions[axis][0], as_value(index.start if is_slice else index))
            positions[axis] = (start, index.size) if is_slice else start
    return positions


def _patches(tr: GpuTranslator, images: Value, im2col: Any, *indexers: Any) -> Value:
    """An `im2col_ref` has a row for each position of a window over the images. Its padding lies outside them."""
    (first_row, rows), *offsets, (first_channel, channels) = _merged(tr, indexers)
    window = tr.arithmetic("add", tr.value("iota", [], ArrayType((rows,), INT32)), first_row)
    coordinates: list[Value] = []
    axes = zip(im2col.spatial_out_shape(images.type.shape), im2col.padding, offsets, strict=True)
    for size, (before, _), offset in reversed(list(axes)):
        corner = tr.arithmetic("sub", tr.arithmetic("rem", window, size), before)
        coordinates.insert(0, tr.arithmetic("add", corner, offset))
        window = tr.arithmetic("div", window, size)
    return tr.index(images, [window, *coordinates, (first_channel, as_value(channels), 1)])


@translates("copy_gmem_to_smem")
def _copy_in(tr: GpuTranslator, eqn: Any, *operands: Value) -> None:
    params = eqn.params
    tr.name_from_call(*operands[:3])
    trees = [params[f"{each}_transforms_treedef"] for each in ("src", "dst", "barrier")]
    of_source, *others = unflatten(trees, operands[3:])
    patches = of_source and type(of_source[0]).__name__ == "Im2ColTransform"
    target, barrier = (resolve(tr, *each) for each in zip(operands[1:3], others, strict=True))
    outside = "zeros" if params["oob_mode"] is None else params["oob_mode"].name.lower()
    # `emit_pipeline` refills a buffer behind the automatic barrier alone.
    by_hand = not (tr.auto_barriers and called_from(eqn.source_info.traceback, pipeline))
    attributes: dict[str, Any] = {"outside": outside, "by_hand": by_hand}
    if params["collective_axes"]:
        leader = params["leader_tracked"]
        axes = tr.cluster_axes(params["collective_axes"])
        attributes |= {"axes": axes, "leader_tracked": leader is not None, "split": getattr(leader, "axis", None)}
    predicate = predicate_of(eqn, operands)
    with tr.when(predicate):
        source = _patches(tr, operands[0], *of_source) if patches else resolve(tr, operands[0], of_source)
        check_window(tr, source, tr.tilings.get(target, ()))
        name = "copy_in_together" if "axes" in attributes else "copy_in"
        tr.emit(name, [source, target, tr.barrier(barrier)], **attributes)
    if predicate is not None and _SKIPPED_COPIES_ARRIVE:
        arrives = tr.arithmetic("not", tr.convert(predicate, BOOL))
        for axis in attributes["axes"] if attributes.get("leader_tracked") else ():
            leads = tr.value("eq", [tr.axes[tr.cluster_names[axis]], constant(0)], PREDICATE)
            arrives = tr.arithmetic("and", arrives, leads)
        with tr.when(arrives):
            tr.emit("barrier_arrive", [tr.barrier(barrier)])


@translates("copy_smem_to_gmem")
def _copy_out(tr: GpuTranslator, eqn: Any, source: Value, target: Value, *leaves: Value) -> None:
    tr.name_from_call(source, target)
    of_source, of_target = unflatten([eqn.params[f"{each}_transforms_treedef"] for each in ("src", "dst")], leaves)
    local = [each for each in of_target if type(each).__name__ != "MulticastRef"]
    with tr.when(predicate_of(eqn, leaves)):
        source, target = resolve(tr, source, of_source), resolve(tr, target, local)
        check_window(tr, target, tr.tilings.get(source, ()))
        for each in [target] if len(local) == len(of_target) else tr.on_every_device(target):
            tr.emit("copy_out", [source, each], reduction=eqn.params["reduction_op"])
    if eqn.params["commit_group"]:
        tr.emit("commit_copies")


@translates("commit_group")
def _commit(tr: GpuTranslator, eqn: Any) -> None:
    tr.emit("commit_copies")


@translates("wait_smem_to_gmem")
def _wait(tr: GpuTranslator, eqn: Any, *operands: Value) -> None:
    tr.emit("wait_copies", pending=count_of(eqn, operands), read_only=eqn.params["wait_read_only"])


@translates("async_store_smem")
def _store_in_block(
    tr: GpuTranslator, eqn: Any, value: Value, ref: Value, barrier: Value, block: Value, *leaves: Value
) -> None:
    tr.name_from_call(value, ref, barrier)
    trees = [eqn.params["ref_transforms_treedef"], eqn.params["barrier_transforms_treedef"]]
    ref, barrier = tr.refs([ref, barrier], trees, leaves)
    remote = [tr.in_block(each, eqn.params["cluster_dim"], [block]) for each in (ref, tr.barrier(barrier))]
    tr.emit("store_in_block", [value, *remote], reduction=eqn.params["atomic"])


@translates("mgpu_atomic_store")
def _atomic(tr: GpuTranslator, eqn: Any, *leaves: Value) -> None:
    ref, transforms, value = eqn.params["args_tree"].unflatten(leaves)
    tr.name_from_call(ref)
    tr.emit("atomic", [resolve(tr, ref, transforms), value], reduction=eqn.params["atomic_type"].value)


@translates("multimem_store")
def _store_everywhere(tr: GpuTranslator, eqn: Any, value: Value, ref: Value, *leaves: Value) -> None:
    for each in tr.on_every_device(*tr.refs([ref], [eqn.params["transforms_tree"]], leaves)):
        tr.emit("store", [each, value])


@translates("multimem_load_reduce")
def _reduce_everywhere(tr: GpuTranslator, eqn: Any, ref: Value, *leaves: Value) -> Value:
    """The switch adds narrow floats in single precision."""
    dtype = tr.result_type(eqn).dtype
    wide = FLOAT32 if is_float(dtype) else dtype
    terms = [
        tr.convert(tr.load(each), wide) for each in tr.on_every_device(*tr.refs([ref], [eqn.params["tree"]], leaves))
    ]
    return tr.convert(reduce(lambda x, y: tr.arithmetic(eqn.params["reduction_op"], x, y), terms), dtype)
