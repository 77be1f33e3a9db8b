"""Whether a step fits in a memory, and the largest size at which it does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import chain, islice
from typing import NamedTuple

from shapetrace.analysis.allocator import fits
from shapetrace.analysis.cost import Cost
from shapetrace.dims import Condition, Expr, le, substitute, values_of
from shapetrace.meta.amounts import bytes_in
from shapetrace.meta.gpus import Gpu
from shapetrace.record.specs import SpecError

_NEAR = 4


class Budget(NamedTuple):
    """What a step must fit in: so many bytes of tensors, or with ``gpu`` that card and its allocator."""

    nbytes: int
    name: str
    gpu: Gpu | None = None

    def holds(self, cost: Cost, sizes: Mapping[str, int]) -> bool:
        """Return whether the cost fits at these sizes."""
        if le(substitute(cost.peak_bytes, sizes), self.nbytes) is False:
            return False
        return self.gpu is None or fits(cost, self.gpu, {each: substitute(each, sizes) for each in cost.byte_counts()})


class Fit(NamedTuple):
    """The answer to ``--fit``: the largest ``value`` of a size that fits, or 0.

    With no ``memory`` the limit is the card. ``is_open`` says that the search stopped before the memory was full.
    """

    name: str
    memory: str | None
    value: int
    is_open: bool


def budget_of(memory: int | float | str | None, gpu: Gpu | None) -> Budget:
    if memory is not None:
        return Budget(bytes_in(memory), str(memory))
    if gpu is None:
        raise SpecError('largest needs memory=, such as "24GiB", unless the model was traced with gpu=')
    return Budget(gpu.memory - gpu.context_bytes, gpu.name or "the card", gpu)


def last_passing(
    symbol: Expr, conditions: list[bool | Condition], top: int, likely: int, passes: Callable[[int], bool]
) -> int:
    """The largest value up to ``top`` that meets the conditions and passes a test that has no formula, or 0.

    The test is taken to fail from some value on, give or take a few. ``likely`` is a value that may well pass.
    """
    passes = cache(passes)

    def values(start: int, step: int, count: int) -> Iterator[int]:
        return (value for value in islice(values_of(symbol, conditions, start, step), count) if value <= top)

    if found := next(filter(passes, values(top, -1, _NEAR)), None):
        return found
    low = next(filter(passes, chain(values(min(likely, top), -1, 1), values(1, 1, _NEAR))), 0)
    high = top
    while low:
        while high - low > 1:
            middle = min((low + high) // 2, 4 * low)  # a test at a far larger size may take long
            value = next(values(middle, 1, 1), high)
            low, high = (value, high) if value < high and passes(value) else (low, middle)
        if not (found := max(filter(passes, values(low + 1, 1, _NEAR)), default=0)):
            break
        low, high = found, top
    return low
