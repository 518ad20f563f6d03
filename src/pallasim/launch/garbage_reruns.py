"""Finds what depends on garbage, by running a launch again with other garbage and comparing."""

from dataclasses import dataclass, replace

import numpy as np

from pallasim.dtypes import bit_width, is_float, raw_bits
from pallasim.findings import Finding, Location
from pallasim.launch.runs import Outcome, Runner, outputs_of
from pallasim.machine.garbage import VARIANTS, Diverged, Exhausted, Garbage, GarbageRead
from pallasim.machine.machine import Machine


@dataclass(frozen=True)
class _Effect:
    """What changed with the garbage."""

    what: str
    site: Location | None = None  # of the branch or address
    only_passed: bool = False  # whether the garbage just turned up in an output, unchanged


def examine(runner: Runner, first: Machine) -> Outcome:
    outcome = Outcome(list(first.findings), first.left_unwritten, first.finished, first.garbage.read_whole)
    reads = first.garbage.reads
    if not reads or first.stop:
        return outcome
    effect = None if _shown_harmless(runner, first) else _vary(runner, first, only=None)
    outcome.left_unwritten |= effect is not None
    effects = dict.fromkeys(reads, effect)
    if len(reads) > 1 and any(_matters(read, effect) for read in reads.values()):
        each = {site: _vary(runner, first, only=site) for site in reads}
        # Reads can also matter only together.
        effects = each if any(each.values()) else effects
    if effect and effect.site:
        # What went wrong after garbage took control is a consequence, and differs from run to run.
        del outcome.findings[first.findings_before_garbage :]
        reads = {site: reads[site] for site, each in effects.items() if each and each.site} or reads
    for site, read in reads.items():
        if read.out_of_range or _matters(read, effects[site]):
            outcome.findings.append(_finding(site, read, effects[site]))
    return outcome


def _shown_harmless(runner: Runner, first: Machine) -> bool:
    outputs = (output for output in outputs_of(runner.devices) if is_float(output.dtype))
    if not first.finished or not runner.executable.garbage_stays_nan(frozenset(first.garbage.reads)):
        return False
    return not any(np.isnan(output).any() for output in outputs)


def _matters(read: GarbageRead, effect: _Effect | None) -> bool:
    """Passing unwritten memory on is how kernels pad an output. Passing on a load out of range is not."""
    return effect is not None and (read.out_of_range or not effect.only_passed)


def _vary(runner: Runner, first: Machine, only: Location | None) -> _Effect | None:
    """The effect of the garbage read at one site, or at all of them."""
    kernel, originals = runner.executable.kernel, outputs_of(runner.devices)
    spare = runner.spare_operands()
    changed = [np.zeros(output.shape, np.bool_) for output in originals]
    sources = {read.dtype for read in first.garbage.reads.values()}
    passed = [_is_garbage(output, first.garbage, sources) for output in originals]
    others = [Garbage(variant, only, first.garbage) for variant in range(1, VARIANTS)]
    others += [Garbage(0, only, first.garbage, integer) for integer in first.garbage.lookalikes]
    for garbage in others:
        try:
            machine = runner.run(replace(first.settings, garbage=garbage, visible=False), spare)
        except Diverged as divergence:
            return _Effect(divergence.role, divergence.site)
        except Exhausted:
            continue
        if machine.stop or not first.finished:
            continue
        for position, (original, output) in enumerate(zip(originals, outputs_of(spare), strict=True)):
            changed[position] |= differences(original, output)
            passed[position] &= _is_garbage(output, garbage, sources)
    effect = None
    for position, (differs, copied) in enumerate(zip(changed, passed, strict=True)):
        number = position % len(kernel.outputs)
        name = kernel.outputs[number].name
        if (differs & ~copied).any():
            return _Effect(f"the values of `{name}`")
        if number in kernel.aliases.values() and differs.any():
            return _Effect(f"what overwrites the input that `{name}` aliases")
        if differs.any():
            effect = _Effect(f"the values of `{name}`", only_passed=True)
    return effect


def differences(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    differs = raw_bits(first) != raw_bits(second)
    if is_float(first.dtype) and differs.any():
        with np.errstate(invalid="ignore"):  # zeros of either sign are the same result, and so are all NaNs
            differs &= (first != second) & ((first == first) | (second == second))
    return differs


def _is_garbage(output: np.ndarray, garbage: Garbage, sources: set[np.dtype]) -> np.ndarray:
    """Which elements hold this run's garbage, as it is, rounded to the output's type or bitcast to it."""
    dtype, found = output.dtype, np.zeros(output.shape, np.bool_)
    forms = [garbage.values(dtype)]
    for values in map(garbage.values, sources - {dtype}):
        if is_float(values.dtype) and is_float(dtype):
            with np.errstate(all="ignore"):
                forms.append(values.astype(np.float32).astype(dtype))
        elif bit_width(values.dtype) == bit_width(dtype):
            forms.append(values.view(dtype))
    bits = raw_bits(output)
    for each in np.unique(np.concatenate([*map(raw_bits, forms)])):
        found |= bits == each
    if is_float(dtype) and any(np.isnan(form).any() for form in forms):
        found |= np.isnan(output)
    return found


def _finding(site: Location, read: GarbageRead, effect: _Effect | None) -> Finding:
    locations = [site.labelled(f"reads {read.view}")]
    if effect and effect.site:
        locations.append(effect.site.labelled(f"{effect.what} depends on it"))
    if read.out_of_range:
        use = f"decides {effect.what}" if effect else "is not used"
        return Finding(
            kind="out-of-bounds",
            code="load-out-of-bounds" if effect else "discarded-load-out-of-bounds",
            message=f"this load leaves a ref of shape {read.shape}; the garbage that it gives {use}",
            locations=tuple(locations),
            notes=(read.where,),
            severity="error" if effect else "warning",
            help="keep the index in range: clamp it, shorten the slice, or skip this case with `pl.when`",
        )
    assert effect is not None
    return Finding(
        kind="uninitialized",
        code="garbage-decides-control" if effect.site else "garbage-reaches-output",
        message=f"memory that was never written, or padding, decides {effect.what}",
        locations=tuple(locations),
        notes=(read.where,),
        severity="error" if effect.site else "warning",
        help="write the buffer before reading it, or mask the rest with `jnp.where`; multiplying by zero keeps a NaN",
    )
