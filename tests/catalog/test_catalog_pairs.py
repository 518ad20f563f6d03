"""Runs every entry's example: the program before the fix gives the entry's error, and the one after is right."""

import contextlib
import re
import runpy
import traceback

import jax
import pytest

import pallasim
from pallasim import catalog
from pallasim.catalog.records import to_record

JAX_RELEASE = ".".join(jax.__version__.split(".")[:2])


def each(condition=lambda entry: True):
    def param(entry):
        other_jax = bool(entry.jax) and JAX_RELEASE not in entry.jax
        return pytest.param(entry, id=entry.code, marks=pytest.mark.skipif(other_jax, reason=f"for JAX {entry.jax}"))

    return pytest.mark.parametrize("entry", [param(entry) for entry in catalog.entries() if condition(entry)])


@pytest.fixture
def execute(tmp_path):
    def execute(program):
        script = tmp_path / "example.py"
        script.write_text(program)
        runpy.run_path(str(script))

    return execute


def simulating(entry):
    return pallasim.simulate(entry.device, devices=entry.devices, **(entry.options or {}))


def assert_leads_to(entry, error):
    pasted = "".join(traceback.format_exception(error))
    assert catalog.match(f"{type(error).__name__}: {error}", pasted) == entry
    assert catalog.explain(pasted)[0].entry == entry
    assert re.search(to_record(entry)["messagePattern"], pasted)


@each(lambda entry: entry.raised_by in ("tracing", "lowering"))
def test_before_is_refused_by_jax(entry, execute):
    with pytest.raises(Exception) as caught, simulating(entry):
        execute(entry.example.before)
    assert_leads_to(entry, caught.value)
    if entry.raised_by == "lowering" and isinstance(caught.value, pallasim.KernelError):
        assert entry.code in [finding.code for finding in caught.value.findings]


@each(lambda entry: entry.raised_by == "interpreter")
def test_before_fails_and_after_passes_without_pallasim(entry, execute):
    from jax.experimental.pallas import tpu as pltpu

    with pytest.raises(Exception) as caught:
        execute(entry.example.before)
    # A failed launch leaves JAX's interpreter unusable, and its error waiting for the next barrier.
    pltpu.reset_tpu_interpret_mode_state()
    jax._src.dispatch.runtime_tokens.clear()
    assert_leads_to(entry, caught.value)
    execute(entry.example.after)


@each(lambda entry: entry.raised_by == "pallasim" or entry.predicted)
def test_before_gives_the_finding(entry, execute):
    try:
        # After a warning, the example's own assertion fails on the garbage.
        with simulating(entry) as run, contextlib.suppress(AssertionError):
            execute(entry.example.before)
        findings = run.findings
    except pallasim.KernelError as error:
        findings = error.findings
    severities = {finding.code: finding.severity for finding in findings}
    assert entry.code in severities
    assert entry.predicted or severities[entry.code] == entry.severity


@each()
def test_after_gives_the_right_values_and_no_finding(entry, execute):
    assert "np.testing.assert_" in entry.example.after
    with simulating(entry) as run:
        execute(entry.example.after)
    assert run.findings == []


def test_the_barrier_chain_that_the_gpu_interpreter_refuses_runs_here(execute):
    entry = catalog.lookup("interpreter-barrier-indexing")
    with simulating(entry) as run:
        execute(entry.example.before)
    assert (run.launch_count, run.findings) == (1, [])
