"""What a processor offers to generated code."""

from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Processor:
    name: str
    features: str  # as LLVM lists them, such as "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def lanes(self) -> int:
        """Of float32 in a register."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @property
    def registers(self) -> int:
        return 16 if self.has("sse2") and not self.has("avx512f") else 32


@cache
def host() -> Processor:
    """Loads LLVM."""
    import llvmlite.binding as llvm

    return Processor(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
