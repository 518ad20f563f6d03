"""Checks that need no run. Each module is one family of rules."""

from pallasim.chips import Chip
from pallasim.findings import Finding, FindingSet
from pallasim.ir import Kernel
from pallasim.rules import capacity

_RULES = (capacity.check,)


def check_kernel(kernel: Kernel, chip: Chip, refused: bool = False) -> list[Finding]:
    """Rules that mirror JAX's lowering speak only when it has `refused` the kernel."""
    return list(FindingSet(finding for rule in _RULES for finding in rule(kernel, chip)))
