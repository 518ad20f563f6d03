"""The rules that only XLA's part of a program has, apart from those for several devices."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax._src.state import discharge
from jax.extend.core import ClosedJaxpr

from pallasim.chips import Chip
from pallasim.findings import Location
from pallasim.frontend import avals, launches
from pallasim.frontend.devices.backend import lowering_platform
from pallasim.frontend.primitives import arithmetic, control, shapes
from pallasim.frontend.program import sharding  # noqa: F401  (it registers its rules)
from pallasim.frontend.program.translator import ProgramTranslator, in_programs
from pallasim.frontend.source_lines import definition_of, launch_site
from pallasim.frontend.translator import LAUNCHES, Translator, Unsupported, kernel_jaxprs, opened
from pallasim.garbage import causes
from pallasim.garbage.marks import poison
from pallasim.ir import INDEX, Kernel, Program, Type, Value, constant
from pallasim.ir.simplify import simplify


def translate_program(jaxpr: Any, chip: Chip, prepared: Mapping[Any, Any], names: Sequence[str | None]) -> Kernel:
    """Its arguments start with its constants. Results beyond those in `names` are not judged."""
    inner = opened(jaxpr)[0]
    site = definition_of(inner)
    tr = ProgramTranslator(chip, site or Location("<unknown>", 0), prepared)
    arguments = [
        tr.value("argument", [], avals.array_type(var.aval), position=position, removable=True)
        for position, var in enumerate([*inner.constvars, *inner.invars])
    ]
    for position, result in enumerate(tr.call(jaxpr, *arguments)):
        name = (names[position] or f"result[{position}]") if position < len(names) else None
        tr.emit("result", [result], position=position, name=name, shape=result.type.shape)
    simplify(tr.block)
    # A launch that the user has not wrapped is a jitted function of JAX's own.
    title = f"`{inner.debug_info.func_name}`" if site else "the launch"
    return Kernel(title, tr.site, "xla", [], [], {}, [Program("xla", (1,), tr.block)])


in_programs("argmax", "argmin", "top_k", "approx_top_k", "gather")(Translator.evaluate_with_xla)
in_programs("div", "rem", "neg", "sign")(arithmetic.same_name)
in_programs("device_put", "layout_constraint", "mesh_cast", "pin", "unpin", "to_edtype", "from_edtype")(shapes.identity)
in_programs("debug_print", "debug_callback", "inspect_sharding", "dce_sink")(control.no_effect)


@in_programs("convert_element_type")
def _convert(tr: ProgramTranslator, eqn: Any, x: Value) -> Value:
    return tr.convert(x, tr.result_type(eqn).dtype)


@in_programs("platform_index")
def _platform_index(tr: ProgramTranslator, eqn: Any) -> Value:
    platform = lowering_platform(tr.chip)
    return constant(next(n for n, names in enumerate(eqn.params["platforms"]) if names is None or platform in names))


@in_programs("empty", "create_linear")
def _empty(tr: ProgramTranslator, eqn: Any) -> Value:
    return tr.undefined_unless(_filled(tr, tr.result_type(eqn)), constant(False, np.dtype(bool)), causes.EMPTY)


def _filled(tr: ProgramTranslator, type: Type) -> Value:
    return tr.broadcast(constant(poison(type.dtype), type.dtype), type.shape)


@in_programs(
    "compute_on", "xla_metadata_call", "call", "named_call", "custom_partitioning", "custom_vmap_call", "composite"
)
def _call(tr: ProgramTranslator, eqn: Any, *operands: Value) -> list[Value]:
    return tr.call(next(eqn.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in eqn.params), *operands)


@in_programs("run_state")
def _run_state(tr: ProgramTranslator, eqn: Any, *operands: Value) -> list[Value]:
    if not all(eqn.params["is_initialized"]):
        raise Unsupported("`run_state` on uninitialized arrays")
    return tr.call(discharge.discharge_state(ClosedJaxpr(opened(eqn.params["jaxpr"])[0], ())), *operands)


@in_programs("scan")
def _scan(tr: ProgramTranslator, eqn: Any, *operands: Value) -> list[Value]:
    consts, carries = control.scan_counts(eqn)
    length, types = eqn.params["length"], [avals.array_type(var.aval) for var in eqn.outvars]
    stacks = [tr.array(each.shape, each.dtype) for each in types[carries:]]
    rows = [tr.array(each.type.shape, each.type.dtype, each) for each in operands[consts + carries :]]
    with tr.region(INDEX, *types[:carries]) as body:
        step, *carried = body.arguments
        step = tr.arithmetic("sub", length - 1, step) if eqn.params["reverse"] else step
        given = [tr.load(tr.index(each, [step]), removable=True) for each in rows]
        results = tr.call(eqn.params["jaxpr"], *operands[:consts], *carried, *given)
        for stack, result in zip(stacks, results[carries:], strict=True):
            tr.emit("store", [tr.index(stack, [step]), result])
        body.results = results[:carries]
    initial = operands[consts : consts + carries]
    final = tr.emit("for", [constant(0), constant(length), *initial], types[:carries], [body])
    return [*final, *(tr.load(each, removable=True) for each in stacks)]


@in_programs(*LAUNCHES)
def _launch(tr: ProgramTranslator, eqn: Any, *operands: Value) -> list[Value]:
    """An equation that JAX makes only as it lowers the program is not among those that ran, and is translated anew."""
    inputs, outputs = ([each.aval for each in side] for side in (eqn.invars, eqn.outvars))
    kernel = tr.launches.get(launches.launch_key(eqn.primitive, eqn.params, inputs))
    if kernel is None:
        site = launch_site(eqn.source_info.traceback, kernel_jaxprs(eqn.params)[0])
        kernel = launches.translate(
            launches.TracedLaunch(eqn.primitive.name, eqn.params, inputs, outputs, site, tr.mesh, tr.chip)
        )
    else:  # the launch has taken these for garbage itself
        empty = kernel.kernel.surroundings.empty_inputs
        operands = tuple(_filled(tr, each.type) if at in empty else each for at, each in enumerate(operands))
    types = [*map(avals.array_type, outputs)]
    return tr.emit("launch", operands, types, kernel=kernel, results=tuple(types), removable=True)
