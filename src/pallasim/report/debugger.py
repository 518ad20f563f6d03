"""Opens pdb at a finding's line, in a stand-in for the kernel's frame that holds its buffers."""

import ast
import keyword
import pdb
import sys
from types import TracebackType
from typing import Any

import numpy as np

from pallasim.events import Snapshot
from pallasim.findings import Location
from pallasim.report import terminal


class _Debugger(pdb.Pdb):
    """Nothing runs after the stop, so there is nothing to trace."""

    has_quit = False

    def set_quit(self) -> None:
        self.has_quit = True


def debug(snapshot: Snapshot) -> bool:
    """Whether the program is to go on."""
    sys.stdout.flush()
    terminal.print_findings([snapshot.finding])
    named = {
        name: array for name, array in snapshot.buffers.items() if name.isidentifier() and not keyword.iskeyword(name)
    }
    names = {"np": np, "buffers": snapshot.buffers, "finding": snapshot.finding, "grid_step": snapshot.step}
    terminal.print_problem(
        f"stopped in `{snapshot.kernel}`, with {', '.join([*named, *names])}. `c` goes on and `q` ends the program",
        "note",
    )
    debugger = _Debugger(nosigint=True)
    debugger.reset()
    site = next(iter(snapshot.finding.locations), Location("<unknown>", 1))
    debugger.interaction(None, _frame_at(site, snapshot.kernel, names | named))
    return not debugger.has_quit


def _frame_at(site: Location, function: str, names: dict[str, Any]) -> TracebackType | None:
    tree = ast.increment_lineno(ast.parse("raise SystemExit"), max(site.line, 1) - 1)
    code = compile(tree, site.file, "exec").replace(co_name=function)
    try:
        exec(code, names)
    except SystemExit as stop:
        return stop.__traceback__ and stop.__traceback__.tb_next
    return None
