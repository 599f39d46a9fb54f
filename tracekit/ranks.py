"""Which capture is which rank. Two never share a rank unless they are windows of one process."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import count, pairwise

from tracekit.errors import TracekitError
from tracekit.parts import Part
from tracekit.problems import Problem

_EPOCH_NS = 10**18  # An earlier time is relative to a base that the file did not give.
_APART_NS = 600 * 10**9


def spell(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 5] as "0-2, 5"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ", ".join(text[:12]) + (", ..." if len(text) > 12 else "")


def assign_ranks(
    parts: list[Part], problems: list[Problem], *, chosen: bool
) -> dict[int, list[Part]]:
    """Each rank's timelines, in order of time. Files that the user has `chosen` are all kept."""
    parts = [part for part in parts if part.has("gpu")]
    by_rank: dict[int | None, list[Part]] = defaultdict(list)
    parts = sorted(_without_copies(parts, problems), key=lambda part: _span(part)[0])
    for part, rank in zip(parts, _stated_ranks(parts, problems), strict=True):
        by_rank[rank].append(part)
    nameless = by_rank.pop(None, [])
    ranked = {rank: own for rank, own in by_rank.items() if rank is not None}
    if not chosen:
        kept = _newest_attempt([*ranked.values(), nameless], problems)
        nameless = [part for part in nameless if id(part) in kept]
        ranked = {rank: [p for p in own if id(p) in kept] for rank, own in ranked.items()}
        ranked = {rank: own for rank, own in ranked.items() if own}
    for rank, own in ranked.items():
        for earlier, later in pairwise(own):
            if not _continues(earlier, later):
                raise TracekitError(
                    f"{earlier.source.path} and {later.source.path} both hold rank {rank}, but "
                    "not of one process. Load them as separate runs."
                )
    return dict(sorted((ranked | _guess(nameless, set(ranked), problems)).items()))


def stated_rank(part: Part) -> int | None:
    return part.source.named_rank if part.info.rank is None else part.info.rank


def _span(part: Part) -> tuple[int, int]:
    return part.info.start_ns or 0, part.info.end_ns or 0


def _without_copies(parts: list[Part], problems: list[Problem]) -> list[Part]:
    first: dict[object, Part] = {}
    for part in parts:
        info = part.info
        key = (_span(part), info.pid, info.rank, part.source.named_rank, *info.rows.items())
        if (original := first.setdefault(key, part)) is not part:
            message = f"A copy of {original.source.path}; counted once."
            problems.append(Problem("duplicate_file", message, file=str(part.source.path)))
    return list(first.values())


def _stated_ranks(parts: list[Part], problems: list[Problem]) -> list[int | None]:
    """Metadata first. But independent replicas all call themselves rank 0."""
    ranks = [stated_rank(part) for part in parts]
    named = [part.source.named_rank for part in parts]
    if len(set(ranks)) == 1 and len(set(named)) > 1 and None not in named:
        message = f"Every file says that it is rank {ranks[0]}, so ranks come from the file names."
        problems.append(Problem("rank_guessed", message, len(parts)))
        return named
    return ranks


def _continues(earlier: Part, later: Part) -> bool:
    """Whether these are two profiling windows of one process.

    Containers reuse process ids, so the step numbers must go on too.
    """
    before, after = earlier.info.step_range, later.info.step_range
    return (
        earlier.info.pid == later.info.pid
        and earlier.info.devices == later.info.devices
        and _span(earlier)[1] <= _span(later)[0]
        and (before is None or after is None or before[1] < after[0])
    )


def _newest_attempt(by_rank: list[list[Part]], problems: list[Problem]) -> set[int]:
    """The ids of the parts that were written after the job's last restart."""
    parts = [part for own in by_rank for part in own]
    dated = [part for part in parts if _span(part)[0] > _EPOCH_NS]
    # A restart shows as a new process in a rank's place, or as the same steps at another time.
    same_steps: dict[object, list[Part]] = defaultdict(list)
    for part in sorted(dated, key=_span):
        if part.info.step_range and part.info.rank is not None:
            same_steps[part.info.step_range].append(part)
    restarts = [
        (_span(earlier)[1] + _span(later)[0]) // 2
        for groups, apart in ((by_rank, 0), (same_steps.values(), _APART_NS))
        for own in groups
        for earlier, later in pairwise(own)
        if _span(later)[0] - _span(earlier)[1] > apart and not _continues(earlier, later)
    ]
    old = [part for part in parts if restarts and _span(part)[1] < max(restarts)]
    message = "From an earlier attempt of the job; not used. Load it by name to see it."
    problems += [Problem("older_attempt", message, file=str(part.source.path)) for part in old]
    return set(map(id, parts)) - set(map(id, old))


def _guess(parts: list[Part], taken: set[int], problems: list[Problem]) -> dict[int, list[Part]]:
    """Give the free ranks to the processes that state none, in order of device and name."""
    processes: list[list[Part]] = []
    for part in parts:
        own = next((own for own in processes if _continues(own[-1], part)), None)
        if own is None:
            processes.append([part])
        else:
            own.append(part)
    processes.sort(key=lambda own: (own[0].source.path, own[0].info.first_device))
    free = (rank for rank in count() if rank not in taken)
    guessed = dict(zip(free, processes, strict=False))
    alone = len(processes) == 1 and not taken
    for rank, own in guessed.items():
        how = "" if alone else ", by the order of file names and devices"
        message = f"Neither the file nor its name gives a rank. Taken as rank {rank}{how}."
        code = "rank_assumed" if alone else "rank_guessed"
        problems.append(Problem(code, message, file=str(own[0].source.path)))
    return guessed
