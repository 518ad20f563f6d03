"""What to write instead of a load or store that a SparseCore cannot do. Each fix changes no other element."""

import ast

from pallasim.findings import Location
from pallasim.ir import Op
from pallasim.ir.dialects.sparsecore import DirectAccess
from pallasim.ir.spelling import expression_at

_INDEX_NAMES = "ijklmnop"


def _subscript_at(site: Location) -> ast.Subscript | None:
    node = expression_at(site)
    return node if isinstance(node, ast.Subscript) else None


def _spelled_starts(subscript: ast.Subscript | None, rank: int) -> list[str]:
    """Where each index or slice starts, in the kernel's own words, or else as `i`, `j` and so on."""
    parts = [] if not subscript else getattr(subscript.slice, "elts", [subscript.slice])
    if len(parts) != rank or any(isinstance(part, ast.Starred) for part in parts):
        return [_INDEX_NAMES[axis % len(_INDEX_NAMES)] for axis in range(rank)]
    return [ast.unparse(part.args[0] if _is_slice(part) else part) for part in parts]


def _is_slice(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in ("pl.ds", "pl.dslice") and bool(node.args)


class Fixes:
    def __init__(self, op: Op, access: DirectAccess, lanes: int, core: str) -> None:
        ref = op.operands[0]
        self.core = core.replace("_", " ")
        self._access = access
        self._lanes = lanes
        self._dtype = ref.type.dtype
        self._shape = ref.type.shape
        packing = max(4 // self._dtype.itemsize, 1)
        self._width = lanes * packing
        self.register_shapes = [(self._width,), (packing, lanes)] if packing > 1 else [(lanes,)]
        subscript = _subscript_at(op.site)
        spelled = _spelled_starts(subscript, len(access.starts))
        self._starts = [
            word if start is None else str(start) for word, start in zip(spelled, access.starts, strict=True)
        ]
        # JAX applies `view[...]` to the subscript that made the view, whose ref the source does not name.
        if subscript and ast.unparse(subscript.slice) not in ("...", "()"):
            self.name = self._ref = ast.unparse(subscript.value)
            self.shape = access.indexed_shape
        else:
            root = min(ref.roots, key=lambda each: each.name)
            self.name, self.shape = root.name, root.type.shape
            self._ref = self.name if self.shape == access.indexed_shape else "view"

    def copy_instead(self) -> str:
        own = "SMEM" if self.core == "scalar subcore" or not self._shape else "VMEM"
        if self._access.stores:
            return f"store to a scratch buffer in {own}, then copy that to the same elements with `pltpu.sync_copy`"
        return f"copy those elements to a scratch buffer in {own} with `pltpu.sync_copy`, and load from that"

    def indexed_outside_vmem(self) -> str:
        if self._access.space not in ("HBM", "VMEM_SHARED"):
            return f"keep `{self.name}` in the subcore's VMEM"
        sides = ["rows", f"{self.name}.at[indices]"]
        source, target = sides if self._access.stores else reversed(sides)
        return f"use an indirect copy, `pltpu.sync_copy({source}, {target})`, with `rows` in VMEM"

    def scalars(self) -> str:
        doing = "store each element" if self._access.stores else "load each element"
        loop = f"{doing} with an integer index for every dimension, in a `pl.loop`"
        return loop if self.core == "scalar subcore" else f"{loop}; or keep `{self.name}` in VMEM to use it as vectors"

    def gather_instead(self) -> str:
        access, lanes = self._access, f"jnp.arange({self._lanes})"
        if access.space == "SMEM":
            return self.scalars()
        sliced = [axis for axis, size in enumerate(access.sizes) if size not in (0, 1)]
        if self._dtype.name not in ("int32", "float32") or len(sliced) != 1:
            return f"lay `{self.name}` out so that the elements of one access are adjacent along its last dimension"
        indices = [f"jnp.full({self._lanes}, {start})" for start in self._starts]
        [axis] = sliced
        start, stride = self._starts[axis], access.strides[axis]
        indices[axis] = (
            ("" if start == "0" else f"{start} + " if start.isalnum() else f"({start}) + ")
            + ("" if stride == 1 else f"{stride} * ")
            + lanes
        )
        size = access.sizes[axis]
        mask = f", mask={lanes} < {size}" if size is not None and size < self._lanes else ""
        repeat = f", {self._lanes} elements at a time" if size is None or size > self._lanes else ""
        return f"use `{self._indexed(indices, mask)}`{repeat}"

    def _indexed(self, indices: list[str], mask: str) -> str:
        arguments = f"{self._ref}, [{', '.join(indices)}]"
        if not self._access.stores:
            return f"plsc.load_gather({arguments}{mask})"
        return f"plsc.{'addupdate' if self._access.form == 'atomic' else 'store'}_scatter({arguments}, value{mask})"

    def one_lane(self) -> str:
        access, width = self._access, self._width
        size = access.indexed_shape[-1] if access.indexed_shape else 1
        in_smem = f"keep `{self.name}` in SMEM if it is only used as scalars"
        if self.core == "scalar subcore" or access.space != "VMEM" or not access.indexed_shape:
            return in_smem
        index = access.starts[-1]
        if index is None or size is None or size < width or access.form != "plain":
            return f"{self._any_lane()}; or {in_smem}"
        start = min(index // width * width, size - width)
        vector = f"{self._ref}[{', '.join([*self._starts[:-1], f'pl.ds({start}, {width})'])}]"
        if not access.stores:
            return f"load the vector that holds it and take one lane: `{vector}[{index - start}]`; or {in_smem}"
        blend = f"jnp.where(jnp.arange({width}) == {index - start}, value, {vector})"
        return f"replace one lane and keep its neighbours: `{vector} = {blend}`; or {in_smem}"

    def _any_lane(self) -> str:
        """A vector that starts at the element could leave the buffer, but a gather or a scatter of it cannot."""
        if self._dtype.name not in ("int32", "float32"):
            return "load a whole vector that lies inside the buffer, and pick or replace one lane with `jnp.where`"
        indices = [f"jnp.full({self._lanes}, {start})" for start in self._starts]
        guard = "under `pl.when(mask)`, " if self._access.form == "masked" else ""
        if not self._access.stores:
            return f"{guard}gather it and take one lane: `{self._indexed(indices, '')}[0]`"
        scatter = self._indexed(indices, f", mask=jnp.arange({self._lanes}) == 0")
        return f"{guard}scatter one lane: `{scatter.replace(', value,', f', jnp.full({self._lanes}, value),')}`"

    def branch_instead(self) -> str:
        if self._access.stores:
            return "store without a mask, under `pl.when(mask)`; clamping the index would overwrite another element"
        return "load without a mask, in `lax.cond` if the index can be out of range"

    def plain_add(self) -> str:
        element = f"{self._ref}[{', '.join(self._starts) or '...'}]"
        return f"write `{element} += value`, since SMEM is the subcore's own; across subcores, use `plsc.fetch_and_add`"

    def by_register(self) -> str:
        width = self._width
        if self._shape[-1] == width and set(self._shape[:-1]) == {1}:
            return "index the leading dimensions with integers, not with slices of length 1"
        if self._shape[-1] is not None and self._shape[-1] < width:
            return f"access a whole register of {width} elements, and keep the extra lanes as they are with `jnp.where`"
        return f"loop over the buffer with `pl.ds(i, {width})` last and integers before it"
