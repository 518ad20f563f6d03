"""Python source for views, loads and stores. An access in range to a buffer without garbage costs one test."""

from pallasim.codegen.source import Source, from_numpy
from pallasim.ir import Op, Value
from pallasim.ir.builder import positions_of
from pallasim.machine import steps


def key_of(source: Source, op: Op) -> tuple[list[str], list[str] | None]:
    """The parts of an `index` operation's key, and the tests that show it in range, if there are such."""
    parts: list[str] = []
    tests: list[str] | None = []
    for position, size in zip(positions_of(op), op.operands[0].type.shape, strict=False):
        if isinstance(position, Value):
            first, extent = position, None if position.type.shape else 1
            parts.append(source.name(first))
        else:
            first, count, stride = position
            start, step = source.name(first), "" if stride == 1 else f", {stride}"
            extent = None if count.constant is None else max(0, (count.constant - 1) * stride + 1)
            length = source.name(count) if stride == 1 else f"({source.name(count)} - 1) * {stride} + 1"
            parts.append(f"slice({start}, {start} + {length if extent is None else extent}{step})")
            if first.constant is not None and extent is not None:
                parts[-1] = source.object(source.evaluate(parts[-1]))
        if tests is None or size is None or extent is None:
            tests = None
        elif first.constant is None:
            tests.append(f"0 <= {source.name(first)} <= {size - extent}")
        elif not 0 <= first.constant <= size - extent:
            tests = None
    return parts, tests


def view(source: Source, op: Op) -> str:
    ref = source.name(op.operands[0])
    if op.name == "index":
        parts, tests = key_of(source, op)
        key = f"({', '.join(parts)}, ...)"
        if tests is None:
            return f"{ref}.checked({key})"
        return f"({ref}.index if {' and '.join(tests)} else {ref}.checked)({key})" if tests else f"{ref}.index({key})"
    if op.name == "choose_ref":
        return f"({source.names(op.operands[1:])})[min(max({ref}, 0), {len(op.operands) - 2})]"
    if op.name == "mask_ref":
        return f"{ref}.derive({source.object(steps.Mask)}({source.as_numpy(op.operands[1])}))"
    result = op.result.type
    step = {
        "reshape_ref": lambda: steps.Reshape(result.shape),
        "pad_ref": lambda: steps.Pad(result.shape),
        "transpose_ref": lambda: steps.Transpose(op.attributes["permutation"]),
        "bitcast_ref": lambda: steps.Bitcast(result.dtype, op.attributes["axis"]),
    }[op.name]()
    return f"{ref}.derive({source.object(step)})"


def _paths(source: Source, ref: Value, fused: set[Op]) -> tuple[str | None, str, str]:
    """The test for going straight to NumPy, the elements if it passes, and the view if it does not."""
    op = ref.definition
    if op not in fused:
        name = source.name(ref)
        return f"not {name}.state[0]", f"{name}.array[{'...' if ref.type.shape else '()'}]", name
    assert op is not None
    parent = source.name(op.operands[0])
    parts, tests = key_of(source, op)
    test = None if tests is None else " and ".join([f"not {parent}.state[0]", *tests])
    return test, f"{parent}.array[{', '.join(parts)}]", view(source, op)


def named(source: Source, value: Value, fused: set[Op]) -> str:
    """An operand, which may be a view that is made only where it is used."""
    return view(source, value.definition) if value.definition and value.definition in fused else source.name(value)


def load(source: Source, op: Op, fused: set[Op], copy: bool) -> None:
    test, elements, checked = _paths(source, op.operands[0], fused)
    result, *marks = op.results
    name, arguments = source.name(result), f"(thread, {source.object(op.site)}, {checked})"
    elements, text = elements.removesuffix("[...]"), f"load{arguments}"
    if marks:
        if test:
            source.line(f"if {test}: {name} = {elements}; {source.name(marks[0])} = 0")
        source.line(f"{'else: ' if test else ''}{source.names(op.results)} = load_marked{arguments}")
        text = name
    elif test:
        text = f"({elements} if {test} else {text})"
    text = from_numpy(text, result.type) + (".copy()" if copy and result.type.shape else "")
    if text != name:
        source.line(f"{name} = {text}")


def store(source: Source, op: Op, fused: set[Op]) -> None:
    ref, value = op.operands
    test, elements, checked = _paths(source, ref, fused)
    test = None if "in_python" in op.attributes else test
    slow = f"store(thread, {source.object(op.site)}, {checked}, {source.name(value)})"
    if test:
        source.line(f"if {test}: {elements} = {source.name(value)}")
    source.line(f"else: {slow}" if test else slow)
