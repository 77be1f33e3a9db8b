"""Putting numbers or other formulas in place of symbols."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, overload

from shapetrace.dims.comparisons import eq, ge, ne
from shapetrace.dims.conditions import AND, EQ, GE, NE, Condition, all_of, any_of
from shapetrace.dims.expr import FLOOR, MIN, Dim, Expr, product, total
from shapetrace.dims.extremes import maximum, minimum

_COMPARE = {EQ: eq, NE: ne, GE: ge}


def free_symbols(x: Dim | Condition) -> frozenset[str]:
    """`free_symbols(batch*seq)` is `{"batch", "seq"}`."""
    return x.symbols if isinstance(x, (Expr, Condition)) else frozenset()


@overload
def evaluate(x: Dim, sizes: Mapping[str, int]) -> int: ...
@overload
def evaluate(x: Condition, sizes: Mapping[str, int]) -> bool: ...
@overload
def evaluate(x: Dim | Condition, sizes: Mapping[str, int]) -> int: ...
def evaluate(x: Dim | Condition, sizes: Mapping[str, int]) -> int:
    """`evaluate(h//2, {"h": 9})` is 4. A missing size is a `KeyError`. A comparison that divides by zero is false."""
    if isinstance(x, Expr):
        return _value(x, sizes, {})
    if not isinstance(x, Condition):
        return x
    if x.parts:
        return (all if x.kind == AND else any)(evaluate(part, sizes) for part in x.parts)
    try:
        value = _value(x.expr, sizes, {})
    except ZeroDivisionError:
        return False
    return value >= 0 if x.kind == GE else (value == 0) == (x.kind == EQ)


def _value(expr: Expr, sizes: Mapping[str, int], known: dict[Expr, int]) -> int:
    if expr.name is not None:
        return sizes[expr.name]
    if expr.terms:
        result = expr.const
        for monomial, term in expr.terms:
            for factor in monomial:
                term *= _value(factor, sizes, known) if factor.name is None else sizes[factor.name]
            result += term
        return result
    if expr not in known:
        args = [_value(arg, sizes, known) if type(arg) is Expr else arg for arg in expr.args]
        known[expr] = args[0] // args[1] if expr.kind == FLOOR else min(args) if expr.kind == MIN else max(args)
    return known[expr]


@overload
def substitute(x: bool | Condition, mapping: Mapping[str, Dim]) -> bool | Condition: ...  # type: ignore[overload-overlap]
@overload
def substitute(x: Dim, mapping: Mapping[str, Dim]) -> Dim: ...
def substitute(x: Dim | Condition, mapping: Mapping[str, Dim]) -> Dim | Condition:
    """`substitute(batch*seq, {"seq": 128})` is `128*batch`. Symbols that the mapping lacks stay."""
    if not isinstance(x, (Expr, Condition)):
        return x
    given: dict[str, Any] = {name: mapping[name] for name in x.symbols if name in mapping}
    if not given:
        return x
    if len(given) == len(x.symbols) and Expr not in map(type, given.values()):
        return evaluate(x, given)
    done: dict[Expr, Dim] = {}

    def visit(dim: Dim) -> Dim:
        if not isinstance(dim, Expr) or given.keys().isdisjoint(dim.symbols):
            return dim
        if dim not in done:
            done[dim] = rebuild(dim, visit) if dim.name is None else given[dim.name]
        return done[dim]

    return visit(x) if isinstance(x, Expr) else rebuild_condition(x, visit)


def rebuild(expr: Expr, visit: Callable[[Dim], Dim]) -> Dim:
    """A sum or a compound atom, made again from what `visit` makes of its operands."""
    if expr.terms:
        terms = [product((coefficient, *map(visit, monomial))) for monomial, coefficient in expr.terms]
        return total((expr.const, *terms))
    args = [visit(arg) for arg in expr.args]
    return args[0] // args[1] if expr.kind == FLOOR else minimum(*args) if expr.kind == MIN else maximum(*args)


def rebuild_condition(condition: Condition, visit: Callable[[Dim], Dim]) -> bool | Condition:
    if condition.parts:
        parts = [rebuild_condition(part, visit) for part in condition.parts]
        return all_of(*parts) if condition.kind == AND else any_of(*parts)
    try:
        return _COMPARE[condition.kind](visit(condition.expr), 0)
    except ZeroDivisionError:
        return False
