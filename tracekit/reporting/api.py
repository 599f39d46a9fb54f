"""`tk.report`."""

import os
from pathlib import Path

from tracekit.errors import TracekitError
from tracekit.output import destination
from tracekit.reporting.page import write_html
from tracekit.reporting.sections import chapter
from tracekit.run import Run


def report(run: Run, path: str | os.PathLike[str]) -> Path:
    """Write a run's report as one HTML file that needs no network, and return its path."""
    if not isinstance(run, Run):
        raise TracekitError("tk.report takes what tk.load returns.")
    target = destination(path, run.files["path"].tolist())
    write_html([chapter(run)], target)
    return target
