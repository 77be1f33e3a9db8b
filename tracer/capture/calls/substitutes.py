"""Let our replacements for functions that need a GPU (``patches/libraries``) add nodes to the running trace."""

from __future__ import annotations

from typing import Any

from shapetrace.capture.calls.patched import PatchedCalls
from shapetrace.capture.tensors.standin import stand_ins
from shapetrace.compat import internals
from shapetrace.meta.registry import Rule


class RunForSubstitutes:
    """The ``Tracing`` of one run."""

    def __init__(self, opaque: PatchedCalls) -> None:
        self._opaque, self.rules = opaque, opaque.rules
        self.memo: dict[Any, Any] = {}

    def is_traced(self, arguments: Any) -> bool:
        return internals.has_function_mode() or next(stand_ins(arguments), None) is not None

    def is_compiled(self) -> bool:
        return self._opaque.regions.inside

    def call(self, function: Any, rule: Rule, /, *args: Any, **kwargs: Any) -> Any:
        return self._opaque.call_function(function, rule, function, args, kwargs)

    def in_module(self, tensor: Any, function: Any, /, *args: Any) -> None:
        self._opaque.functions.amend(tensor, function, args)
