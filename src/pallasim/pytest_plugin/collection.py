"""Several chips in one session. Test modules branch on the chip as they are imported, so each gets its own import."""

import sys
from collections.abc import Generator, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from pallasim.pytest_plugin.process import Process


class ChipModule(pytest.Module):
    """A test module as one chip sees it. Its tests have ids such as `test_a.py::tpu-v5e::test_b`."""

    chip: str
    process: Process

    def _getobj(self) -> ModuleType:
        if self.chip != self.process.chips[0]:
            for name, module in list(sys.modules.items()):
                if name.endswith(self.path.stem) and getattr(module, "__file__", None) == str(self.path):
                    del sys.modules[name]
        return super()._getobj()


class ModulePerChip:
    def __init__(self, process: Process) -> None:
        self._process = process

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        """Accepts the ids that were printed as arguments. Such a test runs on every chip."""
        for chip in self._process.chips:
            session.config.args[:] = [argument.replace(f"::{chip}::", "::") for argument in session.config.args]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> Generator[None, Any, Any]:
        collectors = yield
        return [each for collector in collectors for each in self._per_chip(collector, file_path, parent)]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        chip = chip_of(collector)
        if chip in (None, self._process.chips[0]):
            return (yield)
        with self._process.collecting_on(str(chip)):
            return (yield)

    def _per_chip(
        self, collector: pytest.Collector, path: Path, parent: pytest.Collector
    ) -> Iterable[pytest.Collector]:
        if type(collector) is not pytest.Module:
            yield collector
            return
        for chip in self._process.chips:
            module = ChipModule.from_parent(parent, path=path, nodeid=f"{collector.nodeid}::{chip}")
            module.chip, module.process = chip, self._process
            module.extra_keyword_matches.add(chip)
            yield module


def chip_of(node: pytest.Item | pytest.Collector) -> str | None:
    module = node.getparent(ChipModule)
    return module.chip if module else None
