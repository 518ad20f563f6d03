"""All that the page and the trace are made from."""

import html
from dataclasses import dataclass
from pathlib import Path

from pallasim.events import Launch
from pallasim.findings import Finding, UsageError

_FRAME_HEIGHT = 760


@dataclass(frozen=True)
class Report:
    devices: list[str]
    launch_count: int
    findings: list[Finding]
    launches: list[Launch]
    ending: str = ""  # if the run did not reach its end

    def write(self, page: Path | None, trace: Path | None) -> None:
        from pallasim.report.page import render_page
        from pallasim.report.trace import render_trace

        for path, render in ((page, render_page), (trace, render_trace)):
            try:
                if path:
                    path.write_text(render(self), "utf-8", "replace")
            except OSError as error:
                raise UsageError(f"cannot write {path}: {error.strerror}") from error

    def as_frame(self) -> str:
        """For a notebook, whose styles and scripts it then cannot meet."""
        from pallasim.report.page import render_page

        style = f"width: 100%; height: {_FRAME_HEIGHT}px; border: 0; resize: vertical"
        source = html.escape(render_page(self))
        return (
            f'<div><iframe title="pallasim" sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe></div>'
        )
