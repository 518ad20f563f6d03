"""How a thread reaches the buffers of other blocks and other devices."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

from pallasim.findings import Finding, Location
from pallasim.ir import Op, Value, constant
from pallasim.targets.expander import Expander
from pallasim.targets.gpu.grid import GpuThread

Coordinates = Sequence[Value]  # of a block in its cluster


def own_coordinates(ex: Expander) -> Coordinates:
    return ex.arguments[1 + len(ex.layout.grid) :][: len(ex.layout.cluster)]


def with_coordinates(ex: Expander, changed: Mapping[int, Value | int]) -> Coordinates:
    chosen = (changed.get(axis, own) for axis, own in enumerate(own_coordinates(ex)))
    return [each if isinstance(each, Value) else constant(each) for each in chosen]


def blocks_along(ex: Expander, axes: Sequence[int]) -> list[Coordinates]:
    """Those that differ from this one on these axes only, in order."""
    axes = sorted(axes)
    places = product(*(range(ex.layout.cluster[axis]) for axis in axes))
    return [with_coordinates(ex, dict(zip(axes, place, strict=True))) for place in places]


def in_block(ex: Expander, ref: Value, block: Coordinates | None, described: Op | None = None) -> Value:
    """None stands for the thread's own."""
    if block is None or (len(ex.layout.blocks) == 1 and not described):
        return ref
    return ex.held_by(ref, "blocks", ex.flat_index(block, ex.layout.cluster), described)


def _in_block(ex: Expander, op: Op) -> Value:
    ref, *given = op.operands
    block = with_coordinates(ex, dict(zip(op.attributes["axes"], given, strict=True)))
    with ex.when(ex.are_within(block, ex.layout.cluster), holds=False):
        ex.call(_no_such_block, *block, rare=True)
    return in_block(ex, ref, block, replace(op, operands=[ref, *block], attributes={}))


def _no_such_block(thread: GpuThread, site: Location, *block: int) -> None:
    _no_such(thread, site, f"block {block}", f"the cluster's shape is {thread.job.layout.cluster}")


def _peer(ex: Expander, op: Op) -> Value:
    number = op.operands[-1]
    with ex.when(ex.are_within([number], [ex.layout.kernel.mesh.size if ex.variant.all_devices else 0]), holds=False):
        ex.call(_check_device, number, rare=True)
    return number


def _check_device(thread: GpuThread, site: Location, number: int) -> None:
    if number not in thread.job.devices:
        _no_such(thread, site, f"device {number}", f"the mesh has {len(thread.job.devices)}")


def _no_such(thread: GpuThread, site: Location, what: str, shape: str) -> None:
    finding = Finding(
        kind="out-of-bounds",
        code="no-such-device",
        message=f"there is no {what}: {shape}",
        locations=(site.labelled(f"refers to {what}"),),
        help="wrap the index with `%`, or skip the edge with `pl.when`",
    )
    thread.machine.halt(finding, thread)


def _on_device(ex: Expander, op: Op) -> Value:
    ref, device = op.operands
    remote = ex.held_by(ref, "devices", device, op)
    if ex.layout.skips_device_barrier:
        ex.log("reach_device", remote, device, detailed=True)
    return remote


EXPANSIONS = {"in_block": _in_block, "peer": _peer, "on_device": _on_device}
