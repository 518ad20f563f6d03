"""Findings that the user has silenced, by their code or by a comment."""

import linecache
import re
from collections.abc import Iterable

from pallasim.findings import Finding, Location
from pallasim.ir import Kernel

_COMMENT = re.compile(r"#\s*pallasim:\s*ignore\[([^\]]*)\]")


def is_ignored(finding: Finding, codes: Iterable[str]) -> bool:
    """Whether its code is among `codes`, or a line that it points at carries `# pallasim: ignore[code]`."""
    return finding.code in codes or _has_comment(finding.locations, finding.code)


def unsilenced(findings: Iterable[Finding], kernel: Kernel | None) -> list[Finding]:
    """For a finding about the launch as a whole, the comment may stand on the kernel's `def` or on its call."""
    if kernel is None:
        return list(findings)
    return [
        finding
        for finding in findings
        if all(at.labelled("") != kernel.site for at in finding.locations)
        or not _has_comment(kernel.other_sites, finding.code)
    ]


def _has_comment(locations: Iterable[Location], code: str) -> bool:
    return any(
        code in map(str.strip, listed.split(","))
        for at in locations
        for line in range(at.line, max(at.line, at.end_line) + 1)
        for listed in _COMMENT.findall(linecache.getline(at.file, line))
    )
