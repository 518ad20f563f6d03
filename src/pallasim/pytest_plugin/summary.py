"""The section that ends a pytest session. It is built from reports alone, so that it also works under xdist."""

from collections import Counter, defaultdict
from collections.abc import Generator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import pytest

from pallasim.findings import Finding, FindingSet, Location
from pallasim.pytest_plugin.process import Process

if TYPE_CHECKING:
    from pallasim.session import Run

Record = dict[str, Any]  # only what xdist can send between processes
_TESTS_NAMED = 3
_OUTSIDE_TESTS = "collection"


def record(run: "Run", findings: list[Finding]) -> Record:
    return {
        "device": run.chip.name,
        "launches": run.launch_count,
        "unwritten_outputs": run.unwritten_outputs,
        "findings": [asdict(finding) for finding in findings],
    }


class Summary:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._findings: dict[str, FindingSet] = defaultdict(FindingSet, {chip: FindingSet() for chip in process.chips})
        self._launches: Counter[str] = Counter()
        self._unwritten: Counter[str] = Counter()
        self._tests: dict[object, dict[str, None]] = defaultdict(dict)
        self._outside: list[Record] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if found := getattr(report, "pallasim", None):
            self._add(found, report.nodeid)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, Any, Any]:
        try:
            return (yield)
        finally:
            self._outside = [
                record(run, run.findings) | {"failed": bool(run.failures)} for run in self._process.end_collection()
            ]
            getattr(session.config, "workeroutput", {})["pallasim"] = self._outside

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Every xdist worker collects the same modules, so one worker's account of that will do."""
        self._outside = getattr(node, "workeroutput", {}).get("pallasim", self._outside)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for found in self._outside:
            self._add(found, _OUTSIDE_TESTS)
            if found["failed"] and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter", config: pytest.Config) -> None:
        if not self._findings or config.getoption("collectonly"):
            return
        from pallasim.report import terminal

        terminalreporter.section("pallasim")
        for finding in FindingSet(finding for findings in self._findings.values() for finding in findings):
            tests = list(self._tests[finding.identity])
            more = f" and {len(tests) - _TESTS_NAMED} more" if len(tests) > _TESTS_NAMED else ""
            terminalreporter.line(f"{terminal.render([finding])}\n  = in {', '.join(tests[:_TESTS_NAMED])}{more}\n")
        for device, findings in self._findings.items():
            terminalreporter.line(
                terminal.summary(device, self._launches[device], self._unwritten[device], list(findings))
            )

    def _add(self, found: Record, test: str) -> None:
        device = found["device"]
        self._launches[device] += found["launches"]
        self._unwritten[device] += found["unwritten_outputs"]
        findings = [_finding(fields) for fields in found["findings"]]
        self._findings[device].extend(findings)
        for finding in findings:
            self._tests[finding.identity][test] = None


def _finding(fields: dict[str, Any]) -> Finding:
    return replace(Finding(**fields), locations=tuple(Location(**at) for at in fields["locations"]))
