"""``shapetrace run SCRIPT``: what sets it apart from the command for a model."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from rich.console import Console
from rich.prompt import Confirm

from shapetrace import Trace, TraceError
from shapetrace.advice.answers import Traced
from shapetrace.cli.errors import UsageError
from shapetrace.cli.fit import FitReport, FitRequest, largest
from shapetrace.cli.tracing import card
from shapetrace.record.recording import Guard
from shapetrace.script import launch
from shapetrace.views.terminal.text import plain

_NO_SYMBOL = "No DataLoader gives the batch a symbol. For another size, run again with the script's own argument."
_PINNED = "For another size, run again with the script's own argument, or try --at batch=N."


def require_consent(err: Console) -> None:
    """Where there is no fence, say what that means, and ask."""
    if launch.is_allowed():
        return
    if not (sys.stdin.isatty() and err.is_interactive):
        raise UsageError(f"{launch.NO_FENCE} To run the script all the same, set {launch.CONSENT}=1.")
    err.print(plain(launch.NO_FENCE, "yellow"))
    if not Confirm.ask("Run it all the same?", console=err, default=False):
        raise UsageError("the script was not run")


def traced(options: argparse.Namespace, progress: Callable[[str], None]) -> Trace:
    gpu = card(options)
    run = partial(
        launch.run_script, options.model, options.script_args, gpu, options.ranks, options.is_module, progress
    )
    t, batch = run(), dict(options.at).get("batch")
    if batch and _pins_of_batch(t) and batch != t.symbols["batch"].example:
        # A loop over the batch pins it. If the script's own number does, this fails, and ``at`` names the line.
        with suppress(TraceError):
            again = run(batch)
            return again if "batch" in again.symbols else t
    return t


def _pins_of_batch(t: Trace) -> list[Guard]:
    pins = [each for each in t.guards if each.kind == "pin" and "batch" in each.condition.symbols]
    return [t._quick.pinned["batch"]] if "batch" in t._quick.pinned else pins


def with_largest_batch(answer: FitReport, whole: Trace, sizes: dict[str, int]) -> FitReport:
    """Add the largest batch to the answer on whether the script's own fits."""
    if "batch" not in whole.symbols:
        return answer._replace(lines=[*answer.lines, plain(_NO_SYMBOL, "dim")])
    for pin in _pins_of_batch(whole)[:1]:
        line = plain(f"The batch is pinned: {pin}" + (f", at {pin.source}: {pin.source.text}" if pin.source else ""))
        return answer._replace(lines=[answer.lines[0], line, plain(_PINNED, "dim")])
    others = {name: size for name, size in sizes.items() if name != "batch"}
    found = largest(Traced(whole), others, FitRequest("batch", None))
    return answer._replace(lines=[answer.lines[0], found.lines[0]])
