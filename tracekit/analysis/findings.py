"""What costs most, with evidence and advice. Each rule is one small function."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tracekit import schema
from tracekit.analysis import results, waiting
from tracekit.analysis.arguments import of_runs
from tracekit.analysis.collectives import matched_calls
from tracekit.analysis.exclusive import time_by
from tracekit.analysis.idle import idle_times
from tracekit.analysis.roofline import roofline
from tracekit.analysis.step_time import step_times
from tracekit.analysis.stragglers import cause
from tracekit.analysis.typical import Scope, scopes
from tracekit.run import Run
from tracekit.text import clip, plural, some
from tracekit.text import milliseconds as ms
from tracekit.traces import Numbers

_LEAST_PCT = 1.0  # A smaller cost is not reported.
# Problems that make a trace's figures doubtful, or leave part of them out.
_DOUBTS = (
    *("truncated", "corrupt", "dropped_records", "no_timestamp", "missing_gpu_work"),
    *("impossible_duration", "unreliable_step", "graph_level", "no_steps", "no_shapes"),
)
# A compute-bound GEMM this large is slow under the first share of peak, and could reach the second.
_LARGE_GEMM_GFLOP, _SLOW_GEMM_PCT, _GOOD_GEMM_PCT = 5, 20, 50
# For each kind of parallelism, the settings that hide its communication, and what else helps.
_BY_ROLE = {
    "DP": (
        ("overlap_grad_reduce", "overlap_param_gather"),
        "tune the bucket size or use more micro-batches a step",
    ),
    "TP": (("tp_comm_overlap",), "lower the tensor-parallel size"),
    "EP": (("overlap_moe_expert_parallel_comm",), "keep the experts within one fast domain"),
    "PP": ((), "balance the stages, and use more micro-batches or virtual stages"),
}


class Finding(NamedTuple):
    code: str
    title: str
    cost_ms: float
    evidence: str
    advice: str


@of_runs
def findings(run: Run, *, ranks: Numbers = None, steps: Numbers = None) -> pd.DataFrame:
    """What to try next, costliest first. A cost is an upper bound on the gain.

    Costs are means per GPU in what `per` names: a step, or the whole trace where there are none.
    No time is charged twice. In a server they are of the phase that takes most time; choose
    another with `steps`.
    """
    rows = []
    for scope in scopes(run, ranks, steps)[:1]:
        case = _Case(run, scope)
        found = (finding for rule in _RULES for finding in rule(case))
        rows += [(f, 100 * f.cost_ms / (scope.span_ms or np.nan), scope.unit) for f in found]
    if ranks is None and steps is None:  # Spikes are of the whole job.
        rows += _spikes(run, 100 - sum(pct for _, pct, _ in rows if pct >= _LEAST_PCT))
    table = results.FINDINGS.from_rows(
        (f.code, f.title, f.cost_ms, pct, per, f.evidence, f.advice)
        for f, pct, per in rows
        if pct >= _LEAST_PCT or np.isnan(f.cost_ms) or f.code == "unreliable_trace"
    )
    return run._label(
        table.sort_values("cost_pct", ascending=False, kind="stable", ignore_index=True)
    )


class _Case:
    """What the rules share. Each table is in scope, with `ms` as a mean per GPU and step."""

    def __init__(self, run: Run, scope: Scope) -> None:
        self.run, self.scope = run, scope
        steps = run.steps
        doubtful = steps[steps["complete"] & steps["note"].notna()][["rank", "step"]]
        self.in_doubt = scope.windows.merge(doubtful)

    def _mean(self, table: pd.DataFrame, column: str) -> pd.DataFrame:
        return table.assign(ms=table[column] * table["weight"] / schema.NS_PER_MS)

    @cached_property
    def idle(self) -> pd.DataFrame:
        table = self._mean(self.scope.weigh(self.run._traces.table(idle_times)), "idle_ns")
        keys = ["rank", "step"]
        return table[~table.set_index(keys).index.isin(self.in_doubt.set_index(keys).index)]

    @cached_property
    def work(self) -> pd.DataFrame:
        return self._mean(self.scope.weigh(self.run._traces.table(time_by, ("trouble",))), "own_ns")

    @cached_property
    def calls(self) -> pd.DataFrame:
        return self._mean(waiting.in_scope(matched_calls(self.run), self.scope), "exposed_ns")

    @cached_property
    def blame(self) -> waiting.Blame:
        return waiting.blame(self.run, self.scope)

    @cached_property
    def comm_scale(self) -> float:
        """Calls go by their launching step and buckets by the clock, so the two can differ."""
        blamed = self.blame.slow_ms + self.blame.straggler_ms.sum()
        return min(self.scope.mean("exposed_comm_ms") / blamed, 1.0) if blamed else 1.0


def _largest(table: pd.DataFrame, keys: list[str], most: int = 3) -> str:
    """The largest sums of `ms` by some keys, as a list in a sentence."""
    sums = table.groupby(keys, observed=True, dropna=False)["ms"].sum().reset_index()
    sums = sums.nlargest(most, "ms")
    return ", ".join(
        f"{clip(' '.join(str(v) for v in row[:-1] if pd.notna(v)) or 'unnamed', 50)} {ms(row[-1])}"
        for row in sums[sums["ms"] >= 0.05 * sums["ms"].max()].itertuples(index=False)
    )


def _idle_for(case: _Case, *reasons: str) -> tuple[float, str]:
    own = case.idle[case.idle["reason"].isin(reasons)]
    where = own.assign(
        op=own["op"].astype(object).fillna("no op").replace(r"#\d+$", "", regex=True)
    )
    return own["ms"].sum(), _largest(where, ["op"])


def _host_bound(case: _Case) -> Iterator[Finding]:
    cost, where = _idle_for(case, "host_work", "data_loading", "profiler_overhead")
    loading, overhead = (
        _idle_for(case, reason)[0] for reason in ("data_loading", "profiler_overhead")
    )
    evidence = f"The GPU idles until the host launches its next work. The host was in: {where}."
    evidence += f" The profiler's own overhead is {ms(overhead)} of it." * bool(
        overhead > cost / 10
    )
    if loading > cost / 2:
        advice = "Add loader workers, prefetch into pinned memory, and check the file system."
        yield Finding("host_bound", "The GPU waits for data", cost, evidence, advice)
    else:
        advice = (
            "Use CUDA or HIP graphs, torch.compile or a larger batch. Profiling slows the host, "
            "most of all with stacks, so check against the unprofiled step time."
        )
        yield Finding("host_bound", "The host cannot keep the GPU busy", cost, evidence, advice)


def _blocking_sync(case: _Case) -> Iterator[Finding]:
    cost, where = _idle_for(case, "blocking_sync")
    yield Finding(
        "blocking_sync",
        "The host waits for the GPU, which then runs dry",
        cost,
        f"Idle time that begins inside a sync. The host was then in: {where}.",
        "Remove .item(), .cpu(), nonzero and synchronize calls from the step, or make them rarer.",
    )


def _python_gc(case: _Case) -> Iterator[Finding]:
    yield Finding(
        "python_gc",
        "Python's garbage collector stops the host",
        _idle_for(case, "python_gc")[0],
        "The GPU is idle during ranges named Python GC.",
        "Call gc.freeze() after start-up, or collect on all ranks at once (Megatron: --manual-gc).",
    )


def _straggler(case: _Case) -> Iterator[Finding]:
    advice = {
        "unknown": "Profile more steps: none of that rank's is complete.",
        "host_late": "Look at that rank's CPU affinity, data loading and logging.",
        "slower_kernels": "Check that GPU's clocks, power and temperature, or drain its node.",
        "more_work": "Balance the load: expert routing, sequence lengths or pipeline stages.",
    }
    windows = case.scope.windows
    for rank, cost in case.blame.straggler_ms.items():
        why = cause(case.run, rank, case.scope)
        others = windows["weight"][windows["rank"] != rank].sum() or 1
        yield Finding(
            "straggler",
            f"Rank {rank} makes the others wait ({why.replace('_', ' ')})",
            cost * case.comm_scale,
            f"Each other rank waits {ms(cost / others)} on average for rank {rank} "
            "with no compute running, directly or through a rank that it held up.",
            advice[why],
        )


def _low_bandwidth(case: _Case) -> Iterator[Finding]:
    slow = case.blame.slow_calls
    if len(slow):
        counts = slow.groupby("rank")["channel"].nunique()
        yield Finding(
            "low_bandwidth",
            "Large transfers run far below the bandwidth they should get",
            case.blame.slow_ms * case.comm_scale,
            f"Median bus bandwidth is {slow['busbw_gb_per_s'].median():,.0f} GB/s in "
            f"{plural(slow['channel'].nunique(), 'group')}. In most of them: rank "
            f"{some(map(str, counts.index[counts == counts.max()]))}.",
            "Run nccl-tests or rccl-tests on those ranks; check their links, NICs and placement.",
        )


def _exposed_communication(case: _Case) -> Iterator[Finding]:
    kinds = _largest(case.calls, ["role", "collective"])
    exposed, total = case.scope.mean("exposed_comm_ms"), case.scope.mean("comm_ms")
    blamed = (case.blame.slow_ms + case.blame.straggler_ms.sum()) * case.comm_scale
    evidence = f"{ms(exposed)} of {ms(total)} is exposed: {kinds}."
    evidence += f" {ms(blamed)} of that is charged to stragglers or slow links." * bool(blamed)
    evidence += " Some may be waiting for other ranks." * bool(case.calls["call"].isna().all())
    by_role = case.calls.groupby("role", observed=True)["ms"].sum()
    advice = _overlap_advice(by_role.idxmax() if len(by_role) else "", case.run._logged.config)
    title = "Communication is not hidden behind compute"
    yield Finding("exposed_communication", title, max(exposed - blamed, 0), evidence, advice)


def _overlap_advice(role: str, config: dict[str, Any]) -> str:
    if role not in _BY_ROLE:
        return "Start collectives earlier and asynchronously, under compute; or send less."
    switches, otherwise = _BY_ROLE[role]
    off = [name for name in switches if not config.get(name)]
    first = f"Overlap it with compute (Megatron: {', '.join(off)}), or" if off else "Try to"
    first = "Its overlap is already on, so" if switches and not off else first
    return f"{role} has the largest part. {first} {otherwise}."


def _tiny_kernels(case: _Case) -> Iterator[Finding]:
    tiny = case.work[case.work["trouble"] == "tiny"]
    gaps, count = (
        case.idle["ms"][case.idle["cause"] == "kernel_gap"].sum(),
        (tiny["count"] * tiny["weight"]).sum(),
    )
    yield Finding(
        "tiny_kernels",
        "Many small kernels, and the gaps between them",
        tiny["ms"].sum() + gaps,
        f"{count:,.0f} kernels under 5 µs take {ms(tiny['ms'].sum())}, and gaps between queued "
        f"kernels {ms(gaps)}.",
        "Fuse them (torch.compile, fused optimizers and norms). A graph shortens the gaps.",
    )


def _host_device_copies(case: _Case) -> Iterator[Finding]:
    copies = case.work[case.work["trouble"].isin(["pageable copy", "pinned copy"])]
    yield Finding(
        "host_device_copies",
        "Copies to or from the host run alone",
        copies["ms"].sum(),
        f"Nothing else runs during them: {_largest(copies, ['trouble'])}.",
        "Keep tensors on the GPU, or copy from pinned memory on a side stream.",
    )


def _slow_gemm(case: _Case) -> Iterator[Finding]:
    windows = case.scope.windows
    table = roofline(case.run, ranks=windows["rank"].unique().tolist(), steps=case.scope.steps)
    rate = table["gflop"] * table["count"] / table["total_ms"]  # Slow calls weigh by their time.
    table = table.assign(tflops=rate, pct_of_peak=100 * rate / table["peak_tflops"])
    slow = table[
        (table["family"] == "gemm")
        & (table["bound"] == "compute")
        & (table["gflop"] >= _LARGE_GEMM_GFLOP)
        & (table["pct_of_peak"] < _SLOW_GEMM_PCT)
    ]
    if len(slow):
        lost = (slow["total_ms"] * (1 - slow["pct_of_peak"] / _GOOD_GEMM_PCT)).sum() / len(windows)
        roomy = case.work["ms"][
            (case.work["bucket"] == "compute") & case.work["trouble"].isna()
        ].sum()
        worst = slow.iloc[0]
        yield Finding(
            "slow_gemm",
            "Large GEMMs run far below the GPU's peak",
            min(lost, roomy),
            f"{plural(len(slow), 'shape')} under {_SLOW_GEMM_PCT}% of peak. The largest is "
            f"{worst['op']} {worst['m']}x{worst['n']}x{worst['k']} in {worst['precision']}, "
            f"at {worst['tflops']:,.0f} TFLOP/s ({worst['pct_of_peak']:.0f}%).",
            "Pad sizes to multiples of 64, or tune the library for them (TunableOp, hipBLASLt).",
        )


def _unreliable_trace(case: _Case) -> Iterator[Finding]:
    doubts = {p.code: p.message for p in case.run._problems if p.code in _DOUBTS}
    if doubts:
        yield Finding(
            "unreliable_trace",
            "The trace is incomplete or misleading",
            (case.in_doubt["idle_ms"] * case.in_doubt["weight"]).sum() or np.nan,
            " ".join(doubts.values()),
            "Record again as the evidence says before acting on close calls.",
        )


_RULES: list[Callable[[_Case], Iterator[Finding]]] = [
    _host_bound,
    _blocking_sync,
    _python_gc,
    _straggler,
    _low_bandwidth,
    _exposed_communication,
    _tiny_kernels,
    _host_device_copies,
    _slow_gemm,
    _unreliable_trace,
]


def _spikes(run: Run, uncharged_pct: float) -> list[tuple[Finding, float, str]]:
    """A profiled step's spike is already charged to its causes, so only logged ones have a cost."""
    times = step_times(run)
    counted, spikes = times["step_ms"][times["excluded"].isna()], times[times["spike"]]
    if spikes.empty:
        return []
    logged = spikes["source"].iloc[0] == "logged"
    share = (spikes["step_ms"] - counted.median()).sum() / counted.sum()
    pct = min(100 * share, uncharged_pct) if logged else np.nan
    worst = spikes.nlargest(5, "step_ms")
    finding = Finding(
        "step_time_spikes",
        "Some steps take far longer than the rest",
        counted.mean() * pct / 100,
        f"{plural(len(spikes), 'spike')} in {len(counted):,} steps, up to "
        f"{ms(worst['step_ms'].iloc[0])}: step {some(map(str, worst['step']))}.",
        "Look for what recurs then: checkpoints, evaluation, garbage collection, data stalls.",
    )
    return [(finding, pct, "logged step" if logged else "step")]
