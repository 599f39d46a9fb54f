"""DataFrame -> plotly Figure. `tk.plot.NAME` draws the result of `tk.NAME`, and never shows it."""

from tracekit.plot.chakra import chakra_breakdown, chakra_chain
from tracekit.plot.gpu import gpu_time, kernel_breakdown
from tracekit.plot.lanes import timeline
from tracekit.plot.memory import memory_peak, memory_usage
from tracekit.plot.step_time import step_histogram, step_stats, step_times

__all__ = [
    "chakra_breakdown",
    "chakra_chain",
    "gpu_time",
    "kernel_breakdown",
    "memory_peak",
    "memory_usage",
    "step_histogram",
    "step_stats",
    "step_times",
    "timeline",
]
