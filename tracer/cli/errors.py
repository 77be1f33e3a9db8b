"""The wording of the command's errors."""

from __future__ import annotations

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path


class UsageError(Exception):
    """The user asked for something that cannot be done. Its message is all that they need."""


def explain(error: BaseException) -> str:
    """The error and, unless it is one of ours, the line outside torch that raised it."""
    from shapetrace.meta import TraceError

    lines = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
    if not isinstance(error, TraceError):
        inside = ("shapetrace", "torch", "importlib", "runpy")
        frames = [
            (frame, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in inside
        ]
        for place in traceback.StackSummary.extract(iter(frames[-1:])):
            lines.append(f"  at {Path(place.filename).name}:{place.lineno}: {place.line}")
    return "\n".join(lines)


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, sorted(known))
    return f"; did you mean {' or '.join(close)}?" if close else ""
