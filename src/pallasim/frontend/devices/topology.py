"""Where each simulated TPU sits in its slice, which `mesh_utils` needs to order a mesh."""

import functools
import math
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax._src import mesh_utils, xla_bridge
from jax._src.lib import xla_client

from pallasim.chips import Chip
from pallasim.findings import UsageError
from pallasim.frontend.devices import table
from pallasim.frontend.devices.patches import Patches


def install(patches: Patches, chip: Chip) -> None:
    if chip.platform != "tpu":
        return
    sharing = table.devices_per_package(chip)

    def coords(device: Any) -> list[int]:
        width, depth, _ = slice_shape(math.ceil(device.client.device_count() / sharing), table.torus_rank(chip))
        package = device.id // sharing
        return [package % width, package // width % depth, package // (width * depth)]

    patches.set(xla_client.Device, "coords", property(coords))
    patches.set(xla_client.Device, "core_on_chip", property(lambda device: device.id % sharing))
    # The real one loads libtpu, which may ask a metadata server about the machine.
    patches.set(xla_bridge, "make_pjrt_tpu_topology", functools.partial(_described_slice, chip))
    patches.wrap(mesh_utils, "_get_physical_tpu_mesh", _box_or_line)
    patches.wrap(mesh_utils, "_create_device_mesh_for_nd_torus", _fitted_or_in_order)


@functools.cache
def slice_shape(packages: int, rank: int) -> tuple[int, ...]:
    """The most compact box of that many chips, as real slices are: 2x2x1, 2x4x1 in a plane, 2x2x4, 16x16x1."""
    sides = []
    for axes_left in range(rank, 0, -1):
        side = max(n for n in range(1, packages + 1) if packages % n == 0 and n**axes_left <= packages)
        packages //= side
        sides.append(side)
    long_sides = sorted(side for side in sides if side > 1)
    return (*long_sides, 1, 1, 1)[:3]


def _box_or_line(find_box: Callable[[Any], np.ndarray], devices: Any) -> np.ndarray:
    """The slice's shape is our choice and not the user's, so devices that form no box in it are no error."""
    try:
        return find_box(devices)
    except AssertionError:
        return np.array(devices).reshape(-1, 1, 1)


def _fitted_or_in_order(fit: Callable[..., Any], box: np.ndarray, shape: Any, **options: Any) -> Any:
    """Nor is a mesh whose axes do not follow the slice's."""
    try:
        return fit(box, shape, **options)
    except NotImplementedError:
        return box.reshape(shape), None


def _described_slice(chip: Chip, topology_name: str = "", **_: object) -> SimpleNamespace:
    """Stands in for the topology that a name such as `v5e:2x2` describes, with simulated devices."""
    devices = jax.devices()
    if topology_name:
        parts = re.fullmatch(r"(.+)[:=](\d+(?:x\d+)*)", topology_name)
        if parts is None or table.find_chip(parts[1]) != chip:
            raise UsageError(f"the topology {topology_name!r} is not a slice of {chip.name}, which is being simulated")
        count = math.prod(map(int, parts[2].split("x"))) * table.devices_per_package(chip)
        # One chip's topology is how JAX asks for a device of some kind, so a lone device will do for it.
        if count > max(len(devices), table.devices_per_package(chip)):
            raise UsageError(f"the topology {topology_name!r} has {count} devices; simulate at least that many")
        devices = devices[:count]
    return SimpleNamespace(_make_compile_only_devices=lambda: devices)
