"""Measures how `pallasim explain` starts, against `import jax`, and how it grows with the size of a log."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

MESSAGE = "ValueError: Cannot store scalars to VMEM"
NOISE = "2026-03-01T10:00:00.123Z \x1b[32mINFO\x1b[0m [trainer.py:120] the kernel took 12 ms for shape (8, 128)\n"


def cpu_seconds(scratch: Path, *arguments: str, repeats: int) -> float:
    """The least CPU time of several runs, with every module's byte code cached."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "cache")}
    times = []
    for _ in range(repeats):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
        times.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return min(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        baseline = cpu_seconds(scratch, "-c", "import jax", repeats=8)
        start = cpu_seconds(scratch, "-m", "pallasim", "explain", MESSAGE, repeats=8)
        print(f"import jax: {baseline:.3f} s\none message: {start:.3f} s, {start / baseline:.2f} of that")
        for megabytes in (5, 50):
            log = scratch / "run.log"
            log.write_text(NOISE * (megabytes * 10**6 // len(NOISE)) + MESSAGE)
            print(f"{megabytes} MB log: {cpu_seconds(scratch, '-m', 'pallasim', 'explain', str(log), repeats=2):.2f} s")


if __name__ == "__main__":
    main()
