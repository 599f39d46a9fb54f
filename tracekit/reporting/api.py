"""`tk.report`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError
from tracekit.output import destination
from tracekit.reporting.comparison import comparison
from tracekit.reporting.content import Chapter
from tracekit.reporting.page import write_html
from tracekit.reporting.sections import chapter
from tracekit.run import Run


def report(run: Run | Sequence[Run], path: str | os.PathLike[str]) -> Path:
    """Write a report as one HTML file that needs no network, and return its path.

    Of several runs, the first is compared with each other one, and then each has a chapter.
    """
    runs: list[Any] = list(run) if isinstance(run, list | tuple) else [run]
    if not runs or not all(isinstance(one, Run) for one in runs):
        raise TracekitError("tk.report takes what tk.load returns, or a list of them.")
    target = destination(path, [file for one in runs for file in one.files["path"]])
    write_html(chapters(runs), target)
    return target


def chapters(runs: list[Run]) -> list[Chapter]:
    """The workers of one server do different work, so they are not compared."""
    rivals = [
        other for other in runs[1:] if not (other._worker and other._worker != runs[0]._worker)
    ]
    return [comparison(runs[0], other) for other in rivals] + [chapter(run) for run in runs]
