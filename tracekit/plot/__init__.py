"""DataFrame -> plotly Figure. `tk.plot.NAME` draws the result of `tk.NAME`, and never shows it."""

from tracekit.plot.gpu import gpu_time, kernel_breakdown
from tracekit.plot.lanes import timeline
from tracekit.plot.step_time import step_histogram, step_stats, step_times

__all__ = ["gpu_time", "kernel_breakdown", "step_histogram", "step_stats", "step_times", "timeline"]
