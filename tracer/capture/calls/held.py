"""Convert the objects and closures that patched code, a custom Function or a hook holds, for a call after the trace."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from shapetrace.capture.graph.tensor_table import TensorTable
from shapetrace.capture.tensors.standin import StandIn
from shapetrace.compat.code import cell_contents, global_names, has_contents
from shapetrace.meta import TraceError
from shapetrace.record.copying import Copier, is_atom, is_leaf, walk


class Originals(Copier):
    """Converts an object argument, such as ``self``, back into one that the real function can take.

    ``originals`` maps the id of each copy to the user's object. ``weights`` collects the tensors found inside.
    """

    def __init__(self, tensor_table: TensorTable, originals: dict[int, Any]) -> None:
        super().__init__(self._real)
        self._tensor_table, self._originals = tensor_table, originals
        self.weights: list[torch.Tensor] = []

    def of(self, value: Any) -> Any:
        if is_atom(value) or is_leaf(value):
            return value
        copy = self.copy(value)
        return self._originals.get(id(value), copy)

    def copy(self, value: Any, path: str = "") -> Any:
        """Leave a module's globals as they are. A Triton function holds them, and they lead to anything."""
        return value if type(value) is dict and "__builtins__" in value else super().copy(value, path)

    def copy_lasting(self, value: Any, path: str) -> Any:
        if isinstance(value, nn.Module):
            self.weights += value.parameters()
        return self._originals.get(id(value), value)

    def _real(self, tensor: Any, path: str) -> torch.Tensor:
        storage = (
            self._tensor_table.stand_in_for(tensor)._lifetime.storage if isinstance(tensor, torch.Tensor) else None
        )
        if storage is None or storage.kind == "input" or (real := storage.real) is None:
            raise TraceError(
                f"a patched function gets an object whose attribute {path!r} is a computed tensor or size; "
                "pass that as an argument, or in a tuple, list or dict"
            )
        self.weights.append(tensor)
        return real


class Unrepeatable(Exception):
    """A value holds something that only the trace has, such as a computed tensor or a size."""


class Repeatable(Copier):
    """Copies a value as it is now, with the user's own modules and weights in it. Raises ``Unrepeatable``."""

    def __init__(self, tensor_table: TensorTable, originals: dict[int, Any]) -> None:
        super().__init__(self._real)
        self._named, self._originals = tensor_table.named, originals

    def _real(self, leaf: Any, path: str) -> Any:
        if isinstance(leaf, StandIn):
            node = leaf._node
            leaf = (
                leaf._lifetime.storage.real if node is None else node.op == "get_attr" and self._named[str(node.target)]
            )
        if not isinstance(leaf, torch.Tensor):
            raise Unrepeatable
        return leaf

    def copy_lasting(self, value: Any, path: str) -> Any:
        """Return the user's module, unless the call has changed the attributes of its copy."""
        original = self._originals.get(id(value), value)
        if original is value or not isinstance(value, nn.Module):
            raise Unrepeatable
        for module in value.modules():
            before = dict(walk(vars(self._originals.get(id(module), module))))
            for at, each in walk(vars(module)):
                if is_leaf(each):
                    self._real(each, at)
                elif is_atom(each) and not callable(each) and not _is_equal(each, before.get(at, self)):
                    raise Unrepeatable
        return original

    def copy_other(self, value: Any, path: str) -> Any:
        if type(value) is MethodType:
            return MethodType(value.__func__, self.copy(value.__self__))
        if type(value) is partial:
            return partial(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        return self._function(value) if type(value) is FunctionType else value

    def _function(self, function: FunctionType) -> FunctionType:
        self.copies[id(function)] = function
        code, scope, closure = function.__code__, function.__globals__, function.__closure__ or ()
        if not all(map(has_contents, closure)):
            raise Unrepeatable
        held = [name for name in global_names(code) if isinstance(scope.get(name), (StandIn, nn.Module))]
        scope = {**scope, **{name: self.copy(scope[name]) for name in held}} if held else scope
        contents = [self.copy(cell.cell_contents) for cell in closure]
        cells = tuple(cell if new is cell.cell_contents else CellType(new) for cell, new in zip(closure, contents))
        if not (held or closure or function.__defaults__ or function.__kwdefaults__):
            return function
        copy = self.copies[id(function)] = FunctionType(code, scope, function.__name__, None, cells)
        copy.__defaults__, copy.__kwdefaults__ = self.copy((function.__defaults__, function.__kwdefaults__))
        return copy


def _is_equal(atom: Any, other: Any) -> bool:
    return atom is other or (type(atom) is type(other) and atom == other)


def closed_over(function: Any) -> Iterator[torch.Tensor]:
    """Yield the parameters that a Python function names in its closure, its globals or its defaults."""
    while hasattr(function, "__code__"):
        named = map(function.__globals__.get, global_names(function.__code__))
        for value in (*map(cell_contents, function.__closure__ or ()), *named, *(function.__defaults__ or ())):
            if isinstance(value, nn.Module):
                yield from value.parameters()
            elif isinstance(value, nn.Parameter):
                yield value
        function = getattr(function, "__wrapped__", None)
