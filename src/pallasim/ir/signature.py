"""What the passes need to know of an operation, apart from its meaning."""

from dataclasses import dataclass
from typing import Literal

Effect = Literal[
    "elementwise",  # pure; operands broadcast against each other as in NumPy
    "pure",
    "view",  # makes a ref from refs and touches no memory
    "read",  # a synchronous read; it can race, so it stays even when its value is unused
    "effect",
]


@dataclass(frozen=True)
class Signature:
    operands: str = ""  # names; the last may start with * and take the rest
    effect: Effect = "effect"
    writes: tuple[str, ...] = ()  # the refs whose memory it may change
    addresses: tuple[str, ...] = ()  # the operands that say where it acts
    # Garbage must not decide an operand of an operation that is not pure, unless it is among the `data`. The operation
    # then also takes their marks, as the tuple `garbage`.
    data: tuple[str, ...] = ()
    gives_garbage: bool = False  # whether it gives the marks of its results after them
    ignores_garbage: bool = False  # whether it only looks on
    # A target's operation may have one region. As a "loop" it runs for each tuple that the operation yields, and
    # carries the operands named `*carried`. As a "function" it is handed to the operation, to call with a thread.
    region: Literal["loop", "function"] | None = None

    def span(self, name: str) -> slice:
        names = self.operands.split()
        if f"*{name}" in names:
            return slice(len(names) - 1, None)
        position = names.index(name)
        return slice(position, position + 1)

    def accepts(self, count: int) -> bool:
        names = self.operands.split()
        return count >= len(names) - 1 if "*" in self.operands else count == len(names)

    @property
    def removable(self) -> bool:
        return self.effect in ("elementwise", "pure", "view")
