"""What translating for a TPU needs beyond other targets: its memories and their tiles, and other cores' addresses."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
from jax._src import core, state
from jax.experimental.pallas import tpu as pltpu

from pallasim.dtypes import FLOAT32, INT32, bit_width
from pallasim.frontend import avals
from pallasim.frontend.tpu_annotations import check_annotations
from pallasim.frontend.tpu_unions import Union, guard_members
from pallasim.frontend.translator import Translator, as_value
from pallasim.ir import Allocation, Block, HandleType, RefType, Value, constant
from pallasim.ir.simplify import simplify

# An address in an MXU's accumulators is a register's worth of results: four rows.
_ROWS_PER_ADDRESS = 4


class TpuTranslator(Translator):
    def __init__(self, *arguments: Any, meshes: Mapping[str, Any], fixed: dict[Any, Allocation]) -> None:
        """`meshes` has the mesh of each kind of core in the launch. Its programs share `fixed`."""
        super().__init__(*arguments)
        self.meshes = meshes
        self._fixed = fixed
        self._members: dict[Value, list[Value]] = {}  # of each `RefUnion`
        self._annotates = False

    def allocation(self, name: str, aval: Any, default_space: str | None = None) -> Allocation:
        if hasattr(aval, "refs"):
            return self._union(name or "union", aval)
        type = avals.ref_type(aval, default_space or ("smem" if self.core_kind == "scalar_subcore" else "vmem"))
        return Allocation(name, type, self.site, self._tile(type))

    def _union(self, name: str, aval: Any) -> Allocation:
        groups = [jax.tree.flatten_with_path(group)[0] for group in aval.refs]
        union = Union(
            [
                [self.allocation(f"{name}[{number}]{jax.tree_util.keystr(path)}", member) for path, member in group]
                for number, group in enumerate(groups)
            ]
        )
        union.share_memory()
        return Allocation(name, replace(union.members[0].type, shape=(0,)), self.site, details=union)

    def alloc(self, allocation: Allocation) -> Value:
        if not isinstance(allocation.details, Union):
            return super().alloc(allocation)
        union = Value(allocation.type, roots=frozenset([allocation]))
        self._members[union] = [*map(self.alloc, allocation.details.members)]
        return union

    def finish(self) -> Block:
        """The program, with the checks that its unions and annotations need."""
        if self._members or self._annotates:
            simplify(self.block)  # so that a load which never happens is not checked
        if self._members:
            guard_members(self.block, self._members)
        if self._annotates:
            check_annotations(self.block)
        return self.block

    def fixed_allocation(self, name: str, aval: Any) -> Allocation:
        """For what the hardware has one of, however often a kernel asks for it."""
        type = self.allocation(name, aval).type
        return self._fixed.setdefault((name, type), Allocation(name, type, self.site))

    def _tile(self, type: RefType) -> tuple[int, ...]:
        """The smallest tile that the compiler can choose, as `infer_tiling` in JAX's tpu_info.py has it."""
        if type.holds != "data" or type.space not in ("hbm", "vmem", "vmem_shared") or not type.shape:
            return ()
        packing = max(32 // bit_width(type.dtype), 1)
        if self.chip.sparse_core and self.options.get("use_tc_tiling_on_sc") is False:
            return (self.chip.sparse_core.lanes * packing,)
        if len(type.shape) == 1:
            return (self.chip.lanes * packing,)
        rows = packing
        while rows < min(type.shape[-2], self.chip.sublanes):
            rows *= 2
        return rows, self.chip.lanes

    def transform(self, ref: Value, transform: Any) -> Value:
        match type(transform).__name__:
            case "AccessAssumptionTransform":
                promised = transform.assumption
                if not (promised.no_store or promised.no_hazard_no_deps):
                    return ref
                self._annotates = True
                return self.value(
                    "annotate", [ref], ref.type, no_store=promised.no_store, no_deps=promised.no_hazard_no_deps
                )
            case "ExtractAliasedRef":
                return self._members[ref][transform.idx]
            case "MemorySpaceCastTransform":
                assert isinstance(ref.type, RefType)
                space, _ = avals.space_of(transform.memory_space, ref.type.space)
                return self.value("reshape_ref", [ref], replace(ref.type, space=space))
            case "SharedMemRefSliceTransform":
                return own_slice(self, ref)
        return super().transform(ref, transform)

    def accumulator_at(self, mxu: int, address: int, rows: int, floating: bool) -> Value:
        info = pltpu.get_tpu_info()
        shape = (info.num_accumulators * info.num_sublanes, info.mxu_column_size)
        aval = state.AbstractRef(core.ShapedArray(shape, FLOAT32 if floating else INT32))
        allocation = self.fixed_allocation(f"the accumulators of MXU {mxu}", aval)
        allocation.type = replace(allocation.type, space="accumulator")
        return self.index(self.alloc(allocation), [(constant(address * _ROWS_PER_ADDRESS), constant(rows), 1)])

    def peer(self, semaphore: Value, device: Any, id_type: Any, core_index: Any = None) -> Value | None:
        """The core that holds the semaphore of a copy or a signal, unless that is the running one."""
        assert isinstance(semaphore.type, RefType)
        kind = semaphore.type.owner or self.core_kind
        if device is None and core_index is None and kind == self.core_kind:
            return None
        logical = id_type.name == "LOGICAL" and not isinstance(device, dict)
        indices = [core_index, None]
        if isinstance(device, dict):
            given = self._by_axis(device)
            core_axes = [name for name in given if name not in self.mesh.names]
            for position, name in enumerate(self.meshes[kind].shape if kind in self.meshes else core_axes):
                indices[position] = given.get(name, indices[position])
            leaves = not given.keys().isdisjoint(self.mesh.names)
            device = [given.get(name) or self.device_index(name) for name in self.mesh.names] if leaves else None
        operands = [None if index is None else as_value(index) for index in (*indices, *jax.tree.leaves(device))]
        return self.value("peer", operands, HandleType("core"), kind=kind, logical=logical)

    def _by_axis(self, device: dict[Any, Any]) -> dict[Any, Value]:
        """A key can be a tuple of axes, whose index counts through all of them and wraps as in JAX's lowering."""
        sizes = dict(zip(self.mesh.names, self.mesh.shape, strict=True))
        given = {}
        for key, index in device.items():
            key = key[0] if isinstance(key, tuple) and len(key) == 1 else key
            if not isinstance(key, tuple) or key[0] not in sizes:
                given[key] = as_value(index)
                continue
            self.emit("joint_index", [as_value(index)], axes=key, size=math.prod(sizes[each] for each in key))
            for position, name in enumerate(key):
                inner, size = math.prod(sizes[each] for each in key[position + 1 :]), sizes[name]
                if inner.bit_count() == 1:
                    part = self.arithmetic("shift_right_arithmetic", as_value(index), inner.bit_length() - 1)
                else:
                    part = self.arithmetic("div", as_value(index), inner)
                wraps = size.bit_count() == 1
                given[name] = self.arithmetic("and", part, size - 1) if wraps else self.arithmetic("rem", part, size)
        return given


def own_slice(tr: TpuTranslator, shared: Value) -> Value:
    """The part of shared VMEM that lies in the running subcore's own: the last dimension is dealt out in order."""
    assert tr.chip.sparse_core is not None
    *leading, last = shared.type.shape
    size = last // tr.chip.sparse_core.subcores
    start = tr.arithmetic("mul", tr.axes[tr.meshes["vector_subcore"].subcore_axis_name], size)
    part = tr.index(shared, [*((constant(0), constant(each), 1) for each in leading), (start, constant(size), 1)])
    assert isinstance(part.type, RefType)
    return tr.value("reshape_ref", [part], replace(part.type, space="vmem"))
