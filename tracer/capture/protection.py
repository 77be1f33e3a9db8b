"""Apply both safeguards around the run of a model: ``files/`` diverts its writes, and ``objects/`` undoes changes."""

from __future__ import annotations

import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from shapetrace.capture.files.diversion import Diversion
from shapetrace.capture.files.overlay import Overlay
from shapetrace.capture.objects.iterators import Twins, is_builtin_iterator
from shapetrace.capture.objects.places import places_in
from shapetrace.capture.objects.reach import Reach, used_by_other_threads
from shapetrace.capture.objects.saved import SavedObjects
from shapetrace.capture.objects.true_type import TrueType
from shapetrace.capture.process import table
from shapetrace.capture.process.changes import Namespace
from shapetrace.capture.rng import RngState
from shapetrace.meta import TraceError
from shapetrace.meta.notes import note
from shapetrace.record.copying import LASTING

_in_place = threading.RLock()


class NeedsOriginals(BaseException):
    """The code also reaches these objects by name, and could tell them from their copies. The run must start again."""

    def __init__(self, objects: Mapping[int, Any]) -> None:
        self.objects = objects


class Protection:
    """Saves what the run may change, redirects the files that it writes, and restores everything afterwards.

    Most of a model runs as a copy. The ``originals`` run as themselves, holding stand-ins until the run ends.
    """

    def __init__(self, originals: Mapping[int, Any], collects: bool) -> None:
        """With ``collects``, a list or dict that a hook fills keeps the plain values that it was given."""
        self.originals, self.objects, self.rng = originals, SavedObjects(), RngState()
        self._collects, self.twins = collects, Twins()
        self._collectors: Collection[int] = ()
        self._of_other_threads: Collection[int] = ()

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Restore the saved state on exit. Enter this before the model is copied."""
        with ExitStack() as stack:
            if modules := [each for each in self.originals.values() if isinstance(each, LASTING)]:
                stack.enter_context(_in_place)
                _require_unshared(modules)
            stack.callback(self.rng.restore)
            try:
                yield
            except BaseException as error:
                self._collects &= isinstance(error, Exception)  # anything else starts the run again, or interrupts it
                raise
            finally:
                self.objects.restore({*self._of_other_threads, *(self._collectors if self._collects else ())})

    @contextmanager
    def running(self, reach: Reach) -> Iterator[None]:
        """Save all that the user's code can reach, and redirect its writes. Enter this around that code."""
        self._save(reach)
        scopes = [Namespace(scope) for scope in reach.scopes.values()]
        typed = {*scopes, *map(Namespace, reach.asking_types.values())}
        diversion = Diversion(Overlay(), scopes, reach.others, self.objects.keeping_changes)
        free = {(each, "type", TrueType): True for each in typed if vars(each).get("type", TrueType) is TrueType}
        # Another thread would advance an iterator's copy too, and lose its place afterwards.
        swaps = not self._of_other_threads and any(map(is_builtin_iterator, reach.others))
        iterators = self.twins.swapped_in(places_in(reach) if swaps else ())
        with iterators, table.added_globals.applied_to(free), diversion.applied():
            try:
                yield
            finally:
                if sentence := diversion.summary():
                    note(sentence)

    def _save(self, reach: Reach) -> None:
        self._collectors = reach.collectors
        if reach.objects and threading.active_count() > 1:
            self._of_other_threads = used_by_other_threads()
        for value in reach.objects:
            self.objects.add(value)
        for variable in reach.variables:
            self.objects.add_variable(variable)
        array = getattr(sys.modules.get("numpy"), "ndarray", ())
        for value in reach.others:
            self.objects.add_array(value) if issubclass(type(value), array) else self.rng.held(value)


def _require_unshared(modules: list[Any]) -> None:
    shared = used_by_other_threads()
    for each in modules:
        if id(each) in shared:
            raise TraceError(
                f"the traced code reaches a {type(each).__name__} both through the model and by a global name, so the "
                "trace must run that very object, and another thread is using it; trace before that thread starts"
            )
