"""Rewrites of a formula that known equalities allow."""

from __future__ import annotations

from collections.abc import Mapping
from math import gcd, inf
from typing import NamedTuple

from shapetrace.dims.evaluation import rebuild, substitute
from shapetrace.dims.expr import (
    SYMBOL,
    Dim,
    Expr,
    Monomial,
    all_terms,
    atoms_of,
    from_terms,
    product,
    terms_of,
    total,
    unchecked_symbol,
)
from shapetrace.dims.polynomials import linear_coefficient, split, symbols_in


class Rule(NamedTuple):
    """`coefficient*monomial` equals `value`, which is simpler."""

    monomial: Monomial
    coefficient: int
    value: Dim

    def apply(self, dim: Dim) -> Dim:
        times, rest = split(dim, self.monomial, self.coefficient)
        return dim if times == 0 else times * self.value + rest


def _standing(symbol: Expr) -> float:
    """Named sizes outrank those that data decides."""
    return min(symbol.low, 1)


def solved_for_symbol(zero: Expr) -> tuple[Expr, Dim] | None:
    """The symbol that `zero == 0` had best remove, and its value."""
    options = []
    for variable in atoms_of(zero):
        sign = linear_coefficient(zero, variable) if variable.kind == SYMBOL else 0
        if abs(sign) == 1:
            value = variable - sign * zero
            others = symbols_in(value)
            if variable.name not in others and all(_standing(variable) <= _standing(s) for s in others.values()):
                subtracts = any(monomial and coefficient < 0 for monomial, coefficient in all_terms(value))
                options.append(((not subtracts, variable.order), variable, value))
    return max(options, key=lambda option: option[0])[1:] if options else None


def rule_from(zero: Expr) -> Rule | None:
    """The rule that removes the most involved term of `zero == 0`, if there is one."""

    def weight(term: tuple[Monomial, int]) -> tuple[float, ...]:
        standing = min(_standing(symbol) for symbol in symbols_in(*term[0]).values())
        return -standing, sum(factor.size for factor in term[0]), abs(term[1])

    *others, (monomial, coefficient) = sorted(terms_of(zero), key=weight)
    if len(others) > 1 and abs(coefficient) == 1:  # it would trade one term for several
        return None
    return Rule(monomial, coefficient, from_terms({monomial: coefficient}) - zero)


def use_strides(expr: Expr, strides: Mapping[Expr, tuple[int, int]]) -> Dim:
    """One form for formulas that are equal given `h % m == r`: write `h` as `m*k + r`, simplify, and go back."""
    counts = {}
    forward = {}
    for symbol, (modulus, residue) in strides.items():
        if symbol.name in expr.symbols:
            count = unchecked_symbol(f"{symbol.name}/", -inf)
            counts[count] = symbol, modulus, residue
            forward[str(symbol.name)] = modulus * count + residue
    if not counts:
        return expr

    def back(dim: Dim) -> Dim:
        if not isinstance(dim, Expr):
            return dim
        return total(term_back(*term) for term in all_terms(dim))

    def term_back(monomial: Monomial, coefficient: int) -> Dim:
        ours = [counts[factor] for factor in monomial if factor in counts]
        rest = [
            factor if factor.kind == SYMBOL else rebuild(factor, back) for factor in monomial if factor not in counts
        ]
        # Deal the coefficient out evenly, so that an area is (h//2)*(w//2) and not h*(w//4).
        divisors = [modulus for _, modulus, _ in ours]
        while any(gcd(coefficient, divisor) > 1 for divisor in divisors):
            for index, divisor in enumerate(divisors):
                shared = gcd(coefficient, divisor)
                step = next((prime for prime in (2, 3, 5, 7) if shared % prime == 0), shared)
                coefficient, divisors[index] = coefficient // step, divisor // step
        # (m//d)*k = h//d - r//d, for d that divides m
        sizes = [symbol // divisor - residue // divisor for (symbol, _, residue), divisor in zip(ours, divisors)]
        return product((coefficient, *sizes, *rest))

    return back(substitute(expr, forward))
