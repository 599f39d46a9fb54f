"""One module a format. Each recognises a file by its first bytes and fills the schema's tables."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tracekit.readers import kineto
from tracekit.readers.base import Capture, Info, Options

HEAD_BYTES = 256 << 10


@dataclass(frozen=True)
class Format:
    """`peek` tells what it can from the first bytes, so that unwanted ranks are never parsed."""

    recognises: Callable[[bytes], bool]
    read: Callable[[Path, Options], list[Capture]]
    peek: Callable[[bytes], Info] = lambda head: Info()


FORMATS = {
    "kineto": Format(kineto.recognises, kineto.read, kineto.peek),
}


def read(path: Path, format_name: str, options: Options) -> list[Capture]:
    return FORMATS[format_name].read(path, options)
