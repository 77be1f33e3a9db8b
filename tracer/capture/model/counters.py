"""Find the numbers that a training step counts itself with, and see which tests it makes of them."""

from __future__ import annotations

import linecache
import math
import operator
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from shapetrace.capture.frames import USER, outer, owners
from shapetrace.capture.graph.tensor_table import TensorTable
from shapetrace.capture.objects.places import Place, places_in, places_of, reached
from shapetrace.compat.code import all_names, assigned_names
from shapetrace.record.copying import LASTING, has_parts, walk
from shapetrace.record.recording import Source
from shapetrace.record.replay import Replayer, Unknown

Counter = tuple[Any, Any]  # identifies the place of a number
Moves = Mapping[Counter, int]  # how many times each of some counters has counted on
_MOST_TESTS = 10_000  # of one call
_COUNTS_OTHERWISE = re.compile(r"\b(len|next)\([^%]*\)[^%\"']*%")
_MAKES_PLAIN = re.compile(r"\b(float|int|(math|np|numpy)\.(?!floor|ceil)\w+)\(")
_COMPARES = re.compile(r" ([<>]=?|[=!]=) ")


class Formula(NamedTuple):
    """How a number follows from counters. ``constants`` are the plain numbers that went into it."""

    value_after: Callable[[Moves], Any]
    counters: frozenset[Counter] = frozenset()
    constants: frozenset[Any] = frozenset()


class Test(NamedTuple):
    """A comparison of a counter that the step has made. ``site`` tells the comparisons of one line apart."""

    source: Source
    site: tuple[Source, int]
    outcome: bool
    formula: Formula


class Tests(list[Test]):
    """The tests of one call. ``escaped`` says that it has also made some that cannot be listed."""

    def __init__(self) -> None:
        self.escaped = False
        self.made_plain: set[tuple[CodeType, int]] = set()  # the lines at which a number ceased to be watched


class _Watching:
    """What the numbers that follow from a counter have in common. Each lists the tests that are made of it."""

    formula: Formula
    tests: Tests

    def __bool__(self) -> bool:
        return _tested(self, operator.ne, 0)

    def __reduce__(self) -> Any:
        return type(_plain(self)), (_plain(self),)

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __hash__(self) -> int:
        self._escape(" in ")
        return hash(_plain(self))

    def __int__(self) -> int:
        self._escape("%")
        return int(_plain(self))

    def __float__(self) -> float:
        _note_if_made_plain(outer(1), self.tests)
        return float(_plain(self))

    def _escape(self, sign: str) -> None:
        """Note a line that goes on to test the plain number, as ``count in {4, 8}`` and ``int(count) % 4`` do."""
        frame = outer(2)
        if owners[file := frame.f_code.co_filename] == USER and sign in linecache.getline(file, frame.f_lineno):
            self.tests.escaped = True


class Watched(_Watching, int):
    """The value of a counter, or an integer computed from one."""


class WatchedFloat(_Watching, float):
    """A counter that is a float, or a float computed from a counter, such as ``step / total``."""


def _plain(number: Any) -> Any:
    if type(number) is WatchedFloat:
        return float.__float__(number)
    return int.__int__(number) if type(number) is Watched else number


def _watched(value: Any, formula: Formula, tests: Tests) -> Any:
    number = Watched(value) if isinstance(value, int) else WatchedFloat(value)
    number.formula, number.tests = formula, tests
    return number


def _combined(function: Callable[..., Any], *operands: Any) -> Formula:
    parts = [
        each.formula if isinstance(each, _Watching) else Formula(lambda _, each=each: each, constants=frozenset([each]))  # type: ignore[misc]
        for each in operands
    ]
    return Formula(
        lambda moves: function(*[part.value_after(moves) for part in parts]),
        frozenset().union(*(part.counters for part in parts)),
        frozenset().union(*(part.constants for part in parts)),
    )


def _tested(number: _Watching, function: Callable[[Any, Any], bool], other: Any) -> Any:
    if not isinstance(other, (int, float)):
        return NotImplemented
    outcome, frame = bool(function(_plain(number), _plain(other))), outer(2)
    if owners[frame.f_code.co_filename] == USER and len(number.tests) < _MOST_TESTS:
        source = _source(frame)
        number.tests.append(Test(source, (source, frame.f_lasti), outcome, _combined(function, number, other)))
    return outcome


def _source(frame: FrameType) -> Source:
    return Source(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def _note_if_made_plain(frame: FrameType, tests: Tests) -> None:
    """Note a line that makes a plain number, as ``float`` and ``math.cos`` do."""
    if owners[frame.f_code.co_filename] == USER and _MAKES_PLAIN.search(_source(frame).text):
        tests.made_plain.add((frame.f_code, frame.f_lineno))


def _lines(code: CodeType) -> dict[int, str]:
    return {line: linecache.getline(code.co_filename, line).strip() for _, _, line in code.co_lines() if line}


def _tests_of(code: CodeType, line: int) -> list[Source]:
    """Find the comparisons of what a line computes: in that line, or of the variable that it assigns."""
    lines = _lines(code)
    name = re.match(r"([\w.]+) = ", lines[line])
    readers = [at for at, text in lines.items() if at == line or (name and re.search(rf"\b{name[1]}\b", text))]
    return [Source(code.co_filename, at, code.co_name) for at in readers if _COMPARES.search(lines[at])]


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: _Watching, *others: Any) -> Any:
        if not all(isinstance(each, (int, float)) for each in others):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        value = function(*map(_plain, operands))
        if isinstance(value, float):
            _note_if_made_plain(outer(1), self.tests)
        elif function is pow:
            return value  # an integer's power is too large to work out for a late call
        stale = any(isinstance(each, _Watching) and each.tests is not self.tests for each in others)
        return value if stale else _watched(value, _combined(function, *operands), self.tests)

    return method


for _name in ("add", "sub", "mul", "mod", "floordiv", "truediv", "and", "pow"):
    _function = pow if _name == "pow" else getattr(operator, f"__{_name}__")
    setattr(_Watching, f"__{_name}__", _arithmetic(_function))
    setattr(_Watching, f"__r{_name}__", _arithmetic(_function, reflected=True))
for _function in (operator.neg, abs, round, math.floor, math.ceil):
    setattr(_Watching, f"__{_function.__name__}__", _arithmetic(_function))
for _test in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
    setattr(_Watching, f"__{_test.__name__}__", lambda self, other, test=_test: _tested(self, test, other))


class Counters:
    """The numbers in a step's variables, objects and arguments that one of its calls has changed."""

    def __init__(self, step: Any, packages: Collection[str]) -> None:
        self._step, self._packages = step, packages
        self.strides: dict[Counter, Any] = {}  # by how much each counts
        self.values: dict[Counter, Any] = {}  # for the next call
        self._items: int | None = None  # in all lists, when they were last searched
        self._codes: list[CodeType] = []
        self._made_plain: set[tuple[CodeType, int]] = set()
        self._followed: set[Source] = set()
        self.flipped = False  # whether the last call changed a bool
        self.counts_otherwise = False  # whether the step's code has a test such as ``len(losses) % 4``

    @contextmanager
    def watching(self, arguments: Any) -> Iterator[Tests]:
        """Give the counters their ``values`` for one call, and yield the list of the tests that it makes of them."""
        tests = Tests()
        before = self.set(arguments, lambda counter, value: _watched(value, self._formula(counter, value), tests))
        yield tests
        self.flipped = False
        self.counts_otherwise |= tests.escaped
        self._made_plain |= tests.made_plain
        self._followed.update(test.source for test in tests)
        for counter, place in self._places(arguments).items():
            value = _plain(place.value)
            if value is not place.value:  # or a running sum's formula would grow with each call
                place.put(value)
            unset = 0 if type(value) is int and value == 1 and type(place.key) is not int else value
            if type(value) is bool:
                self.flipped |= before.get(counter, value) != value
            elif (stride := value - before.get(counter, unset)) and math.isfinite(stride):
                self.strides.setdefault(counter, stride)
            if counter in self.strides:
                self.values[counter] = value

    def set(self, arguments: Any, wrap: Callable[[Counter, int], int] = lambda _, value: value) -> dict[Counter, int]:
        """Give the counters their ``values``. Return the values of all numbers."""
        places = self._places(arguments)
        for counter in self.values.keys() & places.keys():
            places[counter].put(wrap(counter, self.values[counter]))
        return {counter: place.value for counter, place in places.items()} | self.values

    def unfollowed(self) -> list[Source]:
        """List the comparisons of a number that comes from a counter by a way that cannot be watched."""
        found = set(self._made_plain)
        if names := "|".join({re.escape(key) for _, key in self.strides if isinstance(key, str)}):
            # In ``0.99 ** step`` the float's own method takes the counter as a plain integer.
            on_the_right = re.compile(rf"[*/] ?[\w.]*\b({names})\b(?!\()")
            found |= {
                (code, at) for code in self._codes for at, text in _lines(code).items() if on_the_right.search(text)
            }
        return sorted({source for each in found for source in _tests_of(*each)} - self._followed, key=str)

    def _formula(self, counter: Counter, value: int) -> Formula:
        stride = self.strides[counter]
        return Formula(lambda moves: value + stride * moves.get(counter, 0), frozenset([counter]))

    def _places(self, arguments: Any) -> dict[Counter, Place]:
        """Find each counter's place. One in the arguments goes by its path, as each call gets its own copy of them."""
        given = list(walk(arguments))
        reach = reached([self._step, *(each for _, each in given if isinstance(each, LASTING))], self._packages)
        codes = self._codes = [each.__code__ for each in reach.objects if type(each) is FunctionType]
        items, self._items = self._items, sum(len(each) for each in reach.objects if type(each) in (list, deque))
        if items is not None and (items != self._items or any(type(each) is count for each in reach.others)):
            lines = {(code.co_filename, line) for code in codes for _, _, line in code.co_lines() if line}
            self.counts_otherwise |= any(_COUNTS_OTHERWISE.search(linecache.getline(*each)) for each in lines)
        names = frozenset().union(*map(all_names, codes))
        # A float counts only if the step's own code may set it. Most that change are a scheduler's.
        keys = (each for code in codes for each in code.co_consts if type(each) is str)
        own = frozenset(keys).union(*map(assigned_names, codes))
        found: list[tuple[Counter, Place]] = [
            (place.identity, place) for place in places_in(reach) if type(place.value) in _NUMBERS
        ]
        found += [((path, place.key), place) for path, each in given if has_parts(each) for place in places_of(each)]
        return {
            counter: place
            for counter, place in found
            # Schedulers and scalers count too, which matters only if the step reads that.
            if type(place.value) in _NUMBERS
            and (not type(place.holder).__module__.startswith("torch.") or place.key in names)
            and (type(place.value) is not float or place.key in own)
        }


_NUMBERS = (int, bool, float, Watched, WatchedFloat)


def keep_counts(tensor_table: TensorTable) -> None:
    """Give each integer that a rehearsal has changed in a tensor its new value, as for ``AveragedModel``'s count."""
    builder = tensor_table.builder
    for _, tensor in tensor_table.pairs():
        storage = tensor._lifetime.storage
        is_count = storage.kind != "input" and storage.meta.numel() == 1 and not storage.meta.dtype.is_floating_point
        if is_count and storage.writers and storage.node is not None:
            with suppress(Unknown):
                plan = (replayer := Replayer(builder.lineage)).plan(storage.node, builder.count)
                if not plan.symbols and plan.basis == "example":
                    storage.source = replayer.run(plan, {})
