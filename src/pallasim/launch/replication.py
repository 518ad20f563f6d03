"""Tests that an output whose type says it is the same along an axis of the mesh really is."""

from collections.abc import Iterator, Mapping

import numpy as np

from pallasim.dtypes import differences
from pallasim.findings import Finding
from pallasim.ir import Kernel
from pallasim.targets.target import Operands


def check_replication(kernel: Kernel, devices: Mapping[int, Operands]) -> Iterator[Finding]:
    if len(devices) < kernel.mesh.size:
        return
    numbers = np.arange(kernel.mesh.size).reshape(kernel.mesh.shape)
    for position, axes in kernel.replicated.items():
        arrays = [devices[number].outputs[position] for number in range(kernel.mesh.size)]
        for axis in axes:
            lines = np.moveaxis(numbers, kernel.mesh.names.index(axis), -1)
            pairs = ((first, other) for first, *rest in lines.reshape(-1, lines.shape[-1]).tolist() for other in rest)
            if pair := next((pair for pair in pairs if differences(arrays[pair[0]], arrays[pair[1]]).any()), None):
                yield _not_replicated(kernel, position, axis, {number: arrays[number] for number in pair})


def _not_replicated(kernel: Kernel, position: int, axis: object, arrays: dict[int, np.ndarray]) -> Finding:
    name = kernel.outputs[position].name
    index = tuple(np.argwhere(differences(*arrays.values()))[0].tolist())
    values = " and ".join(f"{array[index]} on device {number}" for number, array in arrays.items())
    return Finding(
        kind="broken-contract",
        code="false-replication",
        message=f"`{name}` is typed as the same on every device along {axis!r}, but it differs",
        locations=(kernel.site.labelled(f"{name}{list(index) if index else ''} is {values}"),),
        notes=("JAX will use any one device's value for all of them",),
        help=f"give the output `manual_axis_type=ManualAxisType(varying={{{axis!r}}})`, "
        "or `unreduced` if the devices hold parts of a sum",
    )
