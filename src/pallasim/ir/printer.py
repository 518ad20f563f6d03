"""The IR as text, for people who work on pallasim."""

from collections.abc import Iterable, Iterator

from pallasim.ir.kernel import Kernel
from pallasim.ir.nodes import Block, Value
from pallasim.ir.types import Allocation


def format_kernel(kernel: Kernel) -> str:
    numbers: dict[Value, int] = {}

    def use(value: Value | None) -> str:
        if value is None:
            return "_"
        if value.constant is not None:
            return f"<{value.type}>" if value.type.shape else str(value.constant)
        return f"%{numbers.setdefault(value, len(numbers))}"

    def define(values: Iterable[Value]) -> str:
        return ", ".join(f"{use(value)}: {value.type}" for value in values)

    def attribute(value: object) -> str:
        return value.name if isinstance(value, Allocation) else "<function>" if callable(value) else str(value)

    def lines(block: Block, indent: str) -> Iterator[str]:
        yield f"{indent}^({define(block.arguments)})"
        for op in block.ops:
            results = f"{define(op.results)} = " if op.results else ""
            parts = [*map(use, op.operands), *(f"{key}={attribute(value)}" for key, value in op.attributes.items())]
            yield f"{indent}  {results}{op.name}({', '.join(parts)})  # line {op.site.line}"
            for region in op.regions:
                yield from lines(region, indent + "    ")
        if block.results:
            yield f"{indent}  yield {', '.join(map(use, block.results))}"

    return "\n".join(
        line
        for program in kernel.programs
        for line in [f"{kernel.name} on {program.core}{list(program.shape)}", *lines(program.body, "")]
    )
