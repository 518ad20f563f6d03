"""How findings read on a terminal."""

import io
import linecache
import sys

import pytest

from pallasim import Finding, Location
from pallasim.report import terminal


@pytest.fixture
def cell(monkeypatch):
    """Registers source that is in no file, as a notebook does."""

    def register(*lines):
        monkeypatch.setitem(linecache.cache, "<cell>", (0, None, [f"{line}\n" for line in lines], "<cell>"))
        return "<cell>"

    return register


def finding(*locations, message="trouble", **fields):
    return Finding("data-race", "read-before-wait", message, locations, **fields)


def test_layout(cell):
    file = cell("        fetch(i + 1).start()", "        out[...] += buffer[i]")
    race = finding(
        Location(file, 2, "reads buffer[1]", 20, 2, 29),
        Location(file, 1, "writes buffer[1]", 8, 1, 28),
        notes=("on tpu-v6e",),
        help="wait first",
        table=(("buffer", "size"), ("a", "1.5 MiB"), ("longer name", "4 B")),
        count=1200,
    )
    assert terminal.render([race]).splitlines() == [
        "error[read-before-wait]: trouble",
        "  ┌─ <cell>:2",
        " 2│   out[...] += buffer[i]",
        "  │               ^^^^^^^^^ reads buffer[1]",
        "  ┌─ <cell>:1",
        " 1│   fetch(i + 1).start()",
        "  │   -------------------- writes buffer[1]",
        "  │ buffer          size",
        "  │ a            1.5 MiB",
        "  │ longer name      4 B",
        "  = on tpu-v6e",
        "  = seen 1,200 times",
        "  = help: wait first. More: pallasim explain read-before-wait",
    ]


@pytest.mark.parametrize(
    ("source", "span", "underline"),
    [
        ("é = 漢[0]", (5, 1, 11), "    ^^^^^"),
        ("\tx = y", (5, 1, 6), "        ^"),
        ("  x = y", (0, 0, 0), "  ^^^^^"),
        ("x = f(a,", (4, 3, 1), "    ^^^^"),
        ("x", (40, 1, 50), "^"),
    ],
)
def test_carets(cell, source, span, underline):
    lines = terminal.render([finding(Location(cell(source), 1, "", *span))]).splitlines()
    assert lines[3] == f"  │ {underline}"


def test_missing_source_keeps_the_label():
    assert "  ┌─ gone.py:3\n  │ reads x\n" in terminal.render([finding(Location("gone.py", 3, "reads x"))])


def test_user_text_stays_text(cell, capsys):
    hostile = "[bold]:smile:\x1b[2J"
    terminal.print_findings([finding(Location(cell(hostile), 1, hostile), message=hostile, notes=(hostile,))])
    printed = capsys.readouterr().err
    assert printed.count(r"[bold]:smile:\x1b[2J") == 4
    assert "\x1b" not in printed


def test_colour_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    terminal.print_findings([finding()])
    assert "\x1b[" in sys.stderr.getvalue()


def test_summary():
    assert terminal.summary("h100", 1, 0, []) == "pallasim: 1 launch simulated on h100: no findings"
    assert "nothing was checked" in terminal.summary("h100", 0, 0, [])
    mixed = [finding(), finding(severity="warning"), finding(severity="warning")]
    assert terminal.summary("h100", 5, 2, mixed).endswith("1 error, 2 warnings; 2 left part of an output unwritten")
