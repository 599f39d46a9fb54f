"""GPU memory over time, and what was live at its peak."""

import numpy as np
import pandas as pd

from tracekit import schema
from tracekit.errors import TracekitError
from tracekit.run import Run
from tracekit.traces import Numbers, RankTrace


def memory_usage(run: Run, *, ranks: Numbers = None, max_points: int | None = None) -> pd.DataFrame:
    """Allocated and reserved bytes after each allocator event, per rank and device.

    From a rank's snapshot if it has one, else from its trace's memory events. `max_points` thins
    each GPU's series to about that many, and keeps its peaks and its end.
    """
    if max_points is not None and max_points < 1:
        raise TracekitError(f"max_points must be at least 1, not {max_points}.")
    return run._label(schema.concat(run._traces.map(_levels, max_points, ranks=ranks)).copy())


def memory_peak(run: Run, *, ranks: Numbers = None) -> pd.DataFrame:
    """The blocks that were live at each GPU's peak, by source line. It needs a snapshot."""
    table = run._traces.table(_live, ranks=ranks)
    total = table.groupby(["rank", "device"])["bytes"].transform("sum")
    return run._label(table.assign(pct=100 * table["bytes"] / total))


def _levels(trace: RankTrace, max_points: int | None) -> pd.DataFrame:
    levels = trace.memory
    if max_points is None or len(levels) <= max_points:
        return levels
    by_device = levels.groupby("device")
    stretch = by_device.cumcount() * max_points // by_device["device"].transform("size")
    peaks = levels.groupby([levels["device"], stretch])["allocated_bytes"].idxmax()
    kept = np.r_[peaks, by_device["reserved_bytes"].idxmax(), by_device.tail(1).index]
    return levels.iloc[np.unique(kept)]


def _live(trace: RankTrace) -> pd.DataFrame:
    return trace.live
