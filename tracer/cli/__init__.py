"""The ``shapetrace`` command. Nothing here imports torch until the arguments are known to be good."""

from shapetrace.cli.entry import main, program

__all__ = ["main", "program"]
