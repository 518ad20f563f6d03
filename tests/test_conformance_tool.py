"""tools/conformance.py, on a made-up checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parent.parent / "tools" / "conformance.py"
SUITE = """
import os, pathlib, time, pytest
from jax._src import made_up_test_util

def test_passes(): assert made_up_test_util.PLATFORM == "tpu"
def test_crashes(): os._exit(1)
def test_hangs(): time.sleep(600)
def test_skips(): pytest.skip()

@pytest.mark.parametrize("size", [8, 16])
def test_fails_until_mended(size):
    if not pathlib.Path(__file__).with_name("mended").exists():
        raise ValueError(f"no room for {size} rows")
"""


@pytest.fixture
def conformance(tmp_path):
    files = {
        "tests/pallas/some_test.py": SUITE,
        "jax/_src/made_up_test_util.py": "import jax; PLATFORM = jax.default_backend()",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)

    def run(*options):
        common = ["some_test", "--device=tpu-v6e", f"--results={tmp_path / 'results'}", "--time-limit=3"]
        return subprocess.run(
            [sys.executable, TOOL, tmp_path, *common, *options], capture_output=True, text=True
        ).stdout

    return run


def test_causes_crashes_and_reruns(conformance, tmp_path):
    report = conformance()
    assert "    2  ValueError: no room for N rows" in report
    assert "    2  crashed the process, or passed the time limit" in report
    assert report.endswith("1 passed (20.0% of those run), 4 failed, 1 skipped\n")
    (tmp_path / "tests/pallas/mended").touch()
    assert conformance("--last-failed", "-k", "mended").endswith("3 passed (60.0% of those run), 2 failed, 1 skipped\n")


def test_sample(conformance):
    assert conformance("-k", "mended", "--sample=1").endswith("1 failed, 0 skipped\n")
