"""The one exception and the one warning that tracekit raises."""


class TracekitError(Exception):
    """An input or a request cannot be served. The message names the file, cause and remedy."""


class TracekitWarning(UserWarning):
    """A load lost data. `run.problems` has the details."""
