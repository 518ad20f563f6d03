"""What `pallasim explain` does once its arguments are known."""

import io
import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TextIO, cast

from pallasim import catalog
from pallasim.catalog.foreign import read_records
from pallasim.catalog.records import to_record
from pallasim.report.entry import printable, render_matches

Form = Literal["best", "all", "json", "before", "after"]

_NO_MATCH = 1
_BAD_USAGE = 2


def answer_directly(arguments: Sequence[str]) -> int | None:
    """The exit status, or None if the arguments need the full parser, which takes longer to load than a search."""
    words = [argument for argument in arguments if argument != "--json"]
    if any(word.startswith("-") and word != "-" for word in words):
        return None
    return answer(words, "json" if "--json" in arguments else "best", [])


def answer(words: Sequence[str], form: Form, record_paths: Sequence[Path]) -> int:
    """Prints the explanation and returns the exit status."""
    foreign = []
    for path in record_paths:
        found, problems = read_records(path)
        for problem in problems:
            _complain(f"skipped {problem}" if found else problem)
        if not found:
            return _BAD_USAGE
        foreign += found
    try:
        with _input(" ".join(words or ["-"])) as stream:
            matches = catalog.explain(stream, foreign)
    except OSError as error:
        _complain(f"cannot read {error.filename}: {error.strerror}")
        return _BAD_USAGE
    if form == "json":
        print(json.dumps([to_record(match.entry) for match in matches], indent=2))
    if not matches:
        _complain("no entry matches this text. `pallasim catalog list` shows them all.")
        return _NO_MATCH
    if form in ("before", "after"):
        best = matches[0].entry
        if not isinstance(best, catalog.Entry):
            _complain(f"{best.code} is someone else's record and has no tested program")
            return _NO_MATCH
        print(best.example.before if form == "before" else best.example.after, end="")
    elif form != "json":
        width = min(shutil.get_terminal_size().columns, 100)
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        print(render_matches(matches, width=width, colour=colour, full=form == "all"))
    return 0


def _input(argument: str) -> TextIO:
    if argument == "-":
        if sys.stdin.isatty():
            _complain("paste the error, then press Ctrl-D")
        return _decoded(io.BufferedReader(cast(io.RawIOBase, sys.stdin.buffer)), "standard input")
    # A mistyped file name is reported as one, not searched for as a message.
    if os.path.exists(argument) or re.fullmatch(r"\S+\.(log|txt|out|err)|[.~]*/\S+", argument):
        return _decoded(open(argument, "rb"), argument)
    return io.StringIO(argument.encode(errors="replace").decode())


def _decoded(source: io.BufferedReader, name: str) -> TextIO:
    if not source.peek(1):
        _complain(f"{name} is empty; to capture an error, add 2>&1")
    return io.TextIOWrapper(source, encoding="utf-8", errors="replace")


def _complain(reason: str) -> None:
    print(printable(f"pallasim explain: {reason}"), file=sys.stderr)
