"""What a job logged and how it was set up, from all of its event files, logs and configs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from tracekit import metrics, schema
from tracekit.errors import TracekitError
from tracekit.parts import Part
from tracekit.problems import Problem
from tracekit.readers import settings


@dataclass(frozen=True)
class Window:
    """Logged steps that a profiler slowed: from `first` to the one in which it stopped."""

    first: int
    stop: int
    profiler: str


@dataclass
class Logged:
    scalars: pd.DataFrame
    config: dict[str, Any]
    framework: metrics.Framework
    tags: dict[str, tuple[str, float]]
    windows: list[Window] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)

    def series(self, metric: str) -> pd.Series:
        """A metric by step, in its own unit."""
        tag, factor = self.tags.get(metric, (None, 1.0))
        return self.scalars[self.scalars["tag"] == tag].set_index("step")["value"] * factor


def check_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own settings, which must be in the vocabulary."""
    for key, value in config.items():
        if key not in settings.VOCABULARY:
            raise TracekitError(
                f"There is no setting {key!r}. Use: {', '.join(settings.VOCABULARY)}."
            )
        if not settings.fits(value, settings.VOCABULARY[key][0]):
            raise TracekitError(f"{key} cannot be {value!r}.")
        if isinstance(value, int) and value < 0:
            raise TracekitError(f"{key} cannot be negative, but it is {value}.")
    return dict(config)


def gather(
    parts: list[Part],
    traces: list[Part],
    tags: dict[str, tuple[str, float]],
    overrides: dict[str, Any],
    problems: list[Problem],
) -> Logged:
    events = _one_writer([p for p in parts if p.source.format == "tensorboard"], problems)
    logs = _latest_logs([p for p in parts if p.source.format == "log"], problems)
    files = [p for p in parts if p.source.format == "config"]
    scalars = _merge(events, "tensorboard", problems)
    printed = _merge(logs, "log", problems)
    # Event files are more precise. A log gives the tags that they lack.
    scalars = schema.concat([scalars, printed[~printed["tag"].isin(scalars["tag"].unique())]])
    present = set(scalars["tag"].unique())
    framework, found = metrics.detect(present)
    if absent := [tag for tag, _ in tags.values() if tag not in present]:
        raise TracekitError(f"The run has no tag {absent[0]!r}. See run.scalars for those it has.")
    # The launcher knows what was asked for; the framework, what was run.
    ordered = sorted(
        [*files, *logs, *events], key=lambda p: "test_template_name" not in p.info.config
    )
    config = _complete(_settings(ordered), traces, overrides)
    logged = Logged(schema.SCALARS.build(scalars), config, framework, found | tags)
    logged.parts = [*events, *logs, *files]
    if "step_ms" in logged.tags:
        logged.windows = _windows(logged, traces, problems)
        if not any(part.info.config for part in ordered):
            message = "No config was found, so batch sizes and the profiling window are unknown."
            problems.append(Problem("no_config", message))
    elif events or logs:
        problems.append(
            Problem("no_step_times", f"No step times were logged: {framework.how_to_log_time}.")
        )
    return logged


def _one_writer(parts: list[Part], problems: list[Problem]) -> list[Part]:
    """Restarts follow one another. Files written at the same time are of other ranks or runs."""
    ranks = {part.source.named_rank for part in parts if part.info.rows["scalars"]}
    kept: list[Part] = []

    def worth(part: Part) -> tuple[bool, int, int]:
        timed = "step_ms" in metrics.detect(_tags(part))[1] if len(parts) > 1 else True
        return timed, part.info.rows["scalars"], -(part.source.named_rank or 0)

    for part in sorted(parts, key=worth, reverse=True):
        rivals = (
            other
            for other in kept
            if (len(ranks) > 1 and other.source.named_rank != part.source.named_rank)
            or _at_once(part, other)
        )
        if rival := next((other for other in rivals if _tags(part) & _tags(other)), None):
            message = f"Logged by another rank or run than {rival.source.path.name}; not used."
            problems.append(Problem("other_writer", message, file=str(part.source.path)))
        else:
            kept.append(part)
    return sorted(kept, key=lambda part: (part.info.end_ns or 0, part.source.path))


def _tags(part: Part) -> set[str]:
    return set(part.info.tags)


def _at_once(a: Part, b: Part) -> bool:
    """Whether two files logged the same steps over the same time."""
    if a.info.start_ns is None or b.info.start_ns is None:
        return False
    (a0, a1), (b0, b1) = ((p.info.start_ns or 0, p.info.end_ns or 0) for p in (a, b))
    together = min(a1, b1) - max(a0, b0) > min(a1 - a0, b1 - b0) / 2
    return together and _first_step(a) == _first_step(b)


def _first_step(part: Part) -> int:
    return part.info.step_range[0] if part.info.step_range else 0


def _latest_logs(parts: list[Part], problems: list[Problem]) -> list[Part]:
    """A log that starts where an earlier one did is a retry, and takes its place."""
    timed = [part for part in parts if part.info.step_range]
    timed.sort(key=lambda p: (p.info.written or "", p.source.modified_ns, p.source.path))
    kept: list[Part] = []
    for part in timed:
        same = next(
            (p for p in kept if p.source.peeked.signature == part.source.peeked.signature), None
        )
        if same:  # One output, saved twice.
            kept[kept.index(same)] = max(same, part, key=lambda p: p.info.rows["scalars"])
            continue
        while kept and _first_step(kept[-1]) >= _first_step(part):
            message = (
                f"From an earlier attempt, or another rank, than {part.source.path.name}; not used."
            )
            problems.append(Problem("older_attempt", message, file=str(kept.pop().source.path)))
        kept.append(part)
    return [part for part in parts if not part.info.step_range] + kept


def _merge(parts: list[Part], origin: str, problems: list[Problem]) -> pd.DataFrame:
    """Parts in order of time, as one table in which the latest value of a tag and step wins."""
    frames: list[pd.DataFrame] = []
    for part in parts:
        if part.info.replaces_from is not None:
            frames = [frame[frame["step"] < part.info.replaces_from] for frame in frames]
        frames.append(part.table("scalars"))
    table = schema.concat(frames or [schema.SCALARS.empty()])
    table = table.sort_values(["tag", "step", "wall_time"], kind="stable")
    latest = table[~table.duplicated(["tag", "step"], keep="last")]
    if repeated := len(table) - len(latest):
        message = "Some steps were logged again, as after a restart. The latest value is used."
        problems.append(Problem("restarted", message, repeated))
    return schema.SCALARS.build(latest.assign(origin=origin))


def _settings(parts: list[Part]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for part in parts:
        own = dict(part.info.config)
        # A framework has a window by default. It must not replace one that is in force.
        if config.get("profiling_enabled") and not own.get("profiling_enabled"):
            own = {k: v for k, v in own.items() if not (k.startswith("profil") and k in config)}
        config |= own
    return config


def _complete(
    config: dict[str, Any], traces: list[Part], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Fill in what follows from the rest."""
    if config.pop("group_query_attention", None) is False and "num_attention_heads" in config:
        config["num_query_groups_unused"] = config.get("num_query_groups")
        config["num_query_groups"] = config["num_attention_heads"]
    if config.get("model_seq_length") == config.get("seq_length"):
        config.pop("model_seq_length", None)
    config |= overrides
    world = max((part.info.world_size or 0 for part in traces), default=0)
    if world := world or config.get("num_nodes", 0) * config.get("gpus_per_node", 0):
        config.setdefault("world_size", world)
    shared = config.get("tensor_parallel_size", 0)
    shared *= (config.get("pipeline_parallel_size") or 1) * (
        config.get("context_parallel_size") or 1
    )
    if shared > 0 and config.get("world_size", 0) > 0 and config["world_size"] % shared == 0:
        config.setdefault("data_parallel_size", config["world_size"] // shared)
    return {key: value for key, value in sorted(config.items()) if value is not None}


def _windows(logged: Logged, traces: list[Part], problems: list[Problem]) -> list[Window]:
    """Where the config and the traces say that a profiler ran, in logged steps."""
    config, offset = logged.config, logged.framework.profiler_offset
    stated = set()
    start, stop = config.get("profiling_start_step"), config.get("profiling_stop_step")
    if config.get("profiling_enabled") and start is not None and stop is not None:
        stated.add((start, stop, config.get("profiler", "nsys")))
    for part in traces if offset is not None else []:
        if part.info.step_range:
            first, last = (step + (offset or 0) for step in part.info.step_range)
            profiler = "torch" if part.source.format == "kineto" else "nsys"
            if not any(a <= first and last <= b for a, b, _ in stated):
                stated.add((first, last + 1, profiler))
    if traces and not stated:
        message = (
            "A profiler ran, but nothing tells during which logged steps, so they still count. "
            "Give profiling_enabled, profiling_start_step and profiling_stop_step in config=."
        )
        problems.append(Problem("ambiguous_window", message))
    # The torch profiler counts from its process's start, so after a resume it runs later.
    interval = max(config.get("log_interval", 1), 1)
    resumed = {_first_step(part) - 1 for part in logged.parts if part.info.step_range}
    windows = set()
    for start, stop, profiler in stated:
        torch = profiler == "torch"
        windows.add(Window(start - torch, stop, profiler))
        for after in resumed if torch and offset == 0 else ():
            if (after := after - after % interval) >= stop:
                windows.add(Window(after + start - 1, after + stop, profiler))
    return sorted(windows, key=lambda window: (window.first, window.stop, window.profiler))
