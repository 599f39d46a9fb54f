"""What the training loop logs: every iteration's time, loss and throughput."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from math import exp
from random import Random
from statistics import fmean

from . import job

PROFILER_OVERHEAD = 1.04
START_UP_MS = {1: 14_200.0, 2: 310.0, 3: 21.0, 4: 4.0}  # Compiling, autotuning, allocating.
EXPORT_MS = 850.0


@dataclass(frozen=True)
class Iteration:
    number: int
    ms: float  # As logged.
    ended: datetime
    loss: float
    grad_norm: float

    @property
    def learning_rate(self) -> float:
        return 3e-4 * min(1, self.number / 20)

    def line(self, timestamp: str, timing: str) -> str:
        """Megatron's line. `timing` is the elapsed time and the fields that follow it."""
        return (
            f"[{self.ended:{timestamp}}] iteration {self.number:8d}/{job.ITERATIONS:8d} | "
            f"consumed samples: {self.number * job.GLOBAL_BATCH:12d} | "
            f"elapsed time per iteration (ms): {timing} | "
            f"learning rate: {self.learning_rate:.6E} | global batch size: {job.GLOBAL_BATCH:5d} | "
            f"lm loss: {self.loss:.6E} | loss scale: 1.0 | grad norm: {self.grad_norm:.3f} | "
            "number of skipped iterations:   0 | number of nan iterations:   0 |"
        )


def tflops_per_gpu(ms: float) -> float:
    return job.STEP_FLOPS / (ms * 1e9 * job.WORLD)


def log_iterations(profiled_ns: dict[int, int], seed: int, primus: bool) -> list[Iteration]:
    """Extend the profiled steps to a whole run, in which the others lack the profiler's cost."""
    noise = Random(f"{seed} log")
    usual_ms = fmean(profiled_ns.values()) / 1e6 / PROFILER_OVERHEAD
    extra_ms = {
        **START_UP_MS,
        min(profiled_ns) - 1: 0.15 * usual_ms,  # The profiler's warm-up step.
        max(profiled_ns) + 1: EXPORT_MS,
    }
    clock = job.STARTED
    iterations: list[Iteration] = []
    for number in range(1, job.ITERATIONS + 1):
        ms = usual_ms * (0.99 + 0.01 * (noise.random() + noise.random())) + extra_ms.get(number, 0)
        if number in profiled_ns:
            ms = profiled_ns[number] / 1e6
        clock += timedelta(milliseconds=ms)
        if primus and number == 2:  # Megatron-LM does not reset its timer after iteration 1.
            ms = (iterations[0].ms + ms) / 2
        loss = 6.4 + 4.1 * exp(-number / 32) + 0.06 * noise.random()
        grad_norm = 0.8 + 5 * exp(-number / 15) + 0.3 * noise.random()
        iterations.append(Iteration(number, round(ms, 1 if primus else 3), clock, loss, grad_norm))
    return iterations
