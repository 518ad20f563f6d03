"""Operations that only one generation of GPU has. JAX lowers several of them for any GPU, and `ptxas` then fails."""

from collections.abc import Iterator

from pallasim.chips import Chip
from pallasim.findings import Finding
from pallasim.ir import Kernel, Op, Value
from pallasim.ir.builder import positions_of

_HOPPER, _BLACKWELL = 9, 10
_OF_BLACKWELL = {
    "tcgen05_mma": "`tcgen05_mma`",
    "tcgen05_commit": "`tcgen05_commit_arrive`",
    "tmem_copy": "a copy to TMEM",
    "tmem_load": "a load from TMEM",
    "tmem_store": "a store to TMEM",
    "commit_tmem": "`commit_tmem`",
    "wait_load_tmem": "`wait_load_tmem`",
    "try_cancel": "cluster launch control",
}


def check(kernel: Kernel, chip: Chip) -> Iterator[Finding]:
    if kernel.target != "gpu":
        return
    for op in kernel.walk():
        if op.name == "wgmma" and chip.generation != _HOPPER:
            yield _lacks(op, chip, "`wgmma`", "Hopper", "use `plgpu.tcgen05_mma`, with the accumulator in TMEM")
        elif chip.generation < _BLACKWELL and (what := _of_blackwell(op)):
            yield _lacks(op, chip, what, "Blackwell", "simulate `b200`, or write this for Hopper, with `plgpu.wgmma`")


def _of_blackwell(op: Op) -> str | None:
    if op.name == "alloc":
        allocation = op.attributes["allocation"]
        return "TMEM" if allocation.type.space == "tmem" else None
    if op.attributes.get("leader_tracked"):
        return "a leader-tracked copy"
    if op.name in ("copy_in", "copy_out") and any(map(_is_gathered, op.named("source", "target"))):
        return "a copy that gathers or scatters rows"
    return _OF_BLACKWELL.get(op.name)


def _is_gathered(ref: Value) -> bool:
    op = ref.definition
    if op is None or op.signature.effect != "view":
        return False
    positions = positions_of(op) if op.name == "index" else []
    # With several arrays of indices it is an im2col copy, which Hopper has too.
    return sum(isinstance(each, Value) and bool(each.type.shape) for each in positions) == 1 or _is_gathered(
        op.operands[0]
    )


def _lacks(op: Op, chip: Chip, what: str, generation: str, help: str) -> Finding:
    return Finding(
        kind="illegal",
        code="wrong-gpu-generation",
        message=f"{what} needs a {generation} GPU, which {chip.name} is not",
        locations=(op.site.labelled(f"only on {generation}"),),
        help=help,
    )
