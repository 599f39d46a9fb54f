"""What tracekit raises and warns with."""


class TracekitError(Exception):
    """An input or a request cannot be served. The message names the file, cause and remedy."""


class SeveralWorkersError(TracekitError):
    """A path holds these workers, and none was chosen."""

    workers: tuple[str | None, ...] = ()


class TracekitWarning(UserWarning):
    """The work went on, but data was lost or something was not as asked."""


def missing_extra(feature: str, extra: str) -> TracekitError:
    return TracekitError(
        f'{feature} needs the [{extra}] extra. In tracekit\'s folder, run: pip install ".[{extra}]"'
    )
