"""`inline_mgpu`: a body is replaced by its registered stand-in, or modelled from the synchronisation that it emits."""

import re
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import api_util, core
from jax._src import linear_util as lu
from jax._src.interpreters import mlir, partial_eval
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import func
from jax.experimental.mosaic import gpu as mgpu

from pallasim.frontend import avals
from pallasim.frontend.gpu.translator import GpuTranslator, translates
from pallasim.frontend.primitives.refs import resolve
from pallasim.frontend.translator import Unsupported
from pallasim.ir import RefType, Value, constant
from pallasim.stand_ins import stand_in_for

# The start of a PTX instruction or of an MLIR operation, and what it does here. A fence that only orders memory adds
# nothing to the barrier or semaphore that it goes with.
_FENCES = {
    r"fence\.proxy\.async$": ("commit_smem", "fence_gmem"),
    r"fence\.proxy\.async\.global$": ("fence_gmem",),
    r"fence\.proxy\.async\b.*\bshared\b": ("commit_smem",),
    r"(nvvm\.)?tcgen05\.wait\W+(ld|load)\b": ("wait_load_tmem",),
    r"(nvvm\.)?tcgen05\.wait\W+(st|store)\b": ("commit_tmem",),
    r"(nvvm\.)?tcgen05\.fence\W+before": ("order_tensor_core",),
    r"(nvvm\.)?tcgen05\.fence\W+after": ("follow_tensor_core",),
    r"nvvm\.fence\.proxy\.sync_restrict": ("commit_smem",),
    r"(nvvm\.)?wgmma\.fence|(nvvm\.)?bar\.warp\.sync|fence\.|membar|nanosleep": (),
}
_NAMED_BARRIER = re.compile(r"bar(?:rier)?(?:\.cta)?\.(sync|arrive)(?:\.aligned)?\s+(\$?\d+)(?:\s*,\s*(\$?\d+))?")
_ARITHMETIC = {"addi": "add", "subi": "sub", "muli": "mul", "divui": "div", "divsi": "div", "remui": "rem"}
_ARITHMETIC |= {"remsi": "rem", "shrui": "shift_right_logical", "shli": "shift_left", "andi": "and", "xori": "xor"}
_CASTS = ("arith.index_cast", "arith.index_castui", "arith.extui", "arith.extsi")
_WARPGROUP_LANES = 128


class _NotSynchronisation(Exception):
    pass


@translates("inline_mgpu")
def _inline_mgpu(tr: GpuTranslator, eqn: Any, *operands: Value) -> list[Value]:
    body, tree = eqn.params["mgpu_fn"], eqn.params["pytree_args"]
    count = tree.num_leaves
    transforms = eqn.params["pytree_ref_transforms"].unflatten(operands[count:])
    arguments = [resolve(tr, each, applied) for each, applied in zip(operands[:count], transforms, strict=True)]
    name = getattr(body, "__name__", "this body")
    if stand_in := stand_in_for(body):
        return _call_stand_in(tr, eqn, stand_in, arguments)
    try:
        if eqn.outvars or any(isinstance(each.type, RefType) or each.type.shape for each in arguments):
            raise _NotSynchronisation
        _Emitted(tr).translate(lambda *values: body(None, *tree.unflatten(values)), arguments)
    except Exception as error:  # such as a use of the launch context, which only a body that does more needs
        raise Unsupported(
            f"the `inline_mgpu` body `{name}`, which does more than synchronise",
            f'say what it computes, in plain JAX: `pallasim.register_inline_mgpu("{name}", function)`',
        ) from error
    return []


def _call_stand_in(tr: GpuTranslator, eqn: Any, stand_in: Any, arguments: list[Value]) -> list[Value]:
    types = [
        atom.aval.update(inner_aval=core.ShapedArray(each.type.shape, each.type.dtype))
        if avals.is_ref(atom.aval) and each.type.holds == "data" and not hasattr(atom.aval, "refs")  # type: ignore[union-attr]
        else atom.aval
        for atom, each in zip(eqn.invars, arguments, strict=False)
    ]

    def flat(*values: Any) -> list[Any]:
        return jax.tree.leaves(stand_in(*eqn.params["pytree_args"].unflatten(values)))

    wrapped = lu.wrap_init(flat, debug_info=api_util.debug_info("stand-in", flat, types, {}).with_unknown_names())
    expected = [avals.array_type(var.aval) for var in eqn.outvars]
    try:
        jaxpr, made, consts = partial_eval.trace_to_jaxpr_dynamic(wrapped, types)
    except Exception as error:
        raise Unsupported(
            "this `inline_mgpu` body, whose stand-in fails", f"{type(error).__name__}: {error}"
        ) from error
    if (results := [*map(avals.array_type, made)]) != expected:
        help = f"return ({', '.join(map(str, expected))}) from the stand-in, not ({', '.join(map(str, results))})"
        raise Unsupported("this `inline_mgpu` body, whose stand-in returns other types", help)
    return tr.call(jaxpr, *map(tr.constant, consts, jaxpr.constvars), *arguments)


class _Emitted:
    """Runs a body on placeholders, in a module of its own, and translates the operations that it leaves there."""

    def __init__(self, tr: GpuTranslator) -> None:
        self.tr = tr
        self.values: dict[Any, Value] = {}

    def translate(self, body: Any, arguments: Sequence[Value]) -> None:
        module = ir.Module.create()
        for part, number in (("major", self.tr.chip.generation), ("minor", 0)):
            module.operation.attributes[f"mosaic_gpu.arch_{part}"] = mlir.i32_attr(number)
        types = [mgpu.utils.dtype_to_ir_type(each.type.dtype) for each in arguments]
        with ir.InsertionPoint(module.body):
            block = func.FuncOp("body", ir.FunctionType.get(types, [])).body.blocks.append(*types)
        self.values = dict(zip(block.arguments, arguments, strict=True))
        with ir.InsertionPoint(block):
            signs = [mgpu.utils.is_signed(each.type.dtype) for each in arguments]
            body(*(mgpu.FragmentedArray.splat(v, (), is_signed=s) for v, s in zip(block.arguments, signs, strict=True)))
        for op in block.operations:
            self._operation(op.operation)

    def _operation(self, op: Any) -> None:
        """An integer that differs between lanes, such as a thread's index, is left unknown."""
        tr, operands = self.tr, [self.values.get(operand) for operand in op.operands]
        dialect, _, name = op.name.partition(".")
        if op.name in ("arith.constant", "llvm.mlir.constant"):
            self.values[op.result] = constant(ir.IntegerAttr(op.attributes["value"]).value)
        elif op.name in _CASTS and operands[0]:
            self.values[op.result] = tr.convert(operands[0], constant(0).type.dtype)
        elif dialect == "arith" and name in _ARITHMETIC and all(operands):
            self.values[op.result] = tr.arithmetic(_ARITHMETIC[name], *filter(None, operands))
        elif op.name == "llvm.inline_asm" and all(str(result.type) == "!llvm.void" for result in op.results):
            for instruction in filter(None, map(str.strip, op.attributes["asm_string"].value.split(";"))):
                self._instruction(instruction, operands)
        elif op.name in ("nvvm.barrier", "nvvm.barrier.arrive"):
            self._barrier(op.name == "nvvm.barrier", *(operands or [constant(0)]))
        elif op.name == "nvvm.fence.proxy":
            self._instruction(re.sub(r".*<(.*)>", r"fence.proxy.\1", str(op.attributes["kind"])), [])
        elif op.name == "gpu.barrier":
            self._barrier(True, constant(0))
        elif not (dialect == "arith" or op.name in ("gpu.thread_id", "gpu.block_dim", "nvvm.shfl.sync")):
            self._instruction(f"{op.name} {re.sub(r'^.*?[<=] *(?=(load|store|before|after))', '', str(op))}", [])

    def _instruction(self, text: str, operands: list[Value | None]) -> None:
        if guarded := re.match(r"@\$(\d+)\s+", text):
            if (predicate := operands[int(guarded[1])]) is None:
                raise _NotSynchronisation(text)
            with self.tr.when(predicate):
                return self._instruction(text[guarded.end() :], operands)
        if match := _NAMED_BARRIER.fullmatch(text):
            given = [
                operands[int(each[1:])] if "$" in each else constant(int(each)) for each in match.groups()[1:] if each
            ]
            self._barrier(match[1] == "sync", *given)
            return
        for pattern, names in _FENCES.items():
            if re.match(pattern, text):
                for name in names:
                    self.tr.emit(name)
                return
        raise _NotSynchronisation(text)

    def _barrier(self, waits: bool, number: Value | None, *lanes: Value | None) -> None:
        [count] = lanes or [constant(self.tr.threads * _WARPGROUP_LANES)]
        if count is None or (number is None and count.constant != _WARPGROUP_LANES):
            raise _NotSynchronisation
        if number is not None:
            self.tr.emit("named_barrier", [number, count], waits=waits)
        elif not self.tr.auto_barriers:  # it is `warpgroup_barrier`
            self.tr.emit("lanes_meet")
