"""Implement ``Trace.largest``: find the largest size whose peak memory fits a budget, across paths."""

from __future__ import annotations

import warnings
from collections import Counter
from contextlib import suppress

from shapetrace import dims
from shapetrace.analysis.fitting import Budget, last_passing
from shapetrace.analysis.unknowns import Worst
from shapetrace.dims import Dim, Facts
from shapetrace.dims.printing import sizes_text
from shapetrace.dims.solving import facts_of
from shapetrace.dims.stretches import BEYOND, greatest
from shapetrace.explore.families import Families, sizes_outside
from shapetrace.explore.path import Path
from shapetrace.explore.sweep import Conditions, Region, Sweep
from shapetrace.meta import GuardError, TraceError
from shapetrace.record.recheck import rests_on_values
from shapetrace.record.specialise import check_guards, settle
from shapetrace.record.specs import SpecError

_MOST_TRACES = 400
_MOST_FAILURES = 40  # in a row, before a range is given up
_LOOK_AHEAD = 32  # traces past the answer, since a larger size may take less memory
_LOOK_AHEAD_NODES = 5000  # in all of those that hold for one size, or for one length of a loop
_NODES = "a loop over {} would pass the limit of {:,} nodes; raise max_nodes="
_LONG_LOOP = "a loop over it may take less memory at another length, and only the next few were traced"


class AtLeast(int):
    """A size that fits, where a larger one may fit too. It prints as ``at least 360``, and ``int()`` gives 360."""

    def __repr__(self) -> str:
        return f"at least {int(self)}"


def largest(sweep: Sweep, budget: Budget) -> int:
    """Return the largest value that fits. Warn and return ``AtLeast`` if neither memory nor an op ended the search."""
    _hold_implied_sizes(sweep)
    search = _Search(sweep, budget)
    for index, path in enumerate(sweep.paths.known):
        search.consider(path, index)
    if sweep.paths.retracer is not None:
        search.trace_more()
    if not search.best:
        raise search.nothing_fits()
    if search.best_path not in (None, sweep.paths.listed[0], *sweep.paths.answers):
        sweep.paths.answers = [*sweep.paths.answers, search.best_path]  # type: ignore[list-item]
    if why := search.stopped or search.unknown_beyond():
        warnings.warn(f"a larger {sweep.name} than {search.best} may fit: {why}", stacklevel=3)
        return AtLeast(search.best)
    return search.best


def _hold_implied_sizes(sweep: Sweep) -> None:
    """Fix the sizes that the example's path pins, or ties to another, so that the user need not give them."""
    first = sweep.paths.listed[0]
    facts = facts_of(first.conditions)
    for name in first.example.keys() - sweep.held.keys() - {sweep.name}:
        value = dims.substitute(facts.simplify(first.recording.symbols[name].formula), sweep.held)
        tied = sweep.name in first.recording.pinned and name not in first.recording.pinned
        if dims.free_symbols(value) <= {sweep.name} and not tied:
            sweep.held[name] = value
    sweep.regions = [Region(sweep.conditions(path), path.fails) for path in sweep.paths.known]


class _Search:
    """Finds the best value on each known path from its formulas, and traces the model again where no path is known."""

    def __init__(self, sweep: Sweep, budget: Budget) -> None:
        self._sweep, self._budget = sweep, budget
        self.best = 0
        self.stopped: str | None = None
        self.best_path: Path | None = None
        self._least: tuple[int, int] | None = None  # the smallest value that runs, and its peak
        self._failure: str | None = None
        self._peaks: dict[int, int] = {}  # of the values that were traced
        self._loops: dict[int, int] = {}  # the node count at each traced value that is pinned
        self._formula: Dim | None = None  # the peak of the last path, unless that holds for one value only
        self._limit = sweep.paths.retracer.max_nodes if sweep.paths.retracer else 0
        self._traces = self._nodes = 0
        self._families = Families(sweep)
        self._within: Conditions = [each for each in sweep.restated(sweep.paths.listed[0].needs) if each is not False]

    # ---- On one path

    def _peak(self, path: Path) -> Dim:
        """Return the peak as a formula in the swept size.

        A size derived from the others counts as its lower bound here.
        """
        sweep, symbols = self._sweep, path.recording.symbols
        assert path.cost is not None
        peak = path.cost.peak_bytes
        if path.program is None:
            peak = Worst(symbols, Facts(), ("sizes",))(peak)
        least = {name: each.lower or 0 for name, each in symbols.items() if each.origin == "sizes"}
        peak = dims.substitute(peak, {**least, **sweep.held})
        if missing := sorted(dims.free_symbols(peak) - {sweep.name}):
            raise SpecError(f"the peak also depends on {' and '.join(missing)}: give {missing[0]}=...")
        return peak

    def consider(self, path: Path, index: int) -> None:
        """Update the best value with that of one path. ``index`` is the path's position in ``sweep.regions``."""
        sweep, conditions = self._sweep, self._sweep.conditions(path)
        family, looping = self._families.learn(path)
        if path.fails:
            self._failure = self._failure or (path.recording.error if sweep.first(conditions, 1) else None)
            return
        is_pinned = sweep.name in path.recording.pinned
        with suppress(SpecError):
            self._formula = None if is_pinned else self._peak(path)
        if (least := sweep.first(conditions, 1)) is None:
            return
        peak = self._peak(path)
        if looping and not is_pinned:
            self._rule_out(path, family, looping)
        self._least = min(self._least or (BEYOND, 0), (least, dims.evaluate(peak, {sweep.name: least})))
        limits = [*conditions, dims.le(peak, self._budget.nbytes)]
        top = greatest(sweep.symbol, limits)
        if top == BEYOND:
            raise ValueError(f"any {sweep.name} fits: neither the peak nor a guard limits it")
        if top is None or top <= self.best:
            return
        refusals: dict[int, GuardError] = {}

        def passes(value: int) -> bool:
            try:
                return self._fits(path, value)
            except GuardError as error:
                refusals[value] = error
                return False

        found = last_passing(sweep.symbol, limits, top, path.example[sweep.name], passes)
        if beyond := [value for value in refusals if value > found]:  # values in tensors end this path
            sweep.regions[index] = Region([*conditions, dims.lt(sweep.symbol, min(beyond))], False)
            if sweep.paths.retracer is None:
                self.stopped = str(refusals[min(beyond)])
        if found > self.best:
            self.best, self.best_path = found, path

    def _rule_out(self, path: Path, family: Conditions, looping: set[str]) -> None:
        """Mark the values at which the family cannot fit, whatever its loops hold, so that none of them is traced."""
        sweep = self._sweep
        counts = Counter(sizes_outside(path, looping))
        sizes = (count * dims.substitute(size, sweep.held) for size, count in counts.items())
        least = dims.total(size for size in sizes if dims.free_symbols(size) <= {sweep.name})
        sweep.regions.append(Region([*family, dims.gt(least, self._budget.nbytes)], False))

    def _fits(self, path: Path, value: int) -> bool:
        recording, sizes = path.recording, self._sweep.sizes(value)
        cost = path.cost_for(sizes)
        assert cost is not None
        decided = any(each.basis == "sizes" for each in recording.assumptions) or any(
            recording.symbols[name].origin == "sizes"
            for guard in recording.guards
            for name in guard.condition.symbols & recording.symbols.keys()
        )
        if rests_on_values(recording) if path.program else decided:
            sizes = settle(recording, sizes, path.program)
        elif self._budget.gpu is None and cost is path.cost:
            return True
        return self._budget.holds(cost, sizes)

    # ---- Where no path is known

    def trace_more(self) -> None:
        """Search as if memory grew with the size, then again behind each branch, and last at a few larger sizes."""
        top = self._upper_bound()
        while self._traces < _MOST_TRACES:
            self._narrow_down(self._grow(top))
            if self.stopped:
                return
            if (family := self._families.next_above(self.best, top)) is not None:
                self._within = family
                self._peaks.clear()
            elif not self._look_ahead(top):
                return
        self.stopped = f"the search stopped after {_MOST_TRACES} traces"

    def _upper_bound(self) -> int:
        """Return the first value at which the inputs alone do not fit. No path changes those."""
        sweep = self._sweep
        sizes = [meta.numel() * meta.dtype.itemsize for meta in sweep.paths.listed[0].recording.inputs.values()]
        inputs = dims.substitute(dims.total(size for size in sizes if isinstance(size, dims.Expr)), sweep.held)
        return (greatest(sweep.symbol, [dims.le(inputs, self._budget.nbytes)]) or 0) + 1

    def _grow(self, top: int) -> int:
        """Try growing values until one is too large, and return it."""
        start = self.best + 1
        if not self._traces:
            start = max(start, min(self._guess() or 0, 64 * start, top - 1))
        while start < top:
            before, tried = self.best, self._try_from(start, top)
            if tried is not None and self.best == before:
                return tried
            start = max(min(self._guess() or 2 * self.best, 64 * self.best), self.best + 1) if tried else 2 * start
            if (most := self._most_by_nodes()) < min(start, top):
                if most <= self.best + self.best // 16:
                    self.stopped = _NODES.format(self._sweep.name, self._limit)
                    return self.best + 1
                start = most
        return top

    def _most_by_nodes(self) -> int:
        """Estimate the value at which a loop over the axis nearly reaches the limit on nodes."""
        if len(self._loops) < 2:
            return BEYOND
        (a, few), (b, many) = sorted(self._loops.items())[-2:]
        return a + (self._limit * 49 // 50 - few) * (b - a) // (many - few) if many > few else BEYOND

    def _narrow_down(self, high: int) -> None:
        halve = False
        while high - self.best > (max(self.best // 16, 1) if self.stopped else 1) and self._traces < _MOST_TRACES:
            before, guess = self.best, None if halve or self.stopped else self._guess()
            start = (before + high) // 2 if guess is None else min(max(guess, before + 1), high - 1)
            self._try_from(start, high)
            high, halve = (start if self.best < start else high), not halve

    def _guess(self) -> int | None:
        """Estimate the answer by the last path's formula, or else by a straight line through the last two peaks."""
        if self._formula is not None:
            return greatest(self._sweep.symbol, [dims.le(self._formula, self._budget.nbytes)]) or 1
        if len(self._peaks) < 2:
            return None
        (a, low), (b, high) = sorted(list(self._peaks.items())[-2:])
        return a + (self._budget.nbytes - low) * (b - a) // (high - low) if high > low else None

    def _try_from(self, start: int, stop: int) -> int | None:
        """Trace the first unknown value at which the model runs, and return it."""
        sweep = self._sweep
        for _ in range(_MOST_FAILURES):
            value = sweep.gap(start, stop, self._within)
            if value is None or self._trace(value):
                return value
            start = value + 1
        return None

    def _trace(self, value: int) -> bool:
        """Trace at one value. Return False if the model fails there."""
        sweep = self._sweep
        self._traces += 1
        try:
            path = sweep.trace(value)
        except TraceError as error:
            self.stopped = f"at {sizes_text(sweep.sizes(value))}, {error.message}"
            return True
        count = len(sweep.regions)
        self.consider(path, count - 1)
        loops = sweep.name in path.recording.pinned or len(sweep.regions) > count
        self._nodes += path.nodes if loops else 0
        if not path.fails and sweep.name in path.recording.pinned:
            graphs = path.recording.graph, path.recording.backward_graph
            self._loops[value] = max(len(graph.nodes) for graph in graphs if graph)
        if not path.fails:
            self._peaks[value] = dims.evaluate(self._peak(path), {sweep.name: value})
            self.stopped = self.stopped if self._peaks[value] <= self._budget.nbytes else None
        return not path.fails

    def _look_ahead(self, top: int) -> bool:
        """Try a few larger values, and return whether one fits."""
        before, self._nodes = self.best, 0
        near, far = [before + 1] * (_LOOK_AHEAD // 4), [(before + 1) << step for step in range(1, top.bit_length())]
        loops = self.best_path is None or self._sweep.name in self.best_path.recording.pinned
        exhausted, unfinished = set(), False
        for start in [*near, *far[:2], *near * 3, *([] if loops else far[2:])]:
            if self._nodes > _LOOK_AHEAD_NODES:
                unfinished = not loops and self._sweep.gap(before + 1, top) is not None
                break
            if start not in exhausted and (value := self._sweep.gap(start, top)) is not None:
                self._trace(value)
            else:
                exhausted.add(start)
            if self.best > before or self.stopped:
                break
        self.stopped = _LONG_LOOP if unfinished else None  # else memory has ended it, whatever failed further on
        return self.best > before

    # ---- Explanations

    def unknown_beyond(self) -> str | None:
        """Say why a larger value may fit, where nothing can be traced again: an unknown path may be cheaper."""
        sweep, path = self._sweep, self.best_path
        if path is None or sweep.paths.retracer is not None:
            return None
        with suppress(dims.SearchTooLong):
            if (value := sweep.gap(self.best + 1, self._upper_bound(), sweep.restated(path.needs))) is not None:
                return sweep.why_unknown(path, value)
        return None

    def nothing_fits(self) -> Exception:
        sweep, first = self._sweep, self._sweep.paths.listed[0].recording
        if self.stopped:
            return TraceError(f"no {sweep.name} was found to fit: {self.stopped}")
        if self._least is None:
            given = {name: size for name, size in sweep.held.items() if isinstance(size, int)}
            if self._failure and sweep.paths.is_explored:
                return GuardError(f"the model fails at every {sweep.name} that was tried: {self._failure}")
            check_guards(first.guards, given, given, first.checks)
            return GuardError(f"no {sweep.name} satisfies {' and '.join(map(str, first.guards))}")
        least, needed = self._least
        amount = f"{needed / 2**30:.1f} GiB" if needed >= 2**30 else f"{needed:,} bytes"
        floor = ", the least that the trace's guards allow," if least > 1 else ""
        where = f"{'on' if self._budget.gpu else 'in'} {self._budget.name}"
        return ValueError(f"no {sweep.name} fits {where}: the peak at {sweep.name}={least}{floor} is already {amount}")
