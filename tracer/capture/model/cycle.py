"""Choose the calls of a training step that together show its whole cycle.

A step that tests its own counter does different things in different calls. Each such test is followed to the call at
which it comes out the other way, by setting the counter forward, so a long cycle takes few calls.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from shapetrace.capture.model.counters import Counter, Counters, Test
from shapetrace.capture.options import Learnt, NeedsAnotherRun
from shapetrace.meta import TraceError
from shapetrace.meta.notes import note
from shapetrace.record.events import Event, Ran
from shapetrace.record.growth import Growth
from shapetrace.record.recording import Assumption, Finding, Source
from shapetrace.record.replay import Lineage

# What a step does less often is mostly to save or upload a checkpoint, which a trace must not set off.
LONGEST_CYCLE = 256
_CALLS_IN_A_ROW = 33  # where there is no counter to set forward
_MOST_EVENTS = 60_000  # beyond this length of the log, no more calls are made in a row
_MOST_BRANCHES = 16


class _Visit(NamedTuple):
    """A call to make: with these values of the counters, for the test at ``source``."""

    values: dict[Counter, int]
    source: Source | None


class Cycle:
    """Decides after each rehearsal of a step whether another is needed, and with which values of its counters."""

    def __init__(self, counters: Counters, log: list[Event], examples: Any, learnt: Learnt) -> None:
        self._counters, self._log, self._examples, self._learnt = counters, log, examples, learnt
        self._ends: list[int] = []
        self._seen: set[tuple[Any, bool]] = set()  # the outcomes of tests
        self._tried: set[Any] = set()  # the tests that have been followed
        self._planned: deque[_Visit] = deque()
        self._to_repeat: list[_Visit] = []  # a call for each way through the step
        self._repeating = self._in_a_row = False
        self._owed = 0  # calls to make in a row, before any counter is set forward
        self._rising = learnt.follows_growth
        self._visit: _Visit | None = None  # None for the call that comes next anyway
        self._fullest: tuple[int, _Visit] | None = None  # the call with the most ops, and their number
        self._last_ops = 0
        self._branches: dict[Source, None] = {}
        self._beyond: dict[Source, None] = {}
        self._flips = 0
        self.varies = learnt.follows_growth  # whether the calls differ, so that each counts for the peak

    @contextmanager
    def rehearsal(self, arguments: Any, assumptions: list[Assumption]) -> Iterator[None]:
        """Enter this around one rehearsal. ``assumptions`` is the list that it adds to."""
        counters, start = self._counters, len(self._log)
        values, known = dict(counters.values), len(counters.strides)
        with self.may_fail(), counters.watching(arguments) as tests:
            yield
        self.end_call()
        self._owed = max(self._owed - 1, 0)
        self._flips += counters.flipped
        is_first = len(self._ends) == 1
        sources = [each.source for each in assumptions if each.basis == "example" and each.source]
        in_a_tensor = any("%" in source.text for source in sources)
        if not self._in_a_row and (counters.counts_otherwise or in_a_tensor):
            self._owed, self.varies, self._in_a_row = _CALLS_IN_A_ROW, True, True
        elif counters.flipped and self._flips == 2 and not tests:  # as when two models take turns
            self._owed, self.varies = max(self._owed, 2), True
        if is_first:
            self._owed = max(self._owed, bool(counters.strides or counters.flipped))
            return
        source = self._visit and self._visit.source
        self._last_ops = sum(type(event) is Ran for event in self._log[start:])
        if self._fullest is None or self._last_ops > self._fullest[0]:
            self._fullest = self._last_ops, _Visit(values, source)
        if outcomes := {(test.site, test.outcome) for test in tests} - self._seen:
            self._seen |= outcomes
            turned = [test.source for test in tests if (test.site, not test.outcome) in self._seen]
            if new := [each for each in turned if each not in self._branches or each == source]:
                self._owed, self.varies = max(self._owed, 1), True
                self._branches.update(dict.fromkeys(new))
                self._planned = deque(each for each in self._planned if each.source not in new or self._visit)
            self._plan(values, tests)
            self._to_repeat.append(_Visit(values, source))
            # A branch may create state the first time, or count with a counter of its own.
            if len(counters.strides) > known or self._growth().has_just_risen():
                self._planned.append(_Visit(values, source))

    def _plan(self, values: dict[Counter, int], tests: list[Test]) -> None:
        """Plan a call for each test that has come out one way only."""
        for index, test in enumerate(tests):
            if (test.site, not test.outcome) in self._seen or test.site in self._tried:
                continue
            if test.source in self._learnt.untraced:
                continue
            self._tried.add(test.site)
            # An optimizer may have a counter for each weight.
            counters = frozenset().union(*(each.formula.counters for each in tests if each.site == test.site))
            moves = [dict.fromkeys(counters, count) for count in range(1, LONGEST_CYCLE + 1)]
            flipping = [each for each in moves if _outcome(test, each) is not test.outcome]
            earlier = {each.site: each for each in tests[:index]}.values()
            reaching = (move for move in flipping if all(_outcome(each, move) is each.outcome for each in earlier))
            if flipping and len(self._tried) <= _MOST_BRANCHES:
                move, strides = next(reaching, flipping[0]), self._counters.strides
                moved = {each: value + strides[each] * move.get(each, 0) for each, value in values.items()}
                self._planned.append(_Visit(moved, test.source))
            elif flipping or self._flips_later(test, values):
                self._beyond[test.source] = None

    def _flips_later(self, test: Test, values: dict[Counter, int]) -> bool:
        """Return whether a test comes out the other way much later, or near one of the test's own numbers."""
        later = (dict.fromkeys(test.formula.counters, LONGEST_CYCLE << power) for power in range(1, 24))
        if any(_outcome(test, each) is not test.outcome for each in later):
            return True
        for counter in test.formula.counters:
            value, stride = values[counter], self._counters.strides[counter]
            for number in (each for each in test.formula.constants if abs(each) < 2**62):
                count = int(number - (value if number > value or stride < 0 else value % (number or 1))) // stride
                nearby = ({counter: count + offset} for offset in range(-3, 4) if count + offset > 0)
                if any(_outcome(test, each) is not test.outcome for each in nearby):
                    return True
        return False

    def wants_rehearsal(self) -> bool:
        """Return whether another rehearsal is needed, and set the counters for the next call."""
        self._visit, calls = None, len(self._ends)
        if self._learnt.only_two_calls:
            return False
        has_room = calls < 3 or len(self._log) < _MOST_EVENTS
        if self._rising and calls >= 3 and not self._growth().is_steady():
            self._rising, self._owed = False, max(self._owed, calls)  # what ended the rise may have created state
        may_free = any(each.source not in (None, *self._branches) for each in self._planned)  # a branch not yet seen
        in_a_row = self._rising and calls < (LONGEST_CYCLE + 3 if may_free else _CALLS_IN_A_ROW)
        if self._owed == 1 or (has_room and (self._owed or in_a_row)):
            return True
        if not self._planned and len(self._branches) > 1 and has_room:
            # One branch may have left state that counts in another. The call after each has its gradients.
            self._planned, self._to_repeat, self._repeating = deque(self._to_repeat), [], True
        self._owed = 2 * (self._repeating and bool(self._planned))
        fullest = self._fullest[1] if self._fullest and self._branches and self._fullest[0] > self._last_ops else None
        self._visit = self._planned.popleft() if self._planned else fullest
        if self._visit is not None:
            self._counters.values.update(self._visit.values)
        return (
            bool(self._planned or self._owed) or self._visit != fullest
        )  # the fullest call is the one that is described

    def prepare_last_call(self, arguments: Any) -> None:
        if self._counters.values and not self._learnt.only_two_calls:
            self._counters.set(arguments)

    @contextmanager
    def may_fail(self) -> Iterator[None]:
        """Start the trace again without a call that fails, unless any trace would make it."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if self._learnt.only_two_calls or not (self._ends[1:] or (self._ends and self._owed)):
                raise
            reason = error.message if isinstance(error, TraceError) else f"{type(error).__name__}: {error}"
            source = self._visit and self._visit.source
            untraced = {**self._learnt.untraced, source: reason}
            raise NeedsAnotherRun(replace(self._learnt, untraced=untraced)) from None

    def end_call(self) -> None:
        self._ends.append(len(self._log))

    def _growth(self) -> Growth:
        return Growth(self._log, self._ends, self._examples)

    def finish(self, lineage: Lineage) -> list[Finding]:
        """Write the notes, and return the findings. Where memory seems to grow, start again to see if it stops."""
        learnt, growth = self._learnt, self._growth()
        if not learnt.growth and not learnt.only_two_calls:
            if learnt.follows_growth and (found := growth.findings(lineage)):
                raise NeedsAnotherRun(replace(learnt, follows_growth=False, growth=tuple(found)))
            if not learnt.follows_growth and (growth.has_just_risen() or growth.is_steady()):
                raise NeedsAnotherRun(replace(learnt, follows_growth=True))
        if self._branches:
            note(
                f"The step branches on its own counter ({_listed(self._branches)}). The peak is that of the whole "
                "cycle; the graph and the FLOPs are those of the call that does most."
            )
        elif self.varies:
            note(f"The step's calls may differ. The peak is the highest of {len(self._ends)} calls in a row.")
        if self._rising and self._branches:
            note("Memory grew until a counter was set forward, so what the calls in between keep is left out.")
        if self._beyond:
            note(
                f"A test of the step's counter ({_listed(self._beyond)}) comes out the other way only after more than "
                f"{LONGEST_CYCLE} calls, which is left out. To see it, set the counter near there before the trace."
            )
        if unfollowed := self._counters.unfollowed():
            note(
                f"A test of a float that comes from the step's counter ({_listed(unfollowed)}) cannot be followed, so "
                "only the side that the next calls take is traced. To see the other, set the counter there first."
            )
        for source, reason in learnt.untraced.items():
            what = f"The branch at {source}" if source else "What the step does after its second call"
            note(f"{what} is left out, as tracing it failed: {reason}")
        for each in learnt.growth:
            note(f"The peak is that of an early step: {each.source or 'in the step'}: {each.message}.")
        return list(learnt.growth)


def _outcome(test: Test, moves: dict[Counter, int]) -> bool:
    with suppress(ArithmeticError, TypeError, ValueError):
        return bool(test.formula.value_after(moves))
    return test.outcome


def _listed(sources: Iterable[Source]) -> str:
    return ", ".join(map(str, sources))
