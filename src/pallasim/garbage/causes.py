"""Words for each way in which garbage arises."""

from collections.abc import Sequence

from pallasim.garbage.trails import Cause

_MASK = "mask those elements with `jnp.where`; multiplying by zero keeps a NaN"
_KEEP_IN_RANGE = "keep the index in range: clamp it, shorten the slice, or skip this case with `pl.when`"


def unwritten(name: str) -> Cause:
    return Cause("unwritten", f"nothing had been written there in `{name}`", f"write `{name}` first, or {_MASK}")


def lost_input(name: str) -> Cause:
    text = f"a block of `{name}` starts as garbage, although its array aliases an input"
    return Cause("lost-input", text, f"copy the input's block to `{name}` first")


def other_index(name: str, cores: int, may_be_padding: bool = False) -> Cause:
    text = f"only another index of a parallel axis had written `{name}`"
    return Cause("other-index", text, cores=cores, may_be_padding=may_be_padding)


def past_the_end(name: str, shape: Sequence[int], spans: Sequence[tuple[int, int]]) -> Cause:
    """`spans` has the start and the stop of a block along each axis of the array."""
    parts, side = [], "past the end"
    for axis, (size, (start, stop)) in enumerate(zip(shape, spans, strict=False)):
        if start < 0:
            parts.append(span_in_words(len(shape), axis, start, min(stop, 0)))
            side = "outside the bounds"
        if stop > size:
            parts.append(span_in_words(len(shape), axis, max(start, size), stop))
    if not parts:
        return Cause("padding", f"the block of `{name}` is larger than the part that was copied into it", _MASK)
    return Cause("padding", f"{' and '.join(parts)} of `{name}` lie {side} of the array", _MASK)


def span_in_words(rank: int, axis: int, start: int, stop: int) -> str:
    noun = "elements" if rank == 1 else {1: "columns", 2: "rows"}.get(rank - axis)
    return f"{noun} {start}:{stop}" if noun else f"indices {start}:{stop} along axis {axis}"


def out_of_range(what: str) -> Cause:
    return Cause("out-of-range", what, _KEEP_IN_RANGE)


def gather_out_of_range(size: int) -> Cause:
    help = "a TPU takes the index modulo the size, whatever the `mode`: clamp the index, and fill with `jnp.where`"
    return Cause("out-of-range", f"this gather has an index outside 0:{size}", help)


DIVISION_BY_ZERO = Cause(
    "arithmetic", "an integer is divided by zero, which has no defined result", "divide by `jnp.maximum(divisor, 1)`"
)
DIVISION_OVERFLOW = Cause("arithmetic", "the least integer is divided by -1, which overflows", "use a wider type")
RECIPROCAL_OUT_OF_RANGE = Cause(
    "arithmetic",
    "with `full_range=False`, the reciprocal of zero, of NaN or of 2**126 or more is undefined",
    "pass `full_range=True`, or keep the operand in range",
)
MASKED_LANES = Cause("undefined", "a masked load leaves its other lanes undefined", _MASK)
FAILED_CANCEL = Cause(
    "undefined", "a request to cancel a cluster that failed gives no grid indices", "use them only if it succeeded"
)
EMPTY = Cause("unwritten", "`empty` gives memory that was never written", f"start from `jnp.zeros`, or {_MASK}")
