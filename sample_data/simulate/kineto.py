"""Writes a simulated run as the PyTorch profiler would have: one Kineto file a rank."""

import gzip
import json
from datetime import timedelta
from pathlib import Path

from . import job
from .events import BASE_NS, RankEvents
from .simulation import Simulation


def header(sim: Simulation, rank: int) -> dict[str, object]:
    vendor = sim.vendor
    limits = {
        "maxThreadsPerBlock": 1024,
        "maxThreadsPerMultiprocessor": 2048,
        "regsPerBlock": 65536,
    }
    groups = [
        {
            "pg_name": groups.name(rank),
            "pg_desc": groups.description,
            "backend_config": "cuda:nccl",
            "pg_size": groups.size,
            "ranks": groups.ranks(rank),
        }
        for groups in job.GROUPS
    ]
    return {
        "schemaVersion": 1,
        "simulated": True,
        "deviceProperties": [
            {"id": i, **vendor.device, **limits} for i in range(vendor.gpus_per_node)
        ],
        **vendor.versions,
        "distributedInfo": {
            "backend": "nccl",
            "rank": rank,
            "world_size": job.WORLD,
            "pg_count": sum(len(groups.all()) for groups in job.GROUPS),
            "pg_config": groups,
            "nccl_version": "2.27.7",
        },
        "record_shapes": 1,
        "profile_memory": 1,
        "displayTimeUnit": "ms",
        "baseTimeNanoseconds": BASE_NS,
    }


def write_traces(sim: Simulation, folder: Path | str) -> list[Path]:
    """Write only the Kineto files, straight into `folder`. Returns their paths, by rank."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    began = sim.iterations[sim.steps.start - 2].ended
    began_ns = int(job.STARTED.timestamp()) * 10**9
    began_ns += (began - job.STARTED) // timedelta(microseconds=1) * 1000
    paths = []
    for rank, records in enumerate(sim.records):
        name = f"rank-{rank}.json"
        if sim.vendor.rocm:
            exported_ns = (int(job.STARTED.timestamp()) + 20) * 10**9 + rank * 1_337_113
            name = f"primus-megatron-exp[{job.NAME}]-rank[{rank}].{exported_ns}.pt.trace.json"
        keys = "".join(
            f'  "{key}": {json.dumps(value)},\n' for key, value in header(sim, rank).items()
        )
        events = ",\n".join(RankEvents(sim.vendor, rank, began_ns).format(records))
        text = f'{{\n{keys}  "traceEvents": [\n{events}\n  ],\n  "traceName": "{name}"\n}}\n'
        paths.append(Path(folder, f"{name}.gz"))
        with gzip.GzipFile(paths[-1], "wb", compresslevel=6, mtime=0) as file:
            file.write(text.encode())
    return paths
