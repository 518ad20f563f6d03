"""Tests the promise that the indices of a "parallel" axis are independent.

The launch runs with a fresh core for each parallel index, on which what another index wrote is garbage. If nothing goes
wrong and none of that garbage reaches an output, no index needed another, and the values are those of any order.
Otherwise it runs again on one core, in order: what only goes wrong on separate cores is the broken promise, and the
rest is the kernel's own.
"""

from dataclasses import replace

import numpy as np

from pallasim.dtypes import differences
from pallasim.findings import Finding
from pallasim.garbage.findings import FALSE_PARALLEL, false_parallel_axis, on_separate_cores
from pallasim.garbage.marks import MaybeMarks, codes_of, marks_of, merged
from pallasim.garbage.trails import Trail, Trails
from pallasim.launch.runs import Outcome, Runner, outputs_of
from pallasim.machine.machine import Conditions


def run_checked(runner: Runner, conditions: Conditions) -> Outcome:
    executable = runner.executable
    if not executable.has_parallel_axes:
        return runner.outcome(runner.run(conditions))
    grid = executable.layout.grid_split  # type: ignore[attr-defined]
    lead = grid.parallel_axes_lead
    machine = runner.run(replace(conditions, isolate=True, visible=conditions.visible and lead))
    apart = runner.outcome(machine)
    inherited = [_from_other_indices(conditions.trails, each) for each in apart.all_marks]
    if machine.stop or (lead and not (apart.findings or any(inherited) or grid.changes_input_blocks)):
        return apart
    values_apart, left_apart = [output.copy() for output in outputs_of(runner.devices)], runner.left
    together = runner.outcome(runner.run(replace(conditions, visible=conditions.visible and not lead)))
    if _fails(together) and not _fails(apart) and machine.parallel_indices <= executable.chip.cores:
        # The chip does give each index a core, so a kernel may rely on that.
        for output, values in zip(outputs_of(runner.devices), values_apart, strict=True):
            output[...] = values
        runner.left = left_apart
        return apart
    known = {_lines(finding) for finding in together.findings}
    evidence = [finding for finding in apart.findings if _lines(finding) not in known]
    both_finished = apart.finished and together.finished
    if evidence or (both_finished and _differ(values_apart, outputs_of(runner.devices), apart, together)):
        together.findings.append(_broken_promise(runner, evidence))
    elif both_finished:  # the values are right, and the promise is broken if the program keeps those elements
        inherits = iter(inherited)
        together.marks = {
            n: [_with_inherited(conditions.trails, each, next(inherits)) for each in marks]
            for n, marks in together.marks.items()
        }
    return together


def _from_other_indices(trails: Trails, marks: MaybeMarks) -> MaybeMarks:
    return marks and marks_of(trails.only(marks.codes, lambda trail: trail.cause.reason == "other-index"))


def _with_inherited(trails: Trails, own: MaybeMarks, inherited: MaybeMarks) -> MaybeMarks:
    """Garbage that an element also gets from the same read on a single core is no fault of the axis."""
    codes = codes_of(inherited)
    for known, elements, _ in trails.among(codes_of(own)) if inherited else ():
        others = trails.only(codes, lambda trail, known=known: not _same_read(trail, known))  # type: ignore[misc]
        codes = np.where(elements, others, codes)
    return marks_of(merged(codes_of(own), codes))


def _same_read(first: Trail, second: Trail) -> bool:
    return (first.origin.labelled(""), first.buffer) == (second.origin.labelled(""), second.buffer)


def _differ(first: list[np.ndarray], second: list[np.ndarray], *outcomes: Outcome) -> bool:
    """Whether an element that is garbage in neither run has two values."""
    return any(
        (differences(one, other) & (codes_of(marks[0]) == 0) & (codes_of(marks[1]) == 0)).any()
        for one, other, *marks in zip(first, second, *(each.all_marks for each in outcomes), strict=True)
    )


def _lines(finding: Finding) -> object:
    """Garbage that is there in both runs has another code where another index has also written its buffer."""
    return (
        finding.identity[2] if finding.code in ("false-parallel-axis", "garbage-decides-control") else finding.identity
    )


def _fails(outcome: Outcome) -> bool:
    return any(finding.severity == "error" for finding in outcome.findings)


def _broken_promise(runner: Runner, evidence: list[Finding]) -> Finding:
    kernel, chip = runner.executable.kernel, runner.executable.chip
    locations = {(at.file, at.line): at for finding in evidence for at in finding.locations}
    locations.setdefault((kernel.site.file, kernel.site.line), kernel.site.labelled("declares the axis parallel"))
    notes = [each.notes[0] if each.message == FALSE_PARALLEL else on_separate_cores(each.message) for each in evidence]
    notes = notes or [on_separate_cores("the outputs are different")]
    finding = false_parallel_axis(locations.values(), notes, chip.cores)
    if kernel.blanks and evidence and all(at.label.startswith("writes") for each in evidence for at in each.locations):
        doubt = "it does no harm if the indices write equal bytes, which a dry run cannot tell"
        return replace(finding, severity="warning", notes=(*finding.notes, doubt))
    return finding
