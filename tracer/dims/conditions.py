"""Conditions on sizes, and their `and`, `or` and `not`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

from shapetrace import dims
from shapetrace.dims.expr import Dim, Expr, find_interned, intern, needs_sizes

EQ, NE, GE, AND, OR = "==", "!=", ">=", "and", "or"


class Condition:
    """A condition on sizes that their own bounds do not settle.

    >>> ge((symbol("h") + 31)//32, 2)
    h >= 33
    """

    __slots__ = ("__weakref__", "expr", "kind", "order", "parts", "symbols")

    kind: str
    expr: Expr  # what a comparison compares with zero
    parts: tuple[Condition, ...]  # of an `and` or an `or`
    symbols: frozenset[str]
    order: tuple[Any, ...]

    __hash__ = object.__hash__

    def __init__(self) -> None:
        raise TypeError("make a condition with eq(), le() and their kin, or with parse_condition()")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a condition is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return (_joined, (self.kind, self.parts)) if self.parts else (comparison, (self.kind, self.expr))

    def __deepcopy__(self, memo: object) -> Condition:
        return self

    def __repr__(self) -> str:
        return dims.printing.show_condition(self)

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return dims.parsing.reads_as(other, self)
        return self is other if isinstance(other, Condition) else NotImplemented

    def __bool__(self) -> bool:
        raise needs_sizes(f"whether {self} depends on the sizes", self.symbols)

    @property
    def equality(self) -> tuple[Dim, Dim] | None:
        """The two sides as they print, if this is an `==`."""
        return dims.printing.sides(self.expr) if self.kind == EQ else None


def comparison(kind: str, expr: Expr) -> Condition:
    """`expr` compared with zero, which the caller has already brought to normal form."""
    found = find_interned((kind, expr))
    if found is not None:
        return found
    order = (0, expr.order[:2], kind, expr.terms[0][1] < 0 if expr.terms else False, expr.order)
    return intern(Condition, (kind, expr), kind=kind, expr=expr, parts=(), symbols=expr.symbols, order=order)


def _joined(kind: str, parts: tuple[Condition, ...]) -> Condition:
    symbols = frozenset().union(*[part.symbols for part in parts])
    order = (1, kind, tuple(part.order for part in parts))
    return intern(Condition, (kind, parts), kind=kind, parts=parts, symbols=symbols, order=order)


def comparisons_in(condition: Condition) -> Iterator[Condition]:
    if not condition.parts:
        yield condition
    for part in condition.parts:
        yield from comparisons_in(part)


def all_of(*conditions: bool | Condition) -> bool | Condition:
    """`all_of(ge(h, 8), le(h, 64))` is `h >= 8 and h <= 64`."""
    return _combine(AND, conditions)


def any_of(*conditions: bool | Condition) -> bool | Condition:
    """`any_of(eq(a, b), eq(a, 1))` is `a == 1 or a == b`."""
    return _combine(OR, conditions)


def _combine(kind: str, conditions: tuple[bool | Condition, ...]) -> bool | Condition:
    decisive = kind == OR
    parts: dict[Condition, None] = {}
    for condition in conditions:
        if isinstance(condition, Condition):
            parts.update(dict.fromkeys(condition.parts if condition.kind == kind else (condition,)))
        elif bool(condition) == decisive:
            return decisive
    if len(parts) < 2:
        return next(iter(parts), not decisive)
    for part in parts:
        if not part.parts and negate(part) in parts:
            return decisive
        if part.kind == GE:
            # x >= 0 and x <= 0 is x == 0; x >= 1 or x <= -1 is x != 0
            middle = part.expr + decisive
            mirror = dims.le(middle, -decisive)
            if isinstance(mirror, Condition) and mirror in parts and mirror is not part:
                merged = (dims.ne if decisive else dims.eq)(middle, 0)
                if not isinstance(merged, Condition) or not merged.parts:
                    return _combine(kind, (merged, *[p for p in parts if p is not part and p is not mirror]))
    return _joined(kind, tuple(sorted(parts, key=lambda part: part.order)))


def negate(condition: bool | Condition) -> bool | Condition:
    """`negate(le(seq, 512))` is `seq >= 513`."""
    if not isinstance(condition, Condition):
        return not condition
    if condition.parts:
        return _combine(AND if condition.kind == OR else OR, tuple(map(negate, condition.parts)))
    return {EQ: dims.ne, NE: dims.eq, GE: dims.lt}[condition.kind](condition.expr, 0)
