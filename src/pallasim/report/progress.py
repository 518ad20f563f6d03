"""A bar over the grid steps of a long launch."""

import sys
from typing import TYPE_CHECKING

from rich.console import Console

from pallasim.events import Progress
from pallasim.report.terminal import printable

if TYPE_CHECKING:
    import rich.progress


class ProgressBar:
    def __init__(self) -> None:
        self._bar: rich.progress.Progress | None = None

    @staticmethod
    def on_terminal() -> "ProgressBar | None":
        return ProgressBar() if sys.stderr and sys.stderr.isatty() else None

    def __call__(self, progress: Progress | None) -> None:
        """None takes the bar away."""
        if progress is None:
            if self._bar:
                self._bar.stop()
            self._bar = None
            return
        bar = self._bar = self._bar or _start()
        has_grid = progress.steps_in_all > 1
        bar.update(
            bar.task_ids[0],
            description=printable(progress.kernel) + (" (again, to check it)" if progress.is_rerun else ""),
            total=progress.steps_in_all if has_grid else None,
            completed=max(progress.steps_begun - 1, 0),
            state=f"step {progress.steps_begun:,} of {progress.steps_in_all:,}, " * has_grid
            + f"{progress.seconds:.0f} s",
            refresh=True,
        )


def _start() -> "rich.progress.Progress":
    from rich.progress import BarColumn, TextColumn
    from rich.progress import Progress as Bar

    bar = Bar(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[state]}"),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # so that a kernel's prints go above the bar, and a pipe still gets them
    )
    bar.add_task("", total=None, state="")
    bar.start()
    return bar
