"""The functions of other libraries that a trace runs in a way of its own, since the real ones need a GPU."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import reduce
from types import FunctionType
from typing import Any, Protocol, TypeVar

from shapetrace.meta.registry import Rule, Rules

_F = TypeVar("_F", bound=Callable[..., Any])

# By the module's name, so that none is imported, and then by the function's dotted path in it.
SUBSTITUTES: dict[str, dict[str, Callable[..., Any]]] = {}


class Tracing(Protocol):
    """The running trace, as a substitute sees it."""

    rules: Rules
    memo: dict[Any, Any]  # for what a substitute keeps until the run ends

    def is_traced(self, arguments: Any) -> bool:
        """Tell whether a call is the model's. A trace also runs fake kernels, and real ones for a value."""

    def is_compiled(self) -> bool:
        """Tell whether the running code is described as compiled by Inductor."""

    def call(self, function: Any, rule: Rule, /, *args: Any, **kwargs: Any) -> Any:
        """Add one node for a call of ``function``, which does not run, and return what the rule gives."""

    def in_module(self, tensor: Any, function: Callable[..., Any], /, *args: Any) -> None:
        """Let ``Trace.module`` go on with ``function(tensor, *args)``, which has the tensor's shape, in its place."""


def substitute(module: str, *paths: str) -> Callable[[_F], _F]:
    """Call ``handler(tracing, real, *args, **kwargs)`` in place of these Python functions of a module.

    A path that leads to no function in the installed release is passed over.
    """

    def add(handler: _F) -> _F:
        SUBSTITUTES.setdefault(module, {}).update(dict.fromkeys(paths, handler))
        return handler

    return add


def substitutes_in(module: str) -> dict[FunctionType, Callable[..., Any]]:
    """Map the functions of an imported module to their substitutes."""
    found: dict[str, Any] = {
        path: reduce(lambda owner, name: getattr(owner, name, None), path.split("."), sys.modules.get(module))
        for path in SUBSTITUTES[module]
    }
    return {each: SUBSTITUTES[module][path] for path, each in found.items() if isinstance(each, FunctionType)}


def with_globals(function: Any, **names: Any) -> FunctionType:
    """Copy a function, with other values for some of its globals."""
    scope = {**function.__globals__, **names}
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
