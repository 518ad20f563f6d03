"""Writes a report to files, or shows it in a notebook. The renderers are imported only then."""

import html
from pathlib import Path

from pallasim.findings import UsageError
from pallasim.report.reports import Report

_FRAME_HEIGHT = 760


def write_files(report: Report, page: Path | None, trace: Path | None) -> None:
    from pallasim.report.page import render_page
    from pallasim.report.trace import render_trace

    for path, render in ((page, render_page), (trace, render_trace)):
        try:
            if path:
                path.write_text(render(report), "utf-8", "replace")
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error


def notebook_frame(report: Report) -> str:
    """In a frame, the page cannot meet the notebook's styles and scripts."""
    from pallasim.report.page import render_page

    style = f"width: 100%; height: {_FRAME_HEIGHT}px; border: 0; resize: vertical"
    source = html.escape(render_page(report))
    return f'<div><iframe title="pallasim" sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe></div>'
