"""Runs a function under the simulator, and says what came of it."""

import inspect
from dataclasses import dataclass

import jax
import numpy as np
import pytest

import pallasim

both = pytest.mark.parametrize("bug", [False, True], ids=["correct", "faulty"])


def like(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


@dataclass
class Outcome:
    marked: object  # a function, whose guilty lines end in `# !`
    values: object
    findings: list

    def is_clean(self, expected, tolerance=0.0):
        assert self.findings == []
        for actual, wanted in zip(jax.tree.leaves(self.values), jax.tree.leaves(expected), strict=True):
            assert actual.shape == np.shape(wanted)
            np.testing.assert_allclose(np.float64(actual), np.float64(wanted), tolerance, tolerance)

    def has_fault(self, code, severity=None):
        """The only kind of finding is `code`, and it names every marked line."""
        assert {finding.code for finding in self.findings} == {code}
        assert severity in (None, *{finding.severity for finding in self.findings})
        lines, first = inspect.getsourcelines(self.marked)
        marked = {first + n for n, line in enumerate(lines) if line.rstrip().endswith("# !")}
        assert marked <= {at.line for finding in self.findings for at in finding.locations}

    def is_clean_unless(self, bug, code, expected, severity=None, tolerance=0.0):
        self.has_fault(code, severity) if bug else self.is_clean(expected, tolerance)


def simulate(function, *arguments, device="tpu-v6e", marked=None, **options):
    """The marked lines are those of the caller unless another function is given."""
    marked = marked or inspect.currentframe().f_back.f_code
    try:
        with pallasim.simulate(device, **options) as run:
            values = jax.tree.map(np.asarray, function(*arguments))
    except pallasim.KernelError as error:
        return Outcome(marked, None, error.findings)
    assert run.launch_count
    return Outcome(marked, values, run.findings)
