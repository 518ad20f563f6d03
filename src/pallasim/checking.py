"""Findings from shapes alone: `check` for users, and `surveying`, on which the command builds too."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pallasim import errors
from pallasim.findings import Finding, FindingSet, Location, UsageError
from pallasim.launch.ignoring import is_ignored, unsilenced
from pallasim.report.verdicts import Verdict, merged_findings
from pallasim.settings import UserSettings, split_names

if TYPE_CHECKING:
    from pallasim.frontend.survey import SeenLaunch, Survey


def check(
    function: Callable[..., Any],
    *args: Any,
    device: str | Iterable[str],
    devices: int | None = None,
    ignore: str | Iterable[str] = (),
) -> list[Finding]:
    """Lists what a chip's compilers would refuse in the kernels of `function(*args)`, without running any.

    Args:
        function: is traced once for each chip. Bind keyword arguments with `functools.partial`.
        args: arrays or `jax.ShapeDtypeStruct`s, in any pytrees. Other values reach the function as they are.
        device: a chip, such as "tpu-v6e" or "h100", or several.
        devices: how many devices the function sees; by default one for each of JAX's CPU devices.
        ignore: codes of findings to drop.

    Returns:
        The errors and warnings. The last note of each names the chips that it holds for.

    Raises:
        UsageError: for an unknown device or a bad option.
    """
    if not callable(function):
        raise UsageError(f"check takes a function and then its arguments, not {type(function).__name__}")
    verdicts = []
    for settings in settings_for_each(device, devices, ignore):
        with surveying(settings) as survey:
            from pallasim.frontend.survey import lower

            lower(function, args)
        verdicts += judge(survey.launches, settings)
    if not verdicts:
        warnings.warn("the function launches no kernel, so nothing was checked", stacklevel=2)
    return merged_findings(verdicts)


def settings_for_each(device: object, devices: int | None, ignore: str | Iterable[str]) -> list[UserSettings]:
    """Refuses a bad name or option before any chip is checked."""
    from pallasim.frontend.devices import find_chip

    names = dict.fromkeys(find_chip(name).name for name in split_names("device", device))
    if not names:
        raise UsageError('name at least one device, such as "tpu-v6e"')
    codes = split_names("ignore", ignore)
    return [UserSettings(name, devices, ignore=codes) for name in names]


@contextmanager
def surveying(settings: UserSettings) -> Iterator["Survey"]:
    """Collects the kernels of a block, each of which returns placeholders instead of running."""
    from pallasim.frontend.devices import find_chip
    from pallasim.frontend.survey import Survey

    survey = Survey(find_chip(settings.device))
    with survey.watching(settings.devices):
        yield survey


def judge(launches: Sequence["SeenLaunch"], settings: UserSettings) -> list[Verdict]:
    verdicts = []
    for each in launches:
        findings = FindingSet(unsilenced(_findings_of(each), each.kernel))
        kept = [finding for finding in findings if not is_ignored(finding, settings.ignore)]
        verdicts.append(Verdict(each.name, each.site, each.operands, each.chip.name, tuple(kept)))
    return verdicts


def _findings_of(launch: "SeenLaunch") -> list[Finding]:
    from pallasim.rules import bounds, check_kernel

    kernel, chip = launch.kernel, launch.chip
    refused = [errors.identified(each.finding, each.error) for each in launch.refusals]
    if kernel is None:
        what = f"`{launch.name}`, which the program traces but never lowers"
        unchecked = _unchecked(launch.site, what, "lower it, as with `jax.jit(f).lower(...)`")
        return refused or [replace(unchecked, notes=(f"lowering it alone raised {launch.error!r:.200}",))]
    found = [*check_kernel(kernel, chip, refused=bool(refused)), *bounds.check(kernel, chip)]
    # A rule that mirrors JAX's refusal of a line explains it better.
    codes = {each.code for each in refused}
    mirrors = [each for each in found if each.severity == "error" and (each.kind == "illegal" or each.code in codes)]
    explained = {*map(_line, mirrors)}
    gaps = [
        _unchecked(op.site, op.attributes["what"], op.attributes["help"])
        for op in kernel.walk()
        if op.name == "unsupported" and not refused
    ]
    return [*(each for each in refused if _line(each) not in explained), *found, *gaps]


def _line(finding: Finding) -> tuple[str, int]:
    return finding.locations[0].file, finding.locations[0].line


def _unchecked(site: Location, what: str, help: str) -> Finding:
    from pallasim.machine.machine import unsupported

    locations = (site.labelled("its rules were not applied here"),)
    return replace(unsupported(site, what, help), locations=locations, severity="warning")
