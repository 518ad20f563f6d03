"""`pallasim run`, in a process of its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = [sys.executable, "-m", "pallasim"]
ON_TPU = ["run", "--device", "tpu-v6e"]


@pytest.fixture
def start(tmp_path):
    """Starts the command in a directory that holds `script.py`, with none of the suite's settings for JAX."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])

    def start(script, *words):
        (tmp_path / "script.py").write_text(f"import os, sys\n{script}\n")
        return subprocess.Popen(
            [*COMMAND, *words],
            cwd=tmp_path,
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    return start


@pytest.fixture
def run(start):
    def run(script, *words):
        process = start(script, *(words or [*ON_TPU, "script.py"]))
        out, err = process.communicate()
        return process.returncode, out, err

    return run


@pytest.mark.parametrize("target", [["script.py"], ["-m", "script"]])
def test_clean_program_with_its_own_arguments(run, target):
    script = "import jax, programs; programs.clean(); print(__name__, jax.device_count(), *sys.argv[1:])"
    result = run(script, *ON_TPU, "--devices", "3", *target, "--seed", "x", "--help")
    assert result == (0, "__main__ 3 --seed x --help\n", "pallasim: 1 launch simulated on tpu-v6e: no findings\n")


def test_a_finding_fails_a_program_that_exits_cleanly(run):
    status, out, err = run("import programs; programs.racy(); sys.exit(0)")
    assert (status, out) == (1, "")
    assert err.startswith("error[read-before-wait]") and "\x1b" not in err
    assert "1 launch simulated on tpu-v6e: 1 error" in err


def test_a_thread_that_outlives_the_script_is_checked(run):
    status, _, err = run("import programs, threading; threading.Timer(0.2, programs.racy).start()")
    assert status == 1 and "error[read-before-wait]" in err


ENDINGS = {
    "thread after exit": ("threading.Timer(0.2, programs.racy).start(); sys.exit()", 1),
    "exit handler": ("atexit.register(programs.racy)", 1),
    "closed streams": ("programs.racy(); sys.stdout.close(); sys.stderr.close(); os.close(2)", 1),
    "replaced stderr": ("sys.stderr = open(os.devnull, 'w'); programs.racy()", 1),
    "broken stdout": ("r, w = os.pipe(); os.close(r); programs.racy(); sys.stdout = open(w, 'w'); print()", 1),
    "os._exit": ("programs.racy(); os._exit(0)", 1),
    "os._exit in a block": ("pallasim.simulate('tpu-v4')(lambda: (programs.racy(), os._exit(3)))()", 3),
    "exec": ("programs.racy(); os.execlp('true', 'true')", 1),
    "SIGTERM": ("programs.racy(); signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
    "fork": ("def work(): programs.racy()\nmultiprocessing.get_context('fork').Pool(1).apply(work)", 1),
}


@pytest.mark.parametrize(("ending", "status"), ENDINGS.values(), ids=ENDINGS)
def test_no_ending_loses_a_finding(run, ending, status):
    result = run(f"import atexit, multiprocessing, pallasim, programs, signal, threading\n{ending}")
    assert result[0] == status and result[2].count("error[read-before-wait]") == 1
    assert "pallasim: 1 launch simulated on tpu-v6e" in result[2] and "Traceback" not in result[2]


def test_a_clean_program_keeps_its_abrupt_ending(run):
    status, out, err = run("import programs; programs.clean(); os.execlp('echo', 'echo', 'replaced')")
    assert (status, out, err) == (0, "replaced\n", "pallasim: 1 launch simulated on tpu-v6e: no findings\n")


def test_a_refusal_in_an_exit_handler_fails_the_run(run):
    status, _, err = run("import atexit, programs; atexit.register(programs.refused)")
    assert status == 1 and "source[...]" in err


@pytest.mark.parametrize(("options", "status"), [([], 0), (["--strict"], 1)])
def test_warnings(run, options, status):
    result = run("import programs; programs.warned()", *ON_TPU, *options, "script.py")
    assert result[0] == status and result[2].startswith("warning[")


@pytest.mark.parametrize(("options", "kept"), [([], False), (["--precision", "full"], True)])
def test_precision(run, options, kept):
    assert run("import programs; print(programs.keeps_float32())", *ON_TPU, *options, "script.py")[1] == f"{kept}\n"


def test_a_refusal_is_a_finding_and_no_traceback(run):
    status, _, err = run("import programs; programs.refused()")
    assert status == 1 and "source[...]" in err and "Traceback" not in err


def test_own_status_passes_through_and_no_launch_is_a_warning(run):
    status, _, err = run("sys.exit(7)")
    assert status == 7 and "nothing was checked" in err


def test_a_status_whose_low_byte_is_zero_is_still_a_failure(run):
    assert run("import programs; programs.racy(); sys.exit(256)")[0] == 1


def test_an_error_from_jax_gets_its_fix(run):
    script = """
import programs
from jax.experimental import pallas as pl
def kernel(out):
    if pl.program_id(0) == 0:
        pass
pl.pallas_call(kernel, out_shape=programs.BLOCK, grid=(2,))()
"""
    status, _, err = run(script)
    assert status == 1 and "More: pallasim explain" in err
    assert "script.py" in err.splitlines()[1] and "runpy" not in err


def test_variables_set_before_importing_jax_count(run):
    script = """
os.environ.update(JAX_ENABLE_X64="1", JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="tpu")
import jax
print(jax.numpy.ones(1).dtype, jax.device_count(), jax.default_backend())
"""
    assert run(script)[:2] == (0, "float64 4 tpu\n")


def test_ctrl_c_stops_a_running_launch(start, request):
    # A suite that runs as a background job ignores Ctrl-C, and its children would inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    script = """
import programs, threading
programs.clean()
threading.Timer(1, print, ["running"], {"flush": True}).start()
programs.endless().block_until_ready()
"""
    with start(script, *ON_TPU, "script.py") as process:
        try:
            assert process.stdout.readline() == "running\n"
            process.send_signal(signal.SIGINT)
            _, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 130 and "interrupted" in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([*ON_TPU, "absent.py"], "no such script: absent.py"),
        ([*ON_TPU, "-m", "absent"], "no module named 'absent'"),
        ([*ON_TPU, "-m", "json.absent"], "json.absent"),
        ([*ON_TPU, "--schedules", "0", "script.py"], "schedules must be"),
        ([*ON_TPU, "--threads", "0", "script.py"], "threads must be"),
        ([*ON_TPU, "--precision", "high", "script.py"], "precision must be one of"),
        ([*ON_TPU, "--device", "h100", "script.py"], "give --device once"),
        (["run", "--device", "tpu-v1", "script.py"], "the known ones are"),
        (["run", "script.py"], "--device"),
    ],
)
def test_wrong_usage(run, words, complaint):
    status, out, err = run("print('ran')", *words)
    assert (status, out) == (2, "")
    assert complaint in err and "Traceback" not in err


def test_the_command_starts_without_heavy_imports():
    code = "import sys, pallasim.cli; print(*{'jax', 'numpy', 'rich', 'jinja2'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
