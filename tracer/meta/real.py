"""Floats that are made from sizes or read from tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shapetrace.dims import Expr, evaluate, free_symbols
from shapetrace.meta.context import oracle

_SIGNS = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.pow: "**",
}


@dataclass(frozen=True, slots=True, repr=False)
class Real:
    """``function(*operands)``, such as ``seq ** -0.5``. A rule meets it where a float may stand.

    ``float(real)`` pins the sizes in it, so take the value only where it decides a shape.
    """

    function: Callable[..., Any]
    operands: tuple[Any, ...]

    def evaluate(self, sizes: Mapping[str, Any]) -> Any:
        return self.function(*(number_at(operand, sizes) for operand in self.operands))

    def symbols(self) -> frozenset[str]:
        return frozenset().union(*map(symbols_of, self.operands))

    def __float__(self) -> float:
        return float(oracle().pin_real(self))

    def __repr__(self) -> str:
        if self.function not in _SIGNS:
            return f"{self.function.__name__}({', '.join(map(str, self.operands))})"
        texts = [f"({text})" if " " in text else text for text in map(str, self.operands)]
        return f" {_SIGNS[self.function]} ".join(texts)


def number_at(value: Any, sizes: Mapping[str, Any]) -> Any:
    """The number that a formula or a ``Real`` is at these sizes. Anything else comes back as it is."""
    if type(value) is Real:
        return value.evaluate(sizes)
    return evaluate(value, sizes) if type(value) is Expr else value


def symbols_of(value: Any) -> frozenset[str]:
    if type(value) is Real:
        return value.symbols()
    return free_symbols(value) if type(value) is Expr else frozenset()
