"""Tests the promise that the indices of a "parallel" axis are independent.

The launch runs with a fresh core for each parallel index. If nothing goes wrong, no index needed another, and the
values are those of any order. Otherwise it runs again on one core, in order: what only goes wrong on separate
cores is the broken promise, and the rest is the kernel's own.
"""

from dataclasses import replace

from pallasim.findings import Finding
from pallasim.launch.garbage_reruns import differences, examine
from pallasim.launch.runs import Outcome, Runner, outputs_of
from pallasim.machine.garbage import Garbage
from pallasim.machine.machine import Settings

_CODE = "false-parallel-axis"


def run_checked(runner: Runner, settings: Settings) -> Outcome:
    executable = runner.executable
    if not executable.has_parallel_axes:
        return examine(runner, runner.run_with_rivals(settings))
    lead = executable.parallel_axes_lead
    machine = runner.run_with_rivals(replace(settings, isolate=True, visible=settings.visible and lead))
    apart = examine(runner, machine)
    # Garbage beside written elements is padding. A block that is all garbage may be another index's values.
    inherits = (apart.left_unwritten and apart.read_whole_garbage) or executable.changes_input_blocks
    if machine.stop or (lead and not apart.findings and not inherits):
        return apart
    values_apart, left_apart = [output.copy() for output in outputs_of(runner.devices)], runner.left
    settings = replace(settings, visible=settings.visible and not lead, garbage=Garbage())
    together = examine(runner, runner.run_with_rivals(settings))
    if _fails(together) and not _fails(apart) and machine.parallel_indices <= executable.chip.cores:
        # The chip does give each index a core, so a kernel may rely on that.
        for output, values in zip(outputs_of(runner.devices), values_apart, strict=True):
            output[...] = values
        runner.left = left_apart
        return apart
    if not together.finished:
        return together
    known = {finding.identity for finding in together.findings}
    evidence = [finding for finding in apart.findings if finding.identity not in known]
    same = not any(each.any() for each in map(differences, values_apart, outputs_of(runner.devices)))
    if (evidence or (not same and (inherits or not apart.left_unwritten))) and not _fails(together):
        together.findings.append(_broken_promise(runner, evidence))
    return together


def _fails(outcome: Outcome) -> bool:
    return any(finding.severity == "error" for finding in outcome.findings)


def _broken_promise(runner: Runner, evidence: list[Finding]) -> Finding:
    kernel, chip = runner.executable.kernel, runner.executable.chip
    locations = {(at.file, at.line): at for finding in evidence for at in finding.locations}
    locations.setdefault((kernel.site.file, kernel.site.line), kernel.site.labelled("declares the axis parallel"))
    notes = [f"with each index on a core of its own, {finding.message}" for finding in evidence]
    if chip.cores == 1:
        notes.append(f"{chip.name} runs the grid on one core, which hides this; a chip with two cores would not")
    return Finding(
        kind="broken-contract",
        code=_CODE,
        message='the indices of a "parallel" axis depend on each other',
        locations=tuple(locations.values()),
        notes=tuple(notes or ["with each index on a core of its own, the outputs are different"]),
        severity="error" if chip.cores > 1 else "warning",
        help='declare the axis "arbitrary" in `dimension_semantics`, or make each index set up all that it reads',
    )
