"""The instructions that a rank's host runs in a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .job import Groups

BF16, FLOAT = "c10::BFloat16", "float"
ITEM_BYTES = {BF16: 2, FLOAT: 4}


class Input(NamedTuple):
    """An op's argument, as the profiler records it. The default is None."""

    type: str = ""
    dims: Sequence[object] = ()
    value: str = ""


def tensor(*dims: int, dtype: str = BF16) -> Input:
    return Input(dtype, dims)


def scalar(value: object) -> Input:
    return Input("ScalarList" if isinstance(value, list) else "Scalar", value=str(value))


@dataclass(frozen=True, eq=False)
class Launch:
    """An op that puts one kernel, copy or fill on the compute stream."""

    op: str
    inputs: Sequence[Input]
    name: str
    category: str
    dur_ns: int
    size: int = 0  # Bytes, of copies and fills.
    blocks_host: bool = False


@dataclass(frozen=True, eq=False)
class Collective:
    """A call on its group's own stream. It starts after the compute work launched before it."""

    name: str
    groups: Groups
    dtype: str
    in_elements: int
    out_elements: int
    in_splits: Sequence[int] = ()
    out_splits: Sequence[int] = ()


@dataclass(frozen=True, eq=False)
class Wait:
    """Holds the compute stream until a collective has ended."""

    collective: Collective


@dataclass(frozen=True, eq=False)
class Allocate:
    size: int  # Negative to free.


@dataclass(frozen=True, eq=False)
class Range:
    """An annotation or an op around other instructions, after `host_ns` of its own work."""

    name: str
    body: Sequence["Instruction"] = ()
    cat: str = "user_annotation"
    host_ns: int = 4_000
    autograd: bool = False  # Whether the body runs on the autograd thread.


Instruction = Launch | Collective | Wait | Allocate | Range
