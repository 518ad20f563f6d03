"""The half of conformance.py that lives inside pytest: it picks the tests and writes a journal of their results."""

import faulthandler
import importlib.util
import itertools
import json
import os
import random
import re
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--conformance-plan", type=Path)


def pytest_configure(config: pytest.Config) -> None:
    plan = json.loads(config.getoption("conformance_plan").read_text())
    sys.dont_write_bytecode = True  # the checkout is only read
    sys.meta_path.append(TestUtilities(Path(plan["checkout"])))
    config.pluginmanager.register(Journal(plan))


class TestUtilities:
    """Finds in the checkout those of JAX's test utilities that the installed wheel leaves out."""

    def __init__(self, checkout: Path) -> None:
        self._checkout = checkout

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        file = self._checkout.joinpath(*name.split(".")).with_suffix(".py")
        if name.startswith("jax.") and "test" in file.stem and file.is_file():
            return importlib.util.spec_from_file_location(name, file)
        return None


def file_of(test: str) -> str:
    return test.partition("::")[0]


class Journal:
    def __init__(self, plan: dict) -> None:
        self._plan = plan
        self._log = os.dup(sys.stderr.fileno())
        self._verdict: pytest.TestReport | None = None
        self._warnings: set[str] = set()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        tests = {item.nodeid for item in items}
        if self._plan["only"] is not None:
            failed = set(self._plan["only"])
            tests = {test for test in tests if test in failed or file_of(test) in failed}
        if self._plan["sample"]:
            shuffled = random.Random(self._plan["seed"]).sample(sorted(tests), len(tests))
            by_file = itertools.groupby(sorted(shuffled, key=file_of), file_of)
            tests = {test for _, group in by_file for test in itertools.islice(group, self._plan["sample"])}
        tests -= set(self._plan["done"])
        items[:] = [item for item in items if item.nodeid in tests]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._write(report.nodeid, "failed", report.longreprtext.splitlines()[-1], report.longreprtext)
        elif report.nodeid in (self._plan["only"] or ()):
            self._write(report.nodeid, "collected")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._verdict, self._warnings = None, set()
        reason = "crashed the process, or passed the time limit"
        self._write(nodeid, "failed", reason, f"{reason}; pytest.log has the stacks", unfinished="yes")
        faulthandler.dump_traceback_later(self._plan["time_limit"], exit=True, file=self._log)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._verdict is None or self._verdict.passed or (report.failed and not self._verdict.failed):
            self._verdict = report
        for finding in getattr(report, "pallasim", {}).get("findings", ()):
            if finding["severity"] == "warning":
                at = finding["locations"][0]
                self._warnings.add(f"warning[{finding['code']}] at {Path(at['file']).name}:{at['line']}")
        # pytest cancels the timer whenever a phase fails.
        faulthandler.dump_traceback_later(self._plan["time_limit"], exit=True, file=self._log)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        faulthandler.cancel_dump_traceback_later()
        report = self._verdict
        assert report is not None
        crash = getattr(report.longrepr, "reprcrash", None)
        reason = crash.message if crash else report.longreprtext
        # NumPy's assertions leave the first line empty after the exception's name.
        reason = re.sub(r"(?<=Error:)\s+", " ", reason)
        self._write(nodeid, report.outcome, reason, report.longreprtext, warnings="\n".join(self._warnings))

    def _write(self, test: str, outcome: str, reason: str = "", details: str = "", **more: str) -> None:
        with open(self._plan["journal"], "a") as journal:
            entry = {"test": test, "outcome": outcome, "reason": reason, "details": details}
            print(json.dumps(entry | more), file=journal)
