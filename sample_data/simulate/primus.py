"""The run root that Primus leaves, with TensorBoard scalars off as they are by default."""

from datetime import datetime
from pathlib import Path
from statistics import fmean

from . import job
from .iterations import tflops_per_gpu
from .kineto import write_traces
from .simulation import Simulation

SKIPPED_IN_AVERAGES = 2


def arguments(sim: Simulation) -> dict[str, object]:
    return {
        **job.MODEL_SETTINGS,
        "accumulate_allreduce_grads_in_fp32": True,
        "data_parallel_size": job.DP,
        "disable_tensorboard": True,
        "global_batch_size": job.GLOBAL_BATCH,
        "group_query_attention": True,
        "log_avg_skip_iterations": SKIPPED_IN_AVERAGES,
        "log_interval": 1,
        "log_throughput": True,
        "micro_batch_size": 1,
        "num_experts": job.EXPERTS,
        "overlap_grad_reduce": sim.conditions.overlap,
        "overlap_param_gather": sim.conditions.overlap,
        "padded_vocab_size": job.VOCABULARY,
        "params_dtype": "torch.bfloat16",
        "profile": True,
        "profile_ranks": list(range(job.WORLD)),
        "profile_step_end": sim.steps.stop,
        "profile_step_start": sim.steps.start,
        "swiglu": True,
        "train_iters": job.ITERATIONS,
        "untie_embeddings_and_output_weights": True,
        "use_distributed_optimizer": True,
        "use_pytorch_profiler": True,
        "world_size": job.WORLD,
    }


def logged(time: datetime, source: str, text: str) -> str:
    rank = f"rank-{job.WORLD - 1}/{job.WORLD}"
    return f"[{time:%Y%m%d %H:%M:%S}][{rank}][DEBUG] [{source:->24}] : {text}"


def timing(times_ms: list[float]) -> str:
    """The last iteration's time and rates, each with its running average."""

    def pair(values: list[float]) -> str:
        averaged = values[SKIPPED_IN_AVERAGES:]
        return f"{values[-1]:.1f}" + (f"/{fmean(averaged):.1f}" if averaged else "")

    tflops = pair([tflops_per_gpu(ms) for ms in times_ms])
    text = f"{pair(times_ms)} | throughput per GPU (TFLOP/s/GPU): {tflops}"
    if len(times_ms) > SKIPPED_IN_AVERAGES:
        tokens = job.GLOBAL_BATCH * job.SEQUENCE / job.WORLD
        text += f"  | tokens per GPU (tokens/s/GPU): {pair([1e3 * tokens / ms for ms in times_ms])}"
    return text


def write_primus_run(sim: Simulation, folder: Path) -> None:
    write_traces(sim, folder / "tensorboard")
    dump = [
        "------------------------ arguments ------------------------",
        *(f"  {key + ' ':.<49} {value}" for key, value in sorted(arguments(sim).items())),
        "-------------------- end of arguments ---------------------",
    ]
    lines = [job.NOTICE, *(logged(job.STARTED, "arguments.py:1198", text) for text in dump)]
    used, total = job.RESERVED_BYTES / 2**30 + 3.4, sim.vendor.device["totalGlobalMem"] / 2**30
    memory = (
        " hip mem usage/free/total/usage_ratio: "
        f"{used:.2f}GB/{total - used:.2f}GB/{total:.2f}GB/{used / total:.2%}"
    )
    times_ms = [iteration.ms for iteration in sim.iterations]
    for iteration in sim.iterations:
        line = iteration.line("%Y-%m-%d %H:%M:%S.%f", timing(times_ms[: iteration.number]))
        lines.append(logged(iteration.ended, "utils.py:425", line + memory))
    log = folder / "logs" / "pre_trainer" / f"rank-{job.WORLD - 1}" / "debug.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text("\n".join(lines) + "\n")
