"""`tk.load`: find the files, read each once, and assemble a run."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import msgspec

from tracekit import markers, schema
from tracekit.classify import load_rules
from tracekit.classify.custom import RuleSource
from tracekit.discover import Findings, PathLike, Source, discover, expand, failure
from tracekit.errors import TracekitError, TracekitWarning
from tracekit.parts import Part, read_parts
from tracekit.problems import Problem, digest
from tracekit.progress import progress
from tracekit.ranks import assign_ranks, spell
from tracekit.readers.base import Options
from tracekit.run import Run
from tracekit.text import printable
from tracekit.traces import Numbers, Traces, choose, numbers


def load(
    path: PathLike | Iterable[PathLike],
    *,
    ranks: Numbers = None,
    name: str | None = None,
    strict: bool = False,
    step_pattern: str | None = None,
    rules: RuleSource | Iterable[RuleSource] | None = None,
    python_frames: bool = True,
    clip_durations: bool = False,
) -> Run:
    """Load what a job left behind.

    Args:
        path: A job's folder, a file, a glob, or a list of them.
        ranks: The ranks to load. None is all.
        name: What reports call the run. By default, the folder's or file's name.
        strict: Raise TracekitError, instead of warning, when data was lost.
        step_pattern: A regular expression for the host ranges that mark steps. Its first group,
            if it has one, is the step's number.
        rules: `Rule`s, or TOML files of them, tried before the built-in categories.
        python_frames: False leaves out Python frames, which are often most of a trace.
        clip_durations: Cut a kernel that runs over its successors at the next one's start.
    """
    wanted, user_rules = numbers(ranks, "rank"), load_rules(rules)
    if step_pattern is not None:
        markers.user_family(step_pattern)
    roots = expand(path)
    found = discover(roots)
    problems = list(found.failures)
    sources = [s for s in found.sources if not wanted or s.peeked.rank in (None, *wanted)]
    parts = _read(sources, Options(step_pattern, python_frames, clip_durations), problems)
    if not parts and len(sources) == len(found.sources):
        raise _nothing_to_load(roots, found, problems)

    by_rank = assign_ranks(parts, problems, chosen=set(roots) == found.chosen)
    present = {*by_rank, *(s.peeked.rank for s in found.sources if s.peeked.rank is not None)}
    choose(wanted, set(by_rank) if wanted and set(wanted) <= present else present, "rank")
    by_rank = {rank: own for rank, own in by_rank.items() if not wanted or rank in wanted}
    used = [(part, rank) for rank, own in by_rank.items() for part in own]
    problems += _problems_of([part for part, _ in used], present, found)
    files = schema.FILES.from_rows(
        (str(part.source.path), part.source.format, rank, part.source.bytes) for part, rank in used
    )
    _announce_losses(problems, strict)
    return Run(name or _default_name(roots), Traces(by_rank, user_rules), files, problems)


def _read(sources: list[Source], options: Options, problems: list[Problem]) -> list[Part]:
    parts = []
    with progress(sum(source.bytes for source in sources)):
        for source in sources:
            try:
                parts += read_parts(source, options)
            except (TracekitError, OSError) as error:
                problems.append(failure(source.path, error))
    return parts


def _problems_of(parts: list[Part], present: set[int], found: Findings) -> list[Problem]:
    problems = [
        msgspec.structs.replace(problem, file=str(part.source.path))
        for part in parts
        for problem in part.info.problems
    ]
    if any(part.info.simulated for part in parts):
        problems.append(Problem("simulated", "This run is simulated. It is no hardware result."))
    world = max((part.info.world_size or 0 for part in parts), default=0)
    if missing := set(range(min(max(world, max(present, default=0)), 1 << 20))) - present:
        message = f"No trace of rank {spell(missing)}. Figures cover the other ranks only."
        problems.append(Problem("missing_ranks", message, len(missing)))
    if found.skipped:
        names = ", ".join(path.name for path in found.skipped[:5])
        message = (
            f"Not in a format that tracekit reads: {names}{', ...' * (len(found.skipped) > 5)}."
        )
        problems.append(Problem("skipped_file", message, len(found.skipped)))
    return problems


def _nothing_to_load(roots: list[Path], found: Findings, problems: list[Problem]) -> TracekitError:
    if problems:
        first = problems[0]
        more = f" {len(problems) - 1} more could not be read." if len(problems) > 1 else ""
        return TracekitError(f"{first.file}: {first.message.partition(': ')[2]}{more}")
    holds = (
        f"none of its {len(found.skipped)} files is a trace" if found.skipped else "no trace in it"
    )
    empty = not any(roots[0].iterdir())
    return TracekitError(
        f"{roots[0]}: {'the folder is empty' if empty else holds}. "
        "Give the folder that the job or its profiler wrote to."
    )


def _announce_losses(problems: list[Problem], strict: bool) -> None:
    if lost := digest(problem for problem in problems if problem.severity == "error"):
        message = printable("Data was lost. " + " ".join(row.sentence for row in lost[:3]))
        if strict:
            raise TracekitError(f"{message} Without strict, the rest would load.")
        warnings.warn(f"{message} See run.problems.", TracekitWarning, stacklevel=3)


def _default_name(roots: list[Path]) -> str:
    """The last name in the path, with its parent's where it is only a number, as in CloudAI."""
    path = Path(os.path.commonpath(roots))
    name = f"{path.parent.name}/{path.name}" if path.name.isdecimal() else path.name
    return name.removesuffix(".gz").removesuffix(".json").removesuffix(".sqlite") or "run"
