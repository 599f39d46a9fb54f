"""The one exception and the one warning that tracekit raises."""


class TracekitError(Exception):
    """An input or a request cannot be served. The message names the file, cause and remedy."""


class TracekitWarning(UserWarning):
    """A load lost data. `run.problems` has the details."""


def missing_extra(feature: str, extra: str) -> TracekitError:
    return TracekitError(
        f'{feature} needs the [{extra}] extra. In tracekit\'s folder, run: pip install ".[{extra}]"'
    )
