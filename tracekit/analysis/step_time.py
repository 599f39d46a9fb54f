"""How long a step takes: step by step, and as statistics."""

import numpy as np
import pandas as pd

from tracekit import schema
from tracekit.analysis.gpu_time import choose_steps
from tracekit.run import Run
from tracekit.text import plural
from tracekit.traces import Numbers

FEW_STEPS = 5
_METRICS = ("step_ms",)


def step_times(run: Run, *, ranks: Numbers = None, steps: Numbers = None) -> pd.DataFrame:
    """A row per step. `excluded` says why a step is left out of statistics, or is NA."""
    return run._label(profiled_times(run, ranks, steps))


def profiled_times(run: Run, ranks: Numbers = None, steps: Numbers = None) -> pd.DataFrame:
    """Each profiled step, averaged over the ranks on which it is complete."""
    table = run.steps
    table = table[table["rank"].isin(run._traces.select(ranks))]
    if chosen := choose_steps(run, steps):
        table = table[table["step"].isin(chosen)]
    counted = table["complete"] | ~table.groupby("step")["complete"].transform("any").astype(bool)
    grouped = table[counted].groupby("step")
    first = grouped[["complete", "phase", "note"]].first()
    phase = first["phase"].astype(object).where(grouped["phase"].nunique() < 2, "mixed")
    note = first["note"].astype(object)
    return schema.STEP_TIMES.build(
        {
            "step": first.index.to_numpy(),
            "step_ms": grouped["dur_ns"].mean().to_numpy() / schema.NS_PER_MS,
            "source": ["profiled"] * len(first),
            "phase": phase,
            "excluded": ("incomplete: " + note.fillna("")).where(~first["complete"]),
            "note": note.where(first["complete"]),
        }
    )


def step_stats(run: Run, *, ranks: Numbers = None, steps: Numbers = None) -> pd.DataFrame:
    """Statistics of the steps that are not excluded: a row per metric, and per phase in a server.

    `std` is the population one, and percentiles interpolate linearly.
    """
    return run._label(summarise(step_times(run, ranks=ranks, steps=steps)))


def summarise(times: pd.DataFrame) -> pd.DataFrame:
    kept = times[times["excluded"].isna()]
    source = times["source"].iloc[0] if len(times) else None
    if kept.empty:
        why = f"all {plural(len(times), 'step')} excluded" if len(times) else "the run has no steps"
        return schema.STEP_STATS.from_rows([("step_ms", 0, *[np.nan] * 7, source, None, why)])
    rows = []
    for _, same in kept.groupby("phase", observed=True, dropna=False):
        for metric in _METRICS:
            values = same[metric].to_numpy(dtype=float)
            if len(values := values[np.isfinite(values)]):
                spread = values.min(), values.max(), values.std(), *np.percentile(values, [95, 99])
                notes = [f"only {plural(len(values), 'step')}"] * (len(values) < FEW_STEPS)
                notes += same["note"].dropna().unique().tolist()
                centre = len(values), values.mean(), np.median(values)
                about = source, same["phase"].iloc[0], "; ".join(notes) or None
                rows.append((metric, *centre, *spread, *about))
    return schema.STEP_STATS.from_rows(rows)
