"""The pytest plugin, in sessions of its own."""

import os
from pathlib import Path

import pytest

SUITE = """
import unittest
import jax, programs, pytest

KIND_AT_IMPORT = jax.devices()[0].device_kind

@pytest.fixture
def racy_fixture():
    programs.racy()

def test_clean():
    assert KIND_AT_IMPORT == jax.devices()[0].device_kind != "cpu"
    programs.clean()

@pytest.mark.parametrize("n", range(2))
def test_racy(n):
    programs.racy()

def test_in_fixture(racy_fixture):
    pass

def test_warned():
    programs.warned()

def test_caught_refusal():
    with pytest.raises(ValueError):
        programs.refused()

@pytest.mark.xfail(strict=True)
def test_known_fault():
    programs.racy()

class Suite(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.kind = jax.devices()[0].device_kind

    def test_clean(self):
        self.assertEqual(self.kind, KIND_AT_IMPORT)

    def test_racy_then_skipped(self):
        programs.racy()
        self.skipTest("too late")

    def test_racy_then_failed(self):
        programs.racy()
        self.fail("own complaint")
"""


@pytest.fixture
def session(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")

    def run(source, *options):
        pytester.makepyfile(test_kernels=source)
        return pytester.runpytest_subprocess(*options)

    return run


def test_the_marker_overrides_the_threads_of_the_command_line(session):
    source = """
    import pallasim, pytest

    @pytest.mark.parametrize("threads", [5, pytest.param(3, marks=pytest.mark.pallasim(threads=3))])
    def test_threads(threads):
        with pallasim.simulate("tpu-v6e") as run:
            assert run.simulation.options.threads == threads
    """
    session(source, "--pallasim=tpu-v6e", "--pallasim-threads=5").assert_outcomes(passed=2)


def test_unused_it_changes_nothing(session):
    result = session("import sys\ndef test_light(): assert not {'jax', 'numpy', 'rich'} & sys.modules.keys()")
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*simulated*")


@pytest.mark.parametrize("options", [[], ["-n2"]], ids=["alone", "xdist"])
def test_findings_fail_their_tests(session, pytester, options):
    pytester.makeconftest("import jax; assert jax.default_backend() == 'tpu'")
    result = session(SUITE, "--pallasim=tpu-v6e", *options)
    result.assert_outcomes(passed=4, failed=4, errors=1, xfailed=1)
    result.stdout.fnmatch_lines(["*own complaint*", "*= pallasim =*", "*seen 6 times*", "*= in test_*and 3 more"])
    result.stdout.fnmatch_lines(["pallasim: 8 launches simulated on tpu-v6e: 1 error, *"])


def test_several_chips(session):
    chips = ["--pallasim=tpu-v5e", "--pallasim=v7x"]
    result = session(SUITE, *chips, "-v", "-k", "clean")
    result.assert_outcomes(passed=4)
    result.stdout.fnmatch_lines(["*::tpu-7x::test_clean PASSED*", "*1 launch simulated on tpu-v5e*", "*on tpu-7x*"])
    session(SUITE, *chips, "test_kernels.py::tpu-7x::Suite::test_clean").assert_outcomes(passed=2)


def test_markers(session):
    result = session("""
import jax, programs, pytest

def test_unmarked():
    assert jax.default_backend() == "cpu"

@pytest.mark.pallasim("tpu-v4", devices=4)
def test_device():
    assert (jax.devices()[0].device_kind, jax.device_count()) == ("TPU v4", 4)

@pytest.mark.pallasim(expect="data-race")
def test_no_device_to_expect_it_on():
    pass

@pytest.mark.pallasim("tpu-v6e")
class TestExpecting:
    @pytest.mark.pallasim(expect="data-race")
    def test_kind(self):
        programs.racy()

    @pytest.mark.pallasim(expect="read-before-wait")
    def test_code(self):
        programs.racy()

    @pytest.mark.pallasim(expect="illegal")
    def test_refusal(self):
        programs.refused()

    @pytest.mark.pallasim(expect="data-race")
    def test_absent(self):
        programs.clean()

    @pytest.mark.pallasim(expect="deadlock")
    def test_another(self):
        programs.racy()
""")
    result.assert_outcomes(passed=5, failed=2, skipped=1)
    result.stdout.fnmatch_lines(["*not reported: data-race", "FAILED*test_absent*", "FAILED*test_another*"])


@pytest.mark.parametrize("table", ["tool.pytest", "tool.pytest.ini_options"])
def test_settings_in_pyproject(session, pytester, table):
    pytester.makepyprojecttoml(f"""
[{table}]
pallasim = ["tpu-v5e"]
pallasim_devices = 2
pallasim_strict = true
pallasim_timeout = 30
""")
    source = """
import jax, programs
def test_devices(): assert jax.device_count() == 3
def test_warned(): programs.warned()
"""
    result = session(source, "--pallasim-devices=3")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*simulated on tpu-v5e*"])


@pytest.mark.parametrize("options", [[], ["-n1"]], ids=["alone", "xdist"])
def test_a_finding_during_import_fails_the_session(session, options):
    result = session("import programs; programs.racy()\ndef test_nothing(): pass", "--pallasim=tpu-v6e", *options)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*= in collection*"])


@pytest.mark.parametrize("options", [[], ["-n2"]], ids=["alone", "xdist"])
def test_a_finding_between_tests_fails_the_session(session, pytester, options):
    pytester.makeconftest("import programs\ndef pytest_runtest_makereport(): programs.racy()")
    result = session("def test_nothing(): pass", "--pallasim=tpu-v6e", *options)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*= in collection or between tests"])


def test_a_test_that_ends_the_process_loses_no_finding(session):
    source = """
import os, programs
def test_racy(): programs.racy()
def test_leaving(): programs.warned(); os._exit(0)
"""
    result = session(source, "--pallasim=tpu-v6e")
    assert result.ret == 1
    result.stderr.fnmatch_lines(["error?read-before-wait*", "warning?*"])


def test_precision_from_the_file_the_command_line_and_a_marker(session, pytester):
    pytester.makeini("[pytest]\npallasim = tpu-v6e\npallasim_precision = full")
    source = """
import programs, pytest
def test_plain(): assert programs.keeps_float32()
@pytest.mark.pallasim(precision="full")
def test_full(): assert programs.keeps_float32()
@pytest.mark.pallasim(precision="chip")
def test_chip(): assert not programs.keeps_float32()
"""
    session(source).assert_outcomes(passed=3)
    session(source, "--pallasim-precision=chip").assert_outcomes(passed=2, failed=1)


def test_jaxs_test_base_class_and_the_warning_of_no_launch(session):
    source = """
from jax._src import test_util as jtu
class Suite(jtu.JaxTestCase):
    @jtu.run_on_devices("tpu")
    def test_chip(self):
        self.assertTrue(jtu.is_device_tpu_at_least(7))
"""
    result = session(source, "--pallasim=tpu-7x")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*nothing was checked*"])


@pytest.mark.parametrize(
    ("marker", "options", "complaint"),
    [
        ("", ["--pallasim=tpu-v1"], "the known ones are"),
        ("", ["--pallasim=h100", "--pallasim-devices=0"], "devices must be"),
        ("", ["--pallasim=h100", "--pallasim-precision=high"], "precision must be"),
        ("@pytest.mark.pallasim('h100', precision=32)", [], "precision must be"),
        ("@pytest.mark.pallasim(sed=1)", [], "test_it: the pallasim marker has no option sed"),
    ],
)
def test_wrong_usage(session, marker, options, complaint):
    result = session(f"import pytest\n{marker}\ndef test_it(): pass", *options)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert complaint in result.stderr.str()
