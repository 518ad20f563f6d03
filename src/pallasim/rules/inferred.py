"""What the rules share that predict the TensorCore's compiler, Mosaic, whose source is no longer public."""

from collections.abc import Iterator

from pallasim.findings import Finding
from pallasim.ir import Kernel, Op


def tensorcore_ops(kernel: Kernel) -> Iterator[Op]:
    """In an order in which every value is defined before its use."""
    for program in kernel.programs:
        if program.core == "tensorcore":
            yield from program.body.walk()


def likely_refusal(op: Op, code: str, message: str, label: str, *, help: str, says: str, source: str) -> Finding:
    """`says` is the compiler's own wording, and `source` is where the rule was read."""
    return Finding(
        kind="illegal",
        code=code,
        message=message,
        locations=(op.site.labelled(label),),
        help=help,
        notes=(
            f'the TPU\'s compiler is expected to say "{says}"',
            f"this rule is inferred from {source}; a newer compiler may accept the kernel",
        ),
        severity="warning",
    )
