"""Tiny traces, small enough to work out on paper. Times are in microseconds."""

import gzip
import json
from itertools import count

import pandas as pd

import tracekit as tk

GEMM = "nvjet_tst_128x128_64x4_1x1_v_bz_TNT"
NCCL = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"
_ids = count(1000)


def event(cat, name, start, end, pid=1, tid=1, **args):
    return {
        "ph": "X",
        "cat": cat,
        "name": name,
        "pid": pid,
        "tid": tid,
        "ts": start,
        "dur": round(end - start, 3),
        "args": args,
    }


def op(name, start, end, **rest):
    return event("cpu_op", name, start, end, **rest)


def annotation(name, start, end, **rest):
    return event("user_annotation", name, start, end, **rest)


def step(number, start, end):
    return annotation(f"ProfilerStep#{number}", start, end)


def kernel(start, end, name=GEMM, stream=7, device=0, cat="kernel", **args):
    return event(cat, name, start, end, device, stream, device=device, stream=stream, **args)


def launch(at, correlation, name="cudaLaunchKernel", tid=1):
    return event("cuda_runtime", name, at, at + 1, tid=tid, correlation=correlation)


def launched(at, start, end, name=GEMM, tid=1, **rest):
    """A kernel with its launch."""
    correlation = next(_ids)
    return [
        launch(at, correlation, tid=tid),
        kernel(start, end, name, correlation=correlation, **rest),
    ]


def flat(events):
    return [e for item in events for e in (flat(item) if isinstance(item, list) else [item])]


def document(*events, rank=None, **header):
    if rank is not None:
        header["distributedInfo"] = {"rank": rank}
    return {"schemaVersion": 1, **header, "traceEvents": flat(events)}


def write(path, *events, **header):
    data = json.dumps(document(*events, **header)).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def load(folder, *events, **options):
    return tk.load(write(folder / "trace.json", *events, rank=0), **options)


def codes(run):
    """Problem code -> count."""
    return run.problems.groupby("code", observed=True)["count"].sum().to_dict()


def values(column):
    return [None if pd.isna(value) else value for value in column]


def micros(column):
    """A column of nanoseconds or milliseconds in microseconds."""
    return [round(value * (1e-3 if column.name.endswith("_ns") else 1e3), 6) for value in column]


def assert_same_tables(a, b):
    for table in ("gpu_events", "host_events", "steps"):
        pd.testing.assert_frame_equal(getattr(a, table), getattr(b, table))


def event_file(path, series, began=1000.0, texts=None, restart_at=None):
    """A TensorBoard file from {tag: {step: value}}, written at a second a step."""
    from tensorboard.compat.proto import event_pb2, summary_pb2
    from tensorboard.plugins.text.summary_v2 import text_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

    events = [event_pb2.Event(wall_time=began, file_version="brain.Event:2")]
    if restart_at is not None:
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        events.append(event_pb2.Event(wall_time=began, step=restart_at, session_log=start))
    for key, value in (texts or {}).items():
        events.append(event_pb2.Event(summary=text_pb(f"{key}/text_summary", str(value))))
    for number, tag, value in sorted(
        (s, t, v) for t, own in series.items() for s, v in own.items()
    ):
        summary = summary_pb2.Summary(value=[{"tag": tag, "simple_value": value}])
        events.append(event_pb2.Event(wall_time=began + number, step=number, summary=summary))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for record in events:
            RecordWriter(file).write(record.SerializeToString())
    return path


def text_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def megatron_log(times_ms, prefix="", **arguments):
    lines = [f"  {key} ........ {value}" for key, value in arguments.items()]
    lines += [
        f" iteration {n:8d}/     100 | consumed samples: {8 * n} | elapsed time per iteration "
        f"(ms): {ms} | global batch size:     8 | lm loss: 7.5E+00 |"
        for n, ms in times_ms.items()
    ]
    return "".join(f"{prefix}{line}\n" for line in lines)
