"""Copies and vector accesses that do not line up with the tiles of their buffer.

The last two dimensions of a buffer are stored in tiles. The compiler chooses their height, so these rules ask only
for the least that any choice would. Buffers of one dimension have tiles that no source pins down, and copies of them
are left alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from pallasim.chips import Chip
from pallasim.dtypes import bit_width
from pallasim.findings import Finding
from pallasim.ir import Allocation, Kernel, Op, RefType, Value, constant
from pallasim.ir.builder import positions_of
from pallasim.rules.inferred import likely_refusal, tensorcore_ops
from pallasim.rules.multiples import Multiples


@dataclass(frozen=True)
class _Cut:
    """An index or a slice along a tiled dimension of a buffer."""

    op: Op
    buffer: Allocation
    axis: int  # of the buffer: -1 or -2
    start: Value
    size: Value

    @property
    def dimension(self) -> str:
        return f"the {'last' if self.axis == -1 else 'second-to-last'} dimension of `{self.buffer.name}`"

    @property
    def step(self) -> int:
        """What the start must be a multiple of."""
        tile, type = self.buffer.tile, self.buffer.type
        if self.axis == -1:
            return tile[-1]
        # Rows lie one after another when they are no wider than a tile, and a single row can always be addressed.
        # Narrow types pack several rows into a word.
        if type.shape[-1] <= tile[-1] or self.size.constant == 1:
            return max(32 // bit_width(type.dtype), 1)
        return tile[-2]


def check(kernel: Kernel, chip: Chip) -> Iterator[Finding]:
    multiples = Multiples(tensorcore_ops(kernel))
    for op in tensorcore_ops(kernel):
        if op.name == "dma_start" and {_space(ref) for ref in op.named("source", "target")} <= {"hbm", "vmem"}:
            for ref in op.named("source", "target"):
                for cut in _cuts(ref):
                    yield from _check_copy(op, cut, multiples)
        elif op.name in ("load", "store") and _space(ref := op.operands[0]) == "vmem" and ref.type.shape:
            for cut in _cuts(ref):
                start = multiples[cut.start]
                if cut.op is ref.definition and start.dynamic and not start.is_multiple_of(cut.step):
                    yield _unprovable(op, cut)


def _space(ref: Value) -> str:
    assert isinstance(ref.type, RefType)
    return ref.type.space


def _cuts(ref: Value) -> Iterator[_Cut]:
    """Nothing for a view whose tiles are uncertain: one that is reshaped, strided, gathered or squeezed."""
    steps: list[Op] = []
    while ref.definition and ref.definition.name == "index":
        steps.append(ref.definition)
        ref = ref.definition.operands[0]
    if not steps or (ref.definition and ref.definition.name not in ("alloc", "window_move")) or len(ref.roots) != 1:
        return
    [buffer] = ref.roots
    if not buffer.tile or (buffer.details and any(buffer.details.squeezed[-2:])):
        return
    for op in reversed(steps):
        if any(stride not in (None, 1) for stride in op.attributes["strides"]):
            return
        if any(operand.type.shape for operand in op.operands[1:]):
            return
        shape, squeezed = op.operands[0].type.shape, False
        for axis, position in enumerate(positions_of(op), -len(shape)):
            if axis >= -len(buffer.tile):
                start, size = position[:2] if isinstance(position, tuple) else (position, constant(1))
                squeezed |= not isinstance(position, tuple)
                if shape[axis] != 1 and (size.constant is None or size.constant != shape[axis]):
                    yield _Cut(op, buffer, axis, start, size)
        if squeezed:
            return


def _check_copy(copy: Op, cut: _Cut, multiples: Multiples) -> Iterator[Finding]:
    if len(cut.buffer.tile) < 2:
        return
    step, rows = cut.step, cut.size.constant
    if cut.axis == -2 and rows and step % rows == 0:
        # The compiler can give a buffer lower tiles, as it does for a pipeline of small blocks.
        step = max(rows, 32 // bit_width(cut.buffer.type.dtype))
    if not multiples[cut.start].is_multiple_of(step):
        yield _unaligned(copy, cut, step, "start", cut.start, "Offsets")
    elif not multiples[cut.size].is_multiple_of(step):
        yield _unaligned(copy, cut, step, "size", cut.size, "Slice sizes")


def _unaligned(copy: Op, cut: _Cut, step: int, part: str, value: Value, subject: str) -> Finding:
    if value.constant is None:
        label, help = f"its {part} is not provably a multiple of {step}", _promise(part, step)
    else:
        label = f"its {part} is {value.constant}, not a multiple of {step}"
        help = "copy whole tiles and slice the value after loading it, or move this dimension in front of the last two"
    return likely_refusal(
        copy,
        "unaligned-slice",
        f"this copy does not cover whole tiles along {cut.dimension}",
        label,
        help=help,
        says=f"{subject} along tiled dimensions must be aligned to tiles",
        source="`MemRefSliceOp` in JAX's jaxlib/mosaic/dialect/tpu/tpu_ops.cc",
    )


def _unprovable(access: Op, cut: _Cut) -> Finding:
    number = len(cut.buffer.type.shape) + cut.axis
    return likely_refusal(
        access,
        "unprovable-alignment",
        f"a dynamic index along {cut.dimension} is not provably a multiple of {cut.step}",
        f"this {access.name} has to start on a tile",
        help=_promise("index", cut.step),
        says=f"cannot statically prove that index in dimension {number} is a multiple of {cut.step}",
        source="XLA's error E2003 and Mosaic's infer_vector_layout.cc",
    )


def _promise(part: str, step: int) -> str:
    return f"compute the {part} as `i * {step}`, or promise it with `pl.multiple_of({part}, {step})` if that is true"
