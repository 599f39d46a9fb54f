"""Run jobs as whole processes and measure their time and peak memory."""

import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

TRACEKIT_JOB = """
import sys, tracekit as tk
run = tk.load(sys.argv[1], {options})
assert len(tk.gpu_time(run)) and len(tk.kernel_breakdown(run))
"""

HTA_JOB = """
import os, sys
from hta.trace_analysis import TraceAnalysis
path = os.path.abspath(sys.argv[1])
if os.path.isdir(path):
    trace = TraceAnalysis(trace_dir=path)
else:
    trace = TraceAnalysis(trace_files={0: path}, trace_dir=os.path.dirname(path))
trace.get_temporal_breakdown(visualize=False)
trace.get_comm_comp_overlap(visualize=False)
trace.get_gpu_kernel_breakdown(visualize=False)
"""

# A child's peak memory starts at its parent's, so jobs are started by a small process.
_LAUNCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass(frozen=True)
class Result:
    """`peak_mb` is the resident memory of the job's largest process."""

    seconds: float
    peak_mb: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_mb:,.0f} MB"


def measure(
    code: str, *args: object, python: str | Path = sys.executable, repeats: int = 1
) -> Result:
    """The median of `repeats` runs of a Python program, start-up and imports included."""
    results = []
    for _ in range(repeats):
        command = [sys.executable, "-S", "-c", _LAUNCHER, python, "-c", code, *map(str, args)]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        if done.returncode:
            sys.exit(f"This job failed:\n{code}")
        seconds, peak = map(float, done.stdout.split())
        results.append(Result(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6))
    return sorted(results, key=lambda result: result.seconds)[len(results) // 2]


def hta_python() -> Path:
    """HTA 0.5.0 needs pandas 2, so it has an environment of its own."""
    folder = ROOT / ".venv-hta"
    python, ready = folder / "bin" / "python", folder / "ready"
    if not ready.exists():
        venv.create(folder, with_pip=True)
        packages = ["holistictraceanalysis==0.5.0", "pandas<3"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        ready.touch()
    return python
