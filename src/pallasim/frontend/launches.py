"""What is known of a launch when JAX lowers it, and its translation to a kernel."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from pallasim.chips import Chip
from pallasim.findings import Location
from pallasim.frontend import primitives  # noqa: F401  (registers the rules)
from pallasim.frontend.translator import opened
from pallasim.ir import DeviceMesh, Kernel
from pallasim.ir.simplify import simplify
from pallasim.ir.verifier import verify


@dataclass(frozen=True)
class Launch:
    primitive: str  # pallas_call or mpmd_map
    params: dict[str, Any]
    inputs: list[Any]  # abstract values
    outputs: list[Any]
    site: Location
    mesh: DeviceMesh
    chip: Chip

    @property
    def jaxprs(self) -> list[Any]:
        return [opened(jaxpr)[0] for jaxpr in self.params.get("jaxprs") or [self.params["jaxpr"]]]

    @property
    def name(self) -> str:
        return str(self.params.get("name") or self.jaxprs[0].debug_info.func_name)

    @property
    def options(self) -> dict[str, Any]:
        given = self.params["compiler_params"]
        return {field.name: getattr(given, field.name) for field in dataclasses.fields(given)} if given else {}


def translate(launch: Launch) -> Kernel:
    if launch.chip.platform == "gpu":
        from pallasim.frontend.gpu import translate_launch
    else:
        from pallasim.frontend.tpu_launches import translate_launch
    kernel = translate_launch(launch)
    for program in kernel.programs:
        simplify(program.body)
    verify(kernel)
    allocations = [*kernel.inputs, *kernel.outputs, *kernel.uses]
    for position, allocation in enumerate(dict.fromkeys(allocations)):
        allocation.name = allocation.name or f"ref {position}"
    return kernel
