"""Runs the command, and turns every way that it can end into a message and an exit status."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Sequence
from typing import TextIO

from rich.console import Console
from rich.text import Text

from shapetrace.cli import collector
from shapetrace.cli.arguments import parse
from shapetrace.cli.errors import explain, mistake
from shapetrace.views.terminal.text import paragraph

_PIPE_WIDTH = 120


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which here means that the trace failed


def program() -> int:
    """Run ``shapetrace`` as the whole of this process, and return its exit status."""
    with collector.taken_over():
        return main()


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``shapetrace`` with these arguments, and return its exit status."""
    try:
        status = _run(sys.argv[1:] if argv is None else list(argv))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # Python flushes once more on the way out, and would complain there.
        with contextlib.suppress(OSError, ValueError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130


def _run(argv: list[str]) -> int:
    out, err = _console(sys.stdout), _console(sys.stderr)
    options = None
    try:
        options = parse(argv or ["--help"])
        # What a model prints must not end up in a piped dump.
        with contextlib.redirect_stdout(sys.stderr):
            if options.is_diff:
                from shapetrace.cli.diff import run
            elif options.is_plan:
                from shapetrace.cli.plan import run
            else:
                from shapetrace.cli.show import run
            return run(options, out, err)
    except SystemExit as stop:
        if options is None:  # --help or --version
            return 0 if argv else 2
        _complain(err, f"the model's code called exit({stop.code!r})")
        return 2
    except BrokenPipeError:
        raise
    except Exception as error:
        if options is not None and options.traceback:
            err.print(paragraph(traceback.format_exc()), soft_wrap=True)
        message = mistake(error)
        _complain(err, explain(error) if message is None else message)
        # For diff, 1 would say that something changed.
        return 1 if message is None and not (options and options.is_diff) else 2


def _console(file: TextIO) -> Console:
    # In a pipe the layout must not depend on the terminal that the command happened to start from.
    width = None if file.isatty() or os.environ.get("COLUMNS", "").isdigit() else _PIPE_WIDTH
    return _Console(file=file, width=width, markup=False, highlight=False, emoji=False, force_jupyter=False)


def _complain(err: Console, message: str) -> None:
    err.print(Text.assemble(("shapetrace: ", "bold red"), paragraph(message)), soft_wrap=True)
