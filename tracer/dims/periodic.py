"""Conditions that depend only on one symbol's remainder, decided by trying every remainder."""

from __future__ import annotations

import operator
from fractions import Fraction
from functools import lru_cache
from math import gcd, lcm

from shapetrace.dims.conditions import EQ, GE, NE, Condition
from shapetrace.dims.expr import FLOOR, SYMBOL, Expr, terms_of
from shapetrace.dims.polynomials import symbols_in

LONGEST_PERIOD = 1024

Residues = tuple[int, frozenset[int]]  # a period, and the remainders that are allowed


def _trend(expr: Expr) -> tuple[Fraction, int] | None:
    """`(slope, period)` such that adding the period to the symbol adds `slope*period` to the formula."""
    slope, period = Fraction(0), 1
    for (factor, *others), coefficient in terms_of(expr):
        if others:
            return None
        if factor.kind == SYMBOL:
            slope += coefficient
            continue
        inner = _trend(factor.args[0]) if factor.kind == FLOOR and isinstance(factor.args[1], int) else None
        if inner is None:
            return None
        rate = inner[0] / factor.args[1]
        slope, period = slope + coefficient * rate, lcm(period, inner[1], rate.denominator)
    return slope, period


@lru_cache(512)
def allowed_residues(condition: Condition) -> tuple[Expr, int, frozenset[int]] | None:
    """The symbol, the period and the remainders that satisfy a comparison, if it repeats."""
    if condition.parts or len(condition.symbols) > 1 or not 2 < condition.expr.size <= 40:
        return None
    if plain := plain_stride(condition):
        return plain[0], plain[1], frozenset({plain[2]})
    trend = _trend(condition.expr)
    if trend is None or trend[0] or trend[1] > LONGEST_PERIOD:
        return None
    (symbol,) = symbols_in(condition.expr).values()
    period = trend[1]
    # Rewrites may have used the symbol's lower bound, so sample above it.
    start = int(max(symbol.low, 0))
    sizes = range(start, start + period)
    holds = {EQ: operator.eq, NE: operator.ne, GE: operator.ge}[condition.kind]
    values = _column(condition.expr, sizes)
    return symbol, period, frozenset(size % period for size, value in zip(sizes, values) if holds(value, 0))


def _column(expr: Expr, sizes: range) -> list[int]:
    """The values at all the sizes at once, of a formula that has a trend."""
    values = [expr.const] * len(sizes)
    for (factor,), coefficient in terms_of(expr):
        parts, divisor = (sizes, 1) if factor.kind == SYMBOL else (_column(factor.args[0], sizes), factor.args[1])
        values = [value + coefficient * (part // divisor) for value, part in zip(values, parts)]
    return values


def plain_stride(condition: Condition) -> tuple[Expr, int, int] | None:
    """`(h, m, r)` for `h % m == r`, however large `m` is."""
    if condition.kind != EQ or len(condition.expr.terms) != 2:
        return None
    ((symbol, *others), one), ((floor, *more), times) = condition.expr.terms
    if others or more or one != 1 or symbol.kind != SYMBOL or floor.kind != FLOOR or floor.args != (symbol, -times):
        return None
    return (symbol, -times, -condition.expr.const) if times < condition.expr.const <= 0 else None


def intersect(a: Residues, b: Residues) -> Residues | None:
    """The remainders that both allow, unless there are too many to list."""
    if a[0] < b[0]:
        a, b = b, a
    period = lcm(a[0], b[0])
    if period // a[0] * len(a[1]) > 4 * LONGEST_PERIOD:
        return None
    return period, frozenset(n for residue in a[1] for n in range(residue, period, a[0]) if n % b[0] in b[1])


def stride_of(period: int, residues: frozenset[int]) -> tuple[int, int]:
    """The largest `m`, with its `r`, such that all the residues are `r` modulo `m`."""
    first = min(residues)
    modulus = gcd(period, *[residue - first for residue in residues])
    return modulus, first % modulus


def as_remainder(symbol: Expr, period: int, residues: frozenset[int]) -> tuple[Expr, int, int] | None:
    """`(x, m, r)` if the residues say just `x % m == r`, for `x` the symbol or a size like `(h + 3)//4`."""
    starts = frozenset(residue for residue in residues if (residue - 1) % period not in residues)
    if not starts:
        return None
    repeat, first = stride_of(period, starts)
    length = len(residues) // len(starts)
    if len(starts) * repeat != period or repeat % length or any((each - first) % repeat >= length for each in residues):
        return None
    offset = -first % length
    base = (symbol + offset) // length
    assert isinstance(base, Expr)
    return base, repeat // length, (first + offset) % repeat // length
