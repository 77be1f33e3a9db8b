"""Copy the iterators that Python can rebuild, so that a trace advances the copy and not the user's own."""

from __future__ import annotations

import ast
import itertools
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from shapetrace.capture.objects.places import Place

_ERRORS = (TypeError, ValueError, SyntaxError)


def is_builtin_iterator(value: Any) -> bool:
    return type(value).__module__ in ("builtins", "itertools") and hasattr(type(value), "__next__")


class Twins(dict[int, Any]):
    """Maps the id of each iterator to the one that the run uses in its place."""

    def of(self, iterator: Any) -> Any:
        """Return the copy, or the iterator itself if it leads to one that cannot be copied, such as a generator."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                return self._twin(iterator)
        except _ERRORS:
            return iterator

    @contextmanager
    def swapped_in(self, places: Iterable[Place]) -> Iterator[None]:
        """Put a copy in each of these places that holds an iterator, for the length of the block."""
        swapped = [
            place for place in places if is_builtin_iterator(place.value) and self.of(place.value) is not place.value
        ]
        try:
            for place in swapped:
                place.put(self.of(place.value))
            yield
        finally:
            for place in swapped:
                with suppress(IndexError):  # the run has shortened a list
                    place.put(place.value)

    def _twin(self, value: Any) -> Any:
        if not isinstance(value, Iterator):
            return value
        if id(value) not in self:
            self[id(value)] = twin = self._rebuilt(value)
            self[id(twin)] = twin
        return self[id(value)]

    def _rebuilt(self, iterator: Any) -> Any:
        if type(iterator) is itertools.count:  # from Python 3.14 on, only its text tells its state
            return itertools.count(*ast.literal_eval(f"[{repr(iterator).removeprefix('count')[1:-1]}]"))
        if not is_builtin_iterator(iterator):
            raise TypeError("only its own code could copy this iterator")
        build, args, *states = iterator.__reduce__()
        twin = build(*map(self._twin, args))
        for state in (each for each in states if each is not None):
            if type(state) is tuple:  # ``cycle`` keeps the list that it fills there
                state = tuple(list(each) if type(each) is list else self._twin(each) for each in state)
            twin.__setstate__(state)
        return twin
