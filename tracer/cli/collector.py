"""Keep Python's cycle collector away from what the command imports.

Torch and a model library make a million objects that live until the end. Searching those for garbage, during the
imports and again at exit, would take a third of the command's time. All this does nothing unless ``taken_over`` runs,
so a program that calls ``main`` keeps its own settings.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OURS, _USERS = 1_000_000, 10_000  # new objects between two collections; the user's garbage may hold real tensors
_is_ours = False


@contextmanager
def taken_over() -> Iterator[None]:
    """Pause the collector until ``resume``. The process must end after this block."""
    global _is_ours
    _is_ours = True
    gc.disable()
    gc.set_threshold(_OURS)
    yield
    if _is_ours:
        gc.freeze()


def resume() -> None:
    """Start the collector, for the objects that are made from now on."""
    if _is_ours and not gc.isenabled():
        gc.freeze()
        gc.enable()


def hand_back() -> None:
    """Call this before the user's code runs. It may leave a file open, which only a collection at exit would flush."""
    global _is_ours
    resume()
    if _is_ours:
        gc.set_threshold(_USERS)
    _is_ours = False
