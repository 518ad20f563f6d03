"""`pallasim explain`: the cause and the fix for a code, a message or a log."""

import io
import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Annotated, NoReturn, TextIO

import typer

from pallasim import catalog
from pallasim.catalog.foreign import ForeignRecord, read_records
from pallasim.catalog.records import to_record
from pallasim.report.entry import printable, render_matches

_NO_MATCH = 1
_BAD_USAGE = 2


def explain(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TEXT | FILE | CODE]", help="Standard input is read if this is absent or -."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of ErrLookup records, best first.")] = False,
    records: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Also search the ErrLookup records in this file or directory."),
    ] = None,
    full: Annotated[bool, typer.Option("--all", help="Show every match in full, not only the best.")] = False,
    before: Annotated[bool, typer.Option("--before", help="Print only the program that has the error.")] = False,
    after: Annotated[bool, typer.Option("--after", help="Print only the corrected program.")] = False,
) -> None:
    """Explain an error and show its fix. Exits 1 if no entry matches."""
    if as_json + before + after > 1:
        _stop("give only one of --json, --before and --after", _BAD_USAGE)
    foreign = [record for path in records or () for record in _usable_records(path)]
    try:
        with _input(" ".join(words or ["-"])) as stream:
            matches = catalog.explain(stream, foreign)
    except OSError as error:
        _stop(f"cannot read {error.filename}: {error.strerror}", _BAD_USAGE)
    if as_json:
        typer.echo(json.dumps([to_record(match.entry) for match in matches], indent=2))
    if not matches:
        _stop("no entry matches this text. `pallasim catalog list` shows them all.", _NO_MATCH)
    if before or after:
        best = matches[0].entry
        if not isinstance(best, catalog.Entry):
            _stop(f"{best.code} is someone else's record and has no tested program", _NO_MATCH)
        typer.echo(best.example.before if before else best.example.after, nl=False)
    elif not as_json:
        width = min(shutil.get_terminal_size().columns, 100)
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        typer.echo(render_matches(matches, width=width, colour=colour, full=full))


def _input(argument: str) -> TextIO:
    if argument == "-":
        if sys.stdin.isatty():
            typer.echo("Paste the error, then press Ctrl-D.", err=True)
        return io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8", errors="replace")
    # A mistyped file name is reported as one, not searched for as a message.
    if os.path.exists(argument) or re.fullmatch(r"\S+\.(log|txt|out|err)|[.~]*/\S+", argument):
        return open(argument, encoding="utf-8", errors="replace")
    return io.StringIO(argument.encode(errors="replace").decode())


def _usable_records(path: Path) -> list[ForeignRecord]:
    found, problems = read_records(path)
    for problem in problems:
        typer.echo(printable(f"{'warning: skipped' if found else 'error:'} {problem}"), err=True)
    if not found:
        raise typer.Exit(_BAD_USAGE)
    return found


def _stop(reason: str, status: int) -> NoReturn:
    typer.echo(printable(f"pallasim explain: {reason}"), err=True)
    raise typer.Exit(status)
