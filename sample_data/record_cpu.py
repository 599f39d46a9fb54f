"""Record sample_data/cpu-gloo: a real two-rank DDP job on the CPU. Needs torch.

Each rank gives a Kineto trace and an execution trace of the same steps, in Megatron's layout.
"""

import gzip
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ExecutionTraceObserver, ProfilerActivity, profile, record_function
from torch.utils.data import DataLoader, TensorDataset

OUTPUT = Path(__file__).parent / "cpu-gloo"
RANKS, WAIT, WARM_UP, ACTIVE, BATCH = 2, 2, 1, 3, 32


def publish(source: Path, target: Path) -> None:
    """Compress a trace, without what names the machine or its user."""
    text = source.read_text()
    for key, value in {"traceName": target.stem, "host_name": "localhost"}.items():
        text = re.sub(rf'("{key}"\s*:\s*)"[^"]*"', rf'\1"{value}"', text)
    json.loads(text)
    for path in (source.parent, Path.home(), Path(sys.prefix), OUTPUT.resolve().parent):
        if f"{path}/" in text:
            raise RuntimeError(f"{target} would hold the local path {path}")
    target.parent.mkdir(parents=True, exist_ok=True)
    with gzip.GzipFile(target, "wb", mtime=0) as file:
        file.write(text.encode())


def train(rank: int, scratch: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=RANKS)
    layers = nn.Linear(64, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 10)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    samples = BATCH * (WAIT + WARM_UP + ACTIVE)
    data = TensorDataset(torch.randn(samples, 64), torch.randint(10, (samples,)))
    batches = iter(DataLoader(data, batch_size=BATCH))

    kineto, chakra = scratch / f"kineto-{rank}.json", scratch / f"chakra-{rank}.json"
    with profile(
        activities=[ProfilerActivity.CPU],
        schedule=torch.profiler.schedule(wait=WAIT, warmup=WARM_UP, active=ACTIVE, repeat=1),
        record_shapes=True,
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(kineto)),
        execution_trace_observer=ExecutionTraceObserver().register_callback(str(chakra)),
    ) as profiler:
        for _ in range(WAIT + WARM_UP + ACTIVE):
            inputs, labels = next(batches)
            optimizer.zero_grad()
            with record_function("forward"):
                loss = nn.functional.cross_entropy(model(inputs), labels)
            with record_function("backward"):
                loss.backward()
            optimizer.step()
            profiler.step()
    dist.destroy_process_group()
    publish(kineto, OUTPUT / "torch_profile" / f"rank-{rank}.json.gz")
    publish(chakra, OUTPUT / "chakra" / f"rank-{rank}.json.gz")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (Path(folder),), nprocs=RANKS)
