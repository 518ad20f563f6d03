"""Turns findings into the exceptions that users see, and adds the catalogue's fixes to JAX's own."""

import functools
import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from pallasim import catalog
from pallasim.findings import Finding, KernelError, UsageError
from pallasim.report import terminal


def kernel_error(findings: Sequence[Finding]) -> KernelError:
    return KernelError(findings, terminal.render(findings))


def raise_refusal(findings: Sequence[Finding], refusal: Exception) -> NoReturn:
    """Raises a KernelError that a handler or a test written for JAX's exception also accepts."""
    original: type = type(refusal)
    kind = _also_kernel_error(original)
    error = kind.__new__(kind)
    vars(error).update(vars(refusal))
    KernelError.__init__(error, findings, f"{refusal}\n\n{terminal.render(findings)}")
    raise error from refusal


def add_known_fix(error: BaseException) -> None:
    """Notes the catalogue's fix on an error that JAX raised."""
    if isinstance(error, KernelError | UsageError) or not isinstance(error, Exception):
        return
    if entry := _entry_for(error):
        note = f"pallasim: {terminal.help_text(entry.help, entry.code)}"
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)


def _entry_for(error: Exception) -> catalog.Entry | None:
    return catalog.match(f"{type(error).__name__}: {error}", "".join(traceback.format_tb(error.__traceback__)))


def identified(finding: Finding, refusal: Exception) -> Finding:
    entry = _entry_for(refusal) if finding.code == "lowering-refused" else None
    return replace(finding, code=entry.code, help=entry.help) if entry else finding


@functools.cache
def _also_kernel_error(kind: type[Exception]) -> type[KernelError]:
    if issubclass(kind, KernelError):
        return kind
    return type("KernelError", (KernelError, kind), {"__module__": "pallasim", "__str__": Exception.__str__})
