"""The `tracekit` command."""

import json
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import click

from tracekit import cache, limits
from tracekit.analysis.cloudai import training_report
from tracekit.analysis.compare import slowdown
from tracekit.analysis.step_time import EXCLUSION_DEFAULTS
from tracekit.errors import SeveralWorkersError, TracekitError, TracekitWarning, missing_extra
from tracekit.folders import cache_path
from tracekit.loading import Paths, load
from tracekit.output import destination, whole_file
from tracekit.reporting import answer, terminal
from tracekit.run import Run
from tracekit.text import plural, printable
from tracekit.version import __version__

_MAX_RANGE = 1 << 20
_REGRESSION = 3  # 1 is an error, and 2 a wrong command line.


class _Ranks(click.ParamType):
    name = "ranks"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        ranks: list[int] = []
        for piece in value.split(","):
            found = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", piece)
            first, last = (int(found[1]), int(found[2] or found[1])) if found else (1, 0)
            if not 0 <= last - first < _MAX_RANGE:
                self.fail(f"{value!r} is not a list such as 0,8 or 0-3,8.", param, ctx)
            ranks += range(first, last + 1)
        return ranks


class _Percent(click.ParamType):
    name = "percent"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not re.fullmatch(r"\d+(\.\d+)?%?", value):
            self.fail(f"{value!r} is not a percentage such as 3%.", param, ctx)
        return float(value.removesuffix("%"))


def _connect(context: click.Context, _: click.Parameter, address: str | None) -> Any:
    if address is None:
        return None
    try:
        from distributed import Client
    except ImportError:
        raise missing_extra("--scheduler", "dask") from None
    try:
        return context.with_resource(Client(address, timeout=10, set_as_default=False))
    except (OSError, ValueError) as error:
        raise TracekitError(f"No Dask scheduler answers at {address}: {error}") from None


_LOAD_OPTIONS = (
    click.option("--ranks", type=_Ranks(), help="Ranks to load, such as 0,8 or 0-3."),
    click.option("--worker", help="Which worker of a disaggregated server, such as GEN_0."),
    click.option(
        "--exclude-start-steps", type=click.IntRange(0), help="Logged warm-up steps [default: 5]."
    ),
    click.option(
        "--exclude-post-profiling-steps",
        type=click.IntRange(0),
        help="Logged steps after a profiling window [default: 2].",
    ),
    click.option("--step-pattern", metavar="REGEX", help="Host ranges that mark steps."),
    click.option("--rules", metavar="TOML", multiple=True, help="Your own kernel categories."),
    click.option(
        "--python-frames/--no-python-frames", default=True, help="Load Python frames, or not."
    ),
    click.option("--gpu", metavar="NAME", help="The GPU whose peaks apply, such as MI300X."),
    click.option("--clip-durations", is_flag=True, help="Cut kernels that overrun their stream."),
    click.option("--cache/--no-cache", default=True, help="Keep parsed tables on disk, or not."),
    click.option("--processes", type=click.IntRange(1), help="Local workers [default: up to 4]."),
    click.option(
        "--scheduler",
        "executor",
        metavar="ADDRESS",
        callback=_connect,
        help="A Dask scheduler to run each rank's work on.",
    ),
    click.option("--strict", is_flag=True, help="Fail if any data was lost."),
)
_paths = click.argument("paths", metavar="PATH...", nargs=-1, required=True)


def _load_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_LOAD_OPTIONS):
        command = option(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="tracekit")
def commands() -> None:
    """Step time, GPU time and exposed communication from what an LLM job leaves behind.

    PATH is a job's folder, or one or more of its files.
    """


@commands.command()
@_paths
@_load_options
def summary(paths: tuple[str, ...], **options: Any) -> None:
    """Print the step time, where it goes, and any problems."""
    click.echo(
        "\n\n".join(terminal.summary(answer.opening(run)) for run in _load_all(paths, options))
    )


@commands.command()
@_paths
@click.option("-o", "--output", default="report.html", show_default=True, help="Where to write.")
@_load_options
def report(paths: tuple[str, ...], output: str, **options: Any) -> None:
    """Write a report that opens offline."""
    from tracekit.reporting import api

    _wrote(api.report(_load_all(paths, options), output))


@commands.command()
@_paths
@click.option("-o", "--output", help="Also write CloudAI's training_report.json here.")
@_load_options
def steps(paths: tuple[str, ...], output: str | None, **options: Any) -> None:
    """Print step time statistics, without warm-up and profiled steps."""
    run = _load(paths, options)
    click.echo(terminal.step_summary(run))
    if output:
        text = json.dumps(training_report(run), indent=2, allow_nan=False)
        with whole_file(destination(output, run.files["path"].tolist())) as scratch:
            scratch.write_text(text + "\n", encoding="utf-8")
        _wrote(output)


@commands.command()
@click.argument("a")
@click.argument("b")
@click.option("-o", "--output", help="Also write a report here.")
@click.option(
    "--fail-above", type=_Percent(), help="Exit with 3 if B's step is this much longer, such as 3%."
)
@_load_options
def compare(a: str, b: str, output: str | None, fail_above: float | None, **options: Any) -> None:
    """Say why run B's step time differs from run A's."""
    from tracekit.reporting import api, comparison

    runs = _load(a, options), _load(b, options)
    click.echo(terminal.summary(comparison.comparison(*runs, detailed=False)))
    if output:
        _wrote(api.report(runs, output))
    if fail_above is not None:
        longer = 100 * (slowdown(*runs) - 1)
        failed = longer > fail_above
        verdict = "Regression" if failed else "No regression"
        click.echo(f"{verdict}: {longer:+.2f}%, and the limit is {fail_above:g}%.", err=failed)
        sys.exit(_REGRESSION if failed else 0)


@commands.command(name="cache")
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@click.option("--clear", is_flag=True, help="The same as the action clear.")
def cache_command(action: str, clear: bool) -> None:
    """Show the cache of parsed traces, or clear it."""
    folder = cache_path()
    if clear or action == "clear":
        cache.evict(folder, cap=0)
    sizes = [status.st_size for _, status in cache.entries(folder)]
    used = f"{sum(sizes) / 1e6:,.1f} MB of at most {limits.CACHE_BYTES.value / 1e6:,.0f} MB"
    click.echo(printable(f"{folder}: {plural(len(sizes), 'file')}, {used}"))


def _load_all(paths: Paths, options: dict[str, Any]) -> list[Run]:
    """The run, or every worker of a disaggregated server."""
    try:
        return [_load(paths, options)]
    except SeveralWorkersError as choice:
        return [_load(paths, options | {"worker": worker}) for worker in choice.workers]


def _load(paths: Paths, options: dict[str, Any]) -> Run:
    """The exclusion flags are settings of the run, so that every figure follows them."""
    config = {key: options[key] for key in EXCLUSION_DEFAULTS if options[key] is not None}
    rest = {key: value for key, value in options.items() if key not in EXCLUSION_DEFAULTS}
    return load(paths, config=config, **rest)


def _wrote(*paths: object) -> None:
    for path in paths:
        click.echo(printable(f"Wrote {path}"))


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    text = str(message).removesuffix(" See run.problems.")
    click.echo(printable(f"Warning: {text}"), err=True)


def main(args: list[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("always", TracekitWarning)
        warnings.showwarning = _show_warning
        try:
            commands.main(args, prog_name="tracekit")
        except TracekitError as error:
            click.echo(printable(f"Error: {error}"), err=True)
            sys.exit(1)
