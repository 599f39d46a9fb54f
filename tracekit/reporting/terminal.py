"""The opening of a report as plain text."""

import shutil
import textwrap

from tracekit.reporting.content import Chapter
from tracekit.text import milliseconds, printable


def summary(chapter: Chapter) -> str:
    lines = [chapter.title + (" (SIMULATED: not hardware results)" if chapter.simulated else "")]
    lines += [f"  {key + ':':<16}{value}" for key, value in chapter.facts.items()]
    lines += ["", *chapter.answer]
    for share in chapter.shares:
        total = sum(share.parts.values()) or 1
        lines += ["", share.caption]
        lines += [
            f"  {name:<22}{milliseconds(value):>12}{100 * value / total:>7.1f}%"
            for name, value in share.parts.items()
        ]
    if chapter.problems:
        lines += ["", "Problems with the data"]
        lines += [f"  {row.severity}: {row.sentence}" for row in chapter.problems]
    width = min(max(shutil.get_terminal_size((100, 24)).columns, 60), 120)
    return "\n".join(_wrap(printable(line), width) for line in lines)


def _wrap(line: str, width: int) -> str:
    indent = " " * (len(line) - len(line.lstrip()) + 2)
    return textwrap.fill(
        line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
