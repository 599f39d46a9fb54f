"""A capture that has been read once: its facts at hand, its tables wherever they are kept."""

from dataclasses import dataclass

import pandas as pd

from tracekit.discover import Source
from tracekit.prepare import prepare
from tracekit.readers.base import TABLES, Info, Options


@dataclass(eq=False)
class Part:
    source: Source
    info: Info
    tables: dict[str, pd.DataFrame]

    @property
    def span(self) -> tuple[int, int]:
        return self.info.start_ns or 0, self.info.end_ns or 0

    def has(self, name: str) -> bool:
        return name in self.info.rows

    def table(self, name: str) -> pd.DataFrame:
        return self.tables[name] if self.has(name) else TABLES[name].empty()


def read_parts(source: Source, options: Options) -> list[Part]:
    captures = prepare(source.path, source.format, options)
    return [Part(source, capture.info, capture.tables) for capture in captures]
