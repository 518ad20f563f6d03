"""What the passes need to know of an operation, apart from its meaning."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Literal

from pallasim.garbage.roles import ADDRESS

Effect = Literal[
    "elementwise",  # pure; operands broadcast against each other as in NumPy
    "pure",
    "view",  # makes a ref from refs and touches no memory
    "read",  # a synchronous read; it can race, so it stays even when its value is unused
    "effect",
]
Flag = Any  # an attribute that JAX passes on as the user gave it. Only its truth counts


@dataclass(frozen=True, eq=False)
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
    _: KW_ONLY
    roles: Mapping[str, str] = field(default_factory=dict)  # what garbage in an operand decides, if not an address
    # The type of each attribute that it must have, and of each that it may have.
    attributes: Mapping[str, Any] = field(default_factory=dict)
    optional: Mapping[str, Any] = field(default_factory=dict)

    def span(self, name: str) -> slice:
        names = self.operands.split()
        if f"*{name}" in names:
            return slice(len(names) - 1, None)
        position = names.index(name)
        return slice(position, position + 1)

    def accepts(self, count: int) -> bool:
        names = self.operands.split()
        return count >= len(names) - 1 if "*" in self.operands else count == len(names)

    def role(self, position: int) -> str | None:
        """What garbage in this operand decides, where findings have a word for it."""
        names = self.operands.replace("*", "").split()
        name = names[min(position, len(names) - 1)]
        return self.roles.get(name, ADDRESS if name in self.addresses or self.effect == "view" else None)

    @cached_property
    def attribute_types(self) -> dict[str, Any]:
        types = {**self.attributes, **self.optional}
        if self.effect == "elementwise":  # the result's shape as the user wrote it, before a broadcast was postponed
            types["written_for"] = tuple[int, ...]
        if self.data:  # how many marks follow the operands
            types["garbage"] = int
        return types

    @property
    def removable(self) -> bool:
        return self.effect in ("elementwise", "pure", "view")
