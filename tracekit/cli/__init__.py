"""The `tracekit` command."""

from tracekit.cli.commands import main

__all__ = ["main"]
