"""Figures of execution traces."""

import pandas as pd
import plotly.graph_objects as go

from tracekit.plot import style

_NO_TRACE = "This needs a Chakra execution trace that has such nodes."
# The first of these that a table has values for is drawn: column -> axis title, unit, scale.
_MEASURES = {
    "gpu_total_ms": ("GPU time, summed over ranks (ms)", "ms", 1),
    "total_ms": ("duration, summed over ranks (ms)", "ms", 1),
    "count": ("nodes", "nodes", 1),
}
_VOLUME = {"bytes": ("volume, summed over ranks (MB)", "MB", 1e-6)}


def chakra_breakdown(table: pd.DataFrame, *, top: int = 15) -> go.Figure:
    """The first `top` rows: by volume for communication, else by time where known, else count."""
    style.require(table, "chakra_breakdown(run)", "count", "total_ms", "bytes")
    keys = list(table.columns[: table.columns.get_loc("count")])
    title = f"Nodes by {' and '.join(keys)}"
    if table.empty:
        return style.blank(table, title, _NO_TRACE)
    communication = bool({"collective", "group"} & set(keys))
    measures = (_VOLUME if communication else {}) | _MEASURES
    column = next(name for name in measures if table[name].sum() > 0)
    axis, unit, scale = measures[column]
    shown = table.head(top)
    colour = style.COLOURS["communication"] if communication else style.NEUTRAL
    values = shown[column].astype(float) * scale
    return style.bars(table, title, axis, style.row_labels(shown[keys]), values, unit, colour)


def chakra_chain(table: pd.DataFrame, *, top: int = 12) -> go.Figure:
    """What the longest chain of all ranks is made of."""
    style.require(table, "chakra_chain(run)", "rank", "name", "dur_ms", "cumulative_ms")
    if table.empty:
        why = "Nodes have no durations. Load the Kineto trace of the same process with them."
        return style.blank(table, "Longest dependency chain", why)
    rank = table["rank"].iloc[table["cumulative_ms"].argmax()]
    own = table[table["rank"] == rank]
    parts = own.groupby("name", observed=True)["dur_ms"].sum().nlargest(top)
    title = (
        f"Longest dependency chain: {own['dur_ms'].sum():,.2f} ms, {len(own):,} nodes, rank {rank}"
    )
    return style.bars(
        table, title, "time on the chain (ms)", style.labels(parts.index, 64), parts, "ms"
    )
