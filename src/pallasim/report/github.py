"""Findings as workflow commands, which GitHub Actions shows beside the lines of a pull request."""

import os
from pathlib import Path

from pallasim.findings import Finding, Location
from pallasim.report import terminal

# As `escapeData` and `escapeProperty` in GitHub's actions/toolkit have them.
_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def annotate_finding(finding: Finding) -> str:
    site = next(iter(finding.locations), None)
    label = [site.label] if site and site.label else []
    lines = [finding.message, *label, *finding.notes, f"help: {terminal.help_text(finding.help, finding.code)}"]
    return annotate(finding.severity, f"pallasim: {finding.code}", "\n".join(lines), site)


def annotate(severity: str, title: str, message: str, site: Location | None) -> str:
    properties = {"file": _in_repository(site.file), "line": str(site.line)} if site else {}
    listed = ",".join(f"{name}={text.translate(_IN_PROPERTY)}" for name, text in {**properties, "title": title}.items())
    return f"::{severity} {listed}::{message.translate(_IN_MESSAGE)}"


def _in_repository(file: str) -> str:
    path, root = Path(file), Path(os.environ.get("GITHUB_WORKSPACE") or Path.cwd())
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else file
