"""Loads and stores that a SparseCore cannot do. This mirrors JAX's sc_lowering.py, test by test and in its order."""

from collections.abc import Iterator

from pallasim.chips import Chip
from pallasim.findings import Finding
from pallasim.ir import Kernel, Op
from pallasim.ir.dialects.sparsecore import DirectAccess
from pallasim.rules.sparsecore_fixes import Fixes


def check(kernel: Kernel, chip: Chip) -> Iterator[Finding]:
    if chip.sparse_core is None:
        return
    whole_registers = not kernel.options.get("needs_layout_passes", True)
    for program in kernel.programs:
        for op in program.body.walk():
            if access := op.attributes.get("written_as"):
                fixes = Fixes(op, access, chip.sparse_core.lanes, program.core)
                if fault := _fault(op, access, fixes, whole_registers):
                    yield _finding(op, access, fixes, *fault)


def _fault(op: Op, access: DirectAccess, fixes: Fixes, whole_registers: bool) -> tuple[str, str, str] | None:
    """The code, the message and the fix."""
    shape, dtype = op.operands[0].type.shape, op.operands[0].type.dtype.name
    verb, noun = ("store to", "store") if access.stores else ("load from", "load")
    if access.form == "indexed":
        if access.reachable:
            return None
        message = f"a {'scatter' if access.stores else 'gather'} of lanes cannot {verb} {access.space}, only VMEM"
        return "sc-gather-from-hbm", message, fixes.indexed_outside_vmem()
    if not access.reachable:
        return "sc-no-direct-access", f"a {fixes.core} cannot {verb} {access.space} directly", fixes.copy_instead()
    sliced = next((axis for axis, size in enumerate(access.sizes) if size not in (0, 1)), len(access.sizes))
    if 0 in access.sizes[sliced:]:
        message = f"this {noun} has an integer index after a slice, so its elements are not adjacent"
        return "sc-index-after-slice", message, fixes.gather_instead()
    if stride := next((each for each in access.strides if each != 1), None):
        return "sc-strided-access", f"this {noun} has a stride of {stride}, and must have 1", fixes.gather_instead()
    if shape and access.space == "SMEM":
        code = "sc-array-store-to-smem" if access.stores else "sc-array-load-from-smem"
        return (
            code,
            f"a SparseCore can {noun} only scalars in SMEM, and this is an array of shape {shape}",
            fixes.scalars(),
        )
    if not shape and access.space != "SMEM":
        message = f"a SparseCore can {noun} a scalar only in SMEM, and `{fixes.name}` is in {access.space}"
        return f"sc-scalar-{noun}", message, fixes.one_lane()
    if not shape and access.form == "masked":
        return "sc-masked-scalar", f"a scalar {noun} cannot have a mask", fixes.branch_instead()
    if not shape and access.form == "atomic":
        return "sc-atomic-scalar-add", "a SparseCore has no atomic add for a scalar", fixes.plain_add()
    if shape and whole_registers and shape not in fixes.register_shapes:
        message = f"this {noun} has shape {shape}, and a register of {dtype} has "
        return "sc-vector-shape", message + " or ".join(map(str, fixes.register_shapes)), fixes.by_register()
    return None


def _finding(op: Op, access: DirectAccess, fixes: Fixes, code: str, message: str, help: str) -> Finding:
    type = op.operands[0].type
    what = f"{type.dtype.name}{list(type.shape)}" if type.shape else f"one {type.dtype.name}"
    doing = f"stores {what} to" if access.stores else f"loads {what} from"
    label = f"{doing} `{fixes.name}`, of shape {fixes.shape}, in {access.space}"
    return Finding(kind="illegal", code=code, message=message, locations=(op.site.labelled(label),), help=help)
