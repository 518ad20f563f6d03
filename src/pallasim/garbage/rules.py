"""The rules of operations that move or combine the elements of whole arrays."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from pallasim.dtypes import BOOL, bit_width
from pallasim.garbage import elementwise
from pallasim.garbage.marks import (
    CERTAIN,
    CLEAN,
    joined,
    merged,
    merged_along,
    merged_so_far,
    part_of,
    retyped,
    whole,
    without_repeats,
)
from pallasim.garbage.products import of_product
from pallasim.garbage.step import Rule, Step
from pallasim.products.contractions import Contraction


def rule_for(name: str, is_elementwise: bool, attributes: Any) -> Rule:
    if is_elementwise:
        return elementwise.RULES.get(name, elementwise.arithmetic)
    return attributes.get("garbage_rule") or _RULES.get(name, unknown)


def needs_value(name: str, reachable: bool) -> bool:
    """Whether a rule may ask for the value of an operand, which garbage can or cannot reach."""
    if name in elementwise.ABSORBING:
        return not reachable
    return name in elementwise.NEED_VALUES or name in ("call", "dot", "reduce", "roll")


def unknown(step: Step) -> list[np.ndarray]:
    """Any element of a result may depend on any of an operand."""
    codes = step.computed(*(merged_along(each, None).reshape(()) for each in step.codes)) & ~CERTAIN
    return _for_each_result(step, codes)


def _for_each_result(step: Step, codes: np.ndarray) -> list[np.ndarray]:
    return [retyped(whole(codes, each.dtype), each.dtype) for each in step.results]


def along(axis: int, keeps_axis: bool = True, keys: int | None = None) -> Rule:
    """For what compares the elements along one axis. With `keys`, it is a sort by that many of its operands."""

    def rule(step: Step) -> list[np.ndarray]:
        lines = [merged_along(step.ranked(each), axis) for each in range(len(step.codes))]
        codes = step.computed(*lines[:keys])
        results = _for_each_result(step, codes if keeps_axis else codes.squeeze(axis))
        for position in range(keys or len(lines), len(lines)):
            results[position] = merged(results[position], lines[position] & ~CERTAIN)
        return results

    return rule


def running(axis: int, reverse: bool = False) -> Rule:
    """For a cumulative sum and the like."""

    def rule(step: Step) -> np.ndarray:
        codes, backwards = step.ranked(0), (axis,) * reverse
        return whole(step.computed(np.flip(merged_so_far(np.flip(codes, backwards), axis), backwards)), step.dtype)

    return rule


def moving(move: Callable[..., np.ndarray], data: Sequence[int], spoilt_by: Rule | None = None) -> Rule:
    """For what moves elements of the operands at the positions `data` to places that the other operands decide.

    `move` is the operation itself, on codes. `spoilt_by` gives the elements whose place garbage decides, where that
    need not be all of them.
    """

    def rule(step: Step) -> np.ndarray:
        places = [each for each in range(len(step.codes)) if each not in data]
        moved = CLEAN
        if any(step.codes[each] is not CLEAN for each in data):
            moved = move(*(step.spread(each) if each in data else step.value(each) for each in range(len(step.codes))))
        if all(step.codes[each] is CLEAN for each in places):
            return moved
        spoilt = (
            spoilt_by(step)
            if spoilt_by
            else merged(*(merged_along(step.codes[each], None).ravel()[0] for each in places))
        )
        return merged(moved, *_for_each_result(step, step.computed(spoilt)))

    return rule


def packing(step: Step) -> np.ndarray:
    """The operands are the parts of each element."""
    parts = np.stack(np.broadcast_arrays(*step.codes), -1)
    return retyped(joined(parts, bit_width(step.operands[0].dtype)), step.dtype)


def unpacking(part: int, width: int) -> Rule:
    return lambda step: _for_each_result(step, part_of(step.codes[0], part, width))


def _bitcast(step: Step) -> np.ndarray:
    old, new, codes = bit_width(step.operands[0].dtype), bit_width(step.dtype), step.codes[0]
    if old != new:
        codes = np.moveaxis(step.spread(0, [step.attributes["axis"]]), step.attributes["axis"], -1)
        if old < new:
            codes = joined(codes.reshape(*codes.shape[:-1], -1, new // old), old)
        else:
            codes = part_of(codes[..., None], np.arange(old // new), new).reshape(*codes.shape[:-1], -1)
        codes = np.moveaxis(codes, -1, step.attributes["axis"])
    return retyped(codes, step.dtype)


def _reshape(step: Step) -> np.ndarray:
    old, new, codes = step.operands[0].shape, step.results[0].shape, step.ranked(0)
    if codes.size == 1:
        return codes.reshape(())
    if old[-1:] == new[-1:]:
        return step.spread(0, range(len(old) - 1)).reshape(*new[:-1], -1)
    return step.spread(0).reshape(new)


def _concatenate(step: Step) -> np.ndarray:
    return np.concatenate([step.spread(each) for each in range(len(step.codes))], step.attributes["axis"])


def _roll(step: Step) -> np.ndarray:
    return moving(lambda codes, shift: np.roll(codes, shift, step.attributes["axis"]), [0])(step)


def _reduce(step: Step) -> np.ndarray:
    axes, operation = step.attributes["axes"], step.attributes["operation"]
    codes = merged_along(step.ranked(0), axes)
    if step.dtype == BOOL and operation in ("and", "or"):  # one clean element can settle it
        settles = (step.codes[0] == 0) & (step.value(0) == (operation == "or"))
        codes = np.where(settles.any(axes, keepdims=True), CLEAN, codes)
    codes = whole(step.computed(codes.squeeze(axes)), step.dtype)
    return retyped(codes, step.dtype) if operation == "prod" else codes


def _dot(step: Step) -> np.ndarray:
    layout = Contraction(step.operands[0].shape, step.operands[1].shape, step.attributes["dimensions"])
    values = cache(lambda: layout.matrices(step.value(0), step.value(1)))
    codes = without_repeats(of_product(*layout.matrices(step.spread(0), step.spread(1)), values))
    if layout.shape != layout.stack_shape:
        codes = np.broadcast_to(codes, layout.stack_shape).reshape(layout.shape)
    return whole(step.computed(codes, *step.codes[2:]), step.dtype)


_RULES: dict[str, Rule] = {
    "broadcast": lambda step: step.codes[0],
    "reshape": _reshape,
    "transpose": lambda step: step.ranked(0).transpose(step.attributes["permutation"]),
    "slice": lambda step: step.spread(0)[step.attributes["key"]],
    "concatenate": _concatenate,
    "bitcast": _bitcast,
    "roll": _roll,
    "reduce": _reduce,
    "scan": running(-1),
    "dot": _dot,
}
