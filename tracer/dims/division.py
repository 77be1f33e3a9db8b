"""Floor division, brought to one form. Each rewrite is commented with its identity."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import lru_cache

from shapetrace.dims.expr import CACHE_SIZE, FLOOR, Dim, Expr, all_terms, atom, atoms_of, terms_of
from shapetrace.dims.intervals import quotient_range
from shapetrace.dims.polynomials import content, divide, divide_exactly, factors, linear_coefficient, shrink, split
from shapetrace.dims.prover import bounds


@lru_cache(CACHE_SIZE)
def floor_div(x: Dim, y: Dim) -> Dim:
    if isinstance(y, Expr):
        return _by_formula(x, y)
    if not isinstance(x, Expr):
        return x // y
    if y == 0:
        raise ZeroDivisionError(f"{x} is divided by zero")
    return _by_number(x, y) if y > 0 else _by_number(-x, -y)


def _by_number(x: Expr, c: int) -> Dim:
    if c == 1:
        return x
    # (c*q + x)//c = q + x//c
    if not 0 <= x.const < c or any(coefficient % c == 0 for _, coefficient in x.terms):
        whole, rest = split(x - x.const, (), c)
        return floor_div(rest + x.const % c, c) + (whole + x.const // c)
    # (-x)//c = -((x + c - 1)//c)
    if terms_of(x)[0][1] < 0:
        return -floor_div(c - 1 - x, c)
    # (g*x + r)//(g*c) = (x + r//g)//c
    shared = math.gcd(content(x), c)
    if shared > 1:
        return floor_div(shrink(x, shared), c // shared)
    return _unnested(x, c)


def _by_formula(x: Dim, y: Expr) -> Dim:
    if not isinstance(x, Expr) and x == 0:
        return 0
    number, parts = factors(y)
    if number < 0:
        return floor_div(-x, -y)
    # (g*x)//(g*y) = x//y
    shared: list[Dim] = [math.gcd(number, *[coefficient for _, coefficient in all_terms(x)]), *parts]
    for part in shared:
        if isinstance(part, Expr) or part > 1:
            top, bottom = divide_exactly(x, part), divide_exactly(y, part)
            if top is not None and bottom is not None:
                return floor_div(top, bottom)
    # (y*q + x)//y = q + x//y
    divisor = all_terms(y)
    whole, rest = split(x, *divisor[0]) if len(divisor) == 1 else divide(x, y) or (0, x)
    if whole != 0:
        return whole + floor_div(rest, y)
    return _unnested(x, y)


def _unnested(x: Dim, y: Dim) -> Dim:
    divisor = bounds(y)
    low, high = quotient_range(bounds(x), divisor)
    if low == high:
        return int(low)
    inner = [factor for factor in atoms_of(x) if factor.kind == FLOOR] if isinstance(x, Expr) else []
    if isinstance(x, Expr) and len(inner) == 1 and divisor[0] > 0:
        top, bottom = inner[0].args
        sign = linear_coefficient(x, inner[0])
        # (t//b + a)//y = (t + a*b)//(b*y), for y > 0
        if sign == 1:
            return floor_div(top + (x - inner[0]) * bottom, bottom * y)
        if sign == -1 and not isinstance(bottom, Expr):
            return floor_div(bottom - 1 - top + (x + inner[0]) * bottom, bottom * y)
    return atom(FLOOR, (x, y), low, high)


def ceil_div(a: Dim, b: Dim) -> Dim:
    """`ceil_div(h, 32)` is `(h + 31)//32`: the quotient rounded up."""
    return (a + (b - 1)) // b if (b.low if isinstance(b, Expr) else b) > 0 else -(-a // b)


def floor_scaled(dim: Dim, factor: float) -> Dim | None:
    """`floor_scaled(h, 0.6)` is `(3*h)//5`: `math.floor(dim * factor)` in doubles, for `0 <= dim < 2**31`.

    None if rounding can part the two, as in `100 * 0.29`, which is just under 29.
    """
    if not math.isfinite(factor):
        return None
    if not isinstance(dim, Expr):
        return math.floor(dim * factor)
    ratio = _exact_ratio(factor)
    return None if ratio is None else dim * ratio.numerator // ratio.denominator


@lru_cache(256)
def _exact_ratio(factor: float) -> Fraction | None:
    exact = Fraction(factor)
    if abs(exact.numerator) < 2**22:  # the product fits a double
        return exact
    ratio = exact.limit_denominator(2**19)
    if not 0 < abs(ratio.numerator) < 2**19:
        return None
    # With so small a numerator, rounding matters only where dim*ratio is whole. The product must not fall below that
    # integer: it is above it, or within half of the narrowest gap between doubles.
    error = (exact - ratio) / abs(ratio)
    return ratio if -Fraction(1, 2**54) <= error <= Fraction(1, 2**52) else None
