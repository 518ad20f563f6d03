"""Runs test files from a checkout under pallasim, and prints passed, failed by cause, warnings, and skipped.

    python tools/conformance.py ~/src/jax tpu_pallas_test tpu_ops_test --device tpu-v6e

The checkout supplies the tests and the test utilities that JAX's wheels lack. Everything else is the installed JAX.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from importlib.metadata import version
from pathlib import Path

TOOLS = Path(__file__).resolve().parent
Result = dict[str, str]  # test, outcome, reason, details, warnings


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="the root of a checkout of JAX or of a kernel library")
    parser.add_argument("files", nargs="+", help="test files: paths, or names under tests/pallas")
    parser.add_argument("--device", required=True)
    parser.add_argument("--devices", type=int, default=1, help="how many devices the tests see (1)")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="pytest's filter by name")
    parser.add_argument("--sample", type=int, default=0, metavar="N", help="run only N tests a file, chosen by --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--last-failed", "--lf", action="store_true", help="rerun the last run's failures only")
    parser.add_argument("--report", action="store_true", help="print the last run's results and run nothing")
    parser.add_argument("--show", metavar="TEXT", help="print in full the failures whose id or cause contains this")
    parser.add_argument("--time-limit", type=float, default=120, metavar="SECONDS", help="for one test (120)")
    parser.add_argument("--ignore", action="append", default=[], metavar="CODE", help="drop findings with this code")
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="test ids to print for a cause (3)")
    parser.add_argument("--results", type=Path, help="where results are kept (under build/conformance)")
    options = parser.parse_args()
    options.checkout = options.checkout.resolve()
    options.files = [locate(parser, options.checkout, name) for name in options.files]
    name = "-".join([options.device, f"x{options.devices}", version("jax"), *(file.stem for file in options.files)])
    options.results = (options.results or TOOLS.parent / "build" / "conformance" / name[:200]).resolve()
    if (options.last_failed or options.report) and not (options.results / "results.jsonl").exists():
        parser.error(f"no earlier results in {options.results}")
    return options


def locate(parser: argparse.ArgumentParser, checkout: Path, name: str) -> Path:
    for directory in (checkout / "tests" / "pallas", checkout, Path.cwd()):
        for path in (directory / name, directory / f"{name}.py"):
            if path.is_file():
                return path
    parser.error(f"no test file {name} in {checkout}")


def read_results(journal: Path) -> dict[str, Result]:
    """The last word on each test. One that was started and never finished took the process down."""
    return {result["test"]: result for result in map(json.loads, journal.read_text().splitlines())}


def run_tests(options: argparse.Namespace, journal: Path) -> None:
    """Runs pytest, and again on what is left whenever a test kills it."""
    only = None
    if options.last_failed:
        only = [test for test, result in read_results(journal).items() if result["outcome"] == "failed"]
    else:
        journal.write_text("")
    earlier_lines = len(journal.read_text().splitlines())
    plan_file, log_file = options.results / "plan.json", options.results / "pytest.log"
    command = [
        *(sys.executable, "-m", "pytest", *map(str, options.files), "-k", options.k),
        *("-p", "conformance_plugin", "-p", "no:cacheprovider", "-c", os.devnull, "--noconftest", "--assert=plain"),
        *(f"--rootdir={options.checkout}", "--continue-on-collection-errors", "--tb=short", "-q"),
        *(f"--pallasim={options.device}", f"--pallasim-devices={options.devices}"),
        *(f"--pallasim-ignore={code}" for code in options.ignore),
        f"--pallasim-timeout={0.8 * options.time_limit}",  # leaves a slow launch the time to say where it was
        f"--conformance-plan={plan_file}",
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TOOLS), *filter(None, [os.getenv("PYTHONPATH")])])}
    done: set[str] = set()
    with log_file.open("w") as log:
        while True:
            plan = {key: vars(options)[key] for key in ("checkout", "sample", "seed", "time_limit")}
            plan_file.write_text(json.dumps(plan | {"journal": journal, "only": only, "done": [*done]}, default=str))
            status = subprocess.call(command, cwd=options.results, env=environment, stdout=log, stderr=log)
            results = [json.loads(line) for line in journal.read_text().splitlines()[earlier_lines:]]
            attempted = {result["test"] for result in results}
            if attempted > done and "unfinished" in results[-1]:
                done = attempted
            elif status in (0, 1, 5):  # passed, failed, nothing selected
                return
            else:
                sys.exit(f"pytest stopped with status {status}:\n{log_file.read_text()[-3000:]}")


def cause_of(result: Result) -> str:
    """The failure's first line, without what differs between tests that fail for the same reason."""
    line = next((line.strip() for line in result["reason"].splitlines() if line.strip()), "")
    if line.startswith(("error[", "warning[")) and "unsupported" not in line:
        line = re.sub(r"`[^`]*`", "`_`", line)
    return re.sub(r"0x[0-9a-f]+|(?<![\w.])-?\d+(\.\d+)?(e[-+]?\d+)?", "N", line)[:160]


def print_report(results: list[Result], options: argparse.Namespace) -> None:
    by_cause = defaultdict(list)
    for result in results:
        if result["outcome"] == "failed":
            by_cause[cause_of(result)].append(result)
    for cause, failures in sorted(by_cause.items(), key=lambda pair: -len(pair[1])):
        if options.show is None:
            print(f"{len(failures):5}  {cause}")
            for failure in failures[: options.examples]:
                print(f"         {failure['test'].rpartition('/')[2]}")
        else:
            for failure in [f for f in failures if options.show in f["test"] + cause][: options.examples]:
                print(f"==== {failure['test']}\n{failure['details']}\n")
    warnings = Counter(line for result in results for line in result.get("warnings", "").splitlines())
    for warning, count in warnings.most_common() if options.show is None else ():
        print(f"{count:5}  {warning}")
    counts = Counter(result["outcome"] for result in results)
    ran = counts["passed"] + counts["failed"]
    share = f" ({counts['passed'] / ran:.1%} of those run)" if ran else ""
    print(f"{counts['passed']} passed{share}, {counts['failed']} failed, {counts['skipped']} skipped")


def main() -> int:
    options = parse_arguments()
    options.results.mkdir(parents=True, exist_ok=True)
    journal = options.results / "results.jsonl"
    if not options.report:
        run_tests(options, journal)
    results = [result for result in read_results(journal).values() if result["outcome"] != "collected"]
    print_report(results, options)
    return int(not results or any(result["outcome"] == "failed" for result in results))


if __name__ == "__main__":
    sys.exit(main())
