"""Chosen ranks and steps as one small Chrome trace, for the Perfetto viewer."""

import gzip
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tracekit import intervals, link
from tracekit.analysis.gpu_time import choose_steps
from tracekit.errors import TracekitError
from tracekit.intervals import Spans
from tracekit.output import destination, whole_file
from tracekit.run import Run
from tracekit.traces import Numbers, RankTrace

_GPU_ARGS = ("name", "step", "op", "shape", "bytes", "collective")


def to_perfetto(
    run: Run, path: str | os.PathLike[str], *, ranks: Numbers = None, steps: Numbers = None
) -> Path:
    """Write a trace to open in Perfetto, gzipped if `path` ends in .gz, and return its path.

    Each rank is a process with its streams and threads, and arrows lead from launches to kernels.
    Times count from the first event. Python frames are left out.
    """
    target = destination(path, run.files["path"].tolist())
    chosen = choose_steps(run, steps)
    traced = [rank for rank in run._traces.select(ranks) if run._traces.parts[rank][0].has("gpu")]
    if not traced:
        raise TracekitError(f"{run.name} has no Kineto or nsys trace of those ranks to export.")
    tables = run._traces.map(_events, chosen, ranks=traced)
    origin = min(
        (table["start_ns"].min() for pair in tables for table in pair if len(table)), default=0
    )
    opener: Any = gzip.open if target.suffix == ".gz" else open
    with whole_file(target) as scratch, opener(scratch, "wt", encoding="utf-8") as file:
        file.write('{"displayTimeUnit": "ms", "traceEvents": [')
        for number, (rank, (gpu, host)) in enumerate(zip(traced, tables, strict=True)):
            name = f"rank {rank}" + " (simulated)" * run.simulated
            events = _chrome_events(rank + 1, name, gpu, host, origin)
            file.write("," * bool(number) + ",\n".join(map(json.dumps, events)))
        file.write("]}\n")
    return target


def _events(trace: RankTrace, steps: tuple[int, ...] | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """What the steps launched or overlaps their windows, and the host events of their ranges."""
    gpu, host = trace.gpu, trace.host
    wanted = (host["kind"] != "python").to_numpy()
    if steps:
        own = trace.steps[trace.steps["step"].isin(steps)]
        began = own["host_start_ns"].to_numpy()
        wanted = wanted & (
            intervals.locate(
                began, began + own["host_dur_ns"].to_numpy(), host["start_ns"].to_numpy()
            )
            >= 0
        )
        running = Spans.union(*link.bounds(own)).within(*link.bounds(gpu)) > 0
        gpu = gpu[running | gpu["step"].isin(steps).to_numpy()]
    return gpu, host.loc[wanted, ["thread", "name", "kind", "start_ns", "dur_ns"]]


def _chrome_events(
    pid: int, name: str, gpu: pd.DataFrame, host: pd.DataFrame, origin: int
) -> Iterator[dict[str, Any]]:
    def span(row: dict[str, Any], tid: int) -> dict[str, Any]:
        times = {"ts": (row["start_ns"] - int(origin)) / 1000, "dur": row["dur_ns"] / 1000}
        return {"ph": "X", "pid": pid, "tid": tid, **times}

    def label(kind: str, text: str, tid: int = 0) -> dict[str, Any]:
        return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": text}}

    yield label("process_name", name)
    # The viewer wants 32-bit thread ids that no two processes share.
    tids: dict[str, int] = {}

    def tid_of(lane: str) -> Iterator[dict[str, Any]]:
        if lane not in tids:
            tids[lane] = pid * 1024 + len(tids)
            yield label("thread_name", lane, tids[lane])

    launches = {}
    for row_number, row in zip(host.index, host.to_dict("records"), strict=True):
        lane = f"thread {row['thread']}" + " GIL" * (row["kind"] == "gil")
        yield from tid_of(lane)
        yield (event := span(row, tids[lane]) | {"name": row["name"], "cat": row["kind"]})
        launches[row_number] = event
    for flow, (row, level) in enumerate(zip(gpu.to_dict("records"), _levels(gpu), strict=True)):
        lane = f"GPU {row['device']} stream {row['stream']}" + f" (overlap {level})" * bool(level)
        yield from tid_of(lane)
        args = {key: row[key] for key in _GPU_ARGS if pd.notna(row[key])}
        yield (
            event := span(row, tids[lane])
            | {"name": row["short_name"], "cat": row["category"], "args": args}
        )
        if launch := launches.get(row["launch_row"]):
            arrow = {"cat": "launch", "name": "launch", "id": pid << 32 | flow, "pid": pid}
            yield arrow | {"ph": "s", "tid": launch["tid"], "ts": launch["ts"]}
            yield arrow | {"ph": "f", "bp": "e", "tid": event["tid"], "ts": event["ts"]}


def _levels(gpu: pd.DataFrame) -> list[int]:
    """The viewer drops a slice that overlaps another on its track, so that gets a track below."""
    levels = np.zeros(len(gpu), dtype=int)
    start, end = link.bounds(gpu)
    for rows in gpu.groupby(["device", "stream"], dropna=False).indices.values():
        while len(rows := rows[1:][start[rows[1:]] < np.maximum.accumulate(end[rows])[:-1]]):
            levels[rows] += 1
    return levels.tolist()
