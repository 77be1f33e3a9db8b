"""Tell a helper library, such as einops, from a library of models, such as timm.

A helper's lines belong to the line that called them, as torch's own do. A library of models is one that builds modules
out of torch's layers.
"""

from __future__ import annotations

import inspect
import linecache
from collections.abc import Iterator, Mapping
from itertools import chain
from types import CodeType
from typing import Any

from torch import nn

_LAYERS = frozenset(name for name, each in vars(nn).items() if isinstance(each, type) and issubclass(each, nn.Module))
_of_models: set[str] = set()  # a package may load its models late, so only this answer lasts


class Helpers:
    """Says which code is a helper's, and asks about each package once."""

    def __init__(self) -> None:
        self._packages: dict[str, bool] = {}

    def holds(self, code: CodeType, scope: Mapping[str, Any]) -> bool:
        """Return whether this code, which runs with these globals, is a helper's."""
        file, package = code.co_filename, str(scope.get("__name__")).partition(".")[0]
        if file.startswith("<"):  # generated code, such as a type checker's wrapper, unless it was typed in
            return package != "__main__" and not linecache.getlines(file)
        if "-packages" not in file or package == "__main__" or package in _of_models:
            return False
        if package not in self._packages:
            self._packages[package] = not any(map(_builds_on_layers, _modules_of(package, scope)))
            _of_models.update(() if self._packages[package] else (package,))
        return self._packages[package]


def _modules_of(package: str, scope: Mapping[str, Any]) -> Iterator[type]:
    """Yield the package's module classes. Those in ``scope`` come first, as there may be thousands in all."""
    near = [each for each in scope.values() if type(each) is type and issubclass(each, nn.Module)]
    yield from (cls for cls in near if str(cls.__module__).partition(".")[0] == package)
    level: set[type] = {nn.Module}
    while level := set(chain.from_iterable(map(type.__subclasses__, level))):
        yield from [cls for cls in level if str(cls.__module__).partition(".")[0] == package]


def _builds_on_layers(cls: type) -> bool:
    code = getattr(inspect.unwrap(vars(cls).get("__init__", len)), "__code__", None)
    return code is not None and not _LAYERS.isdisjoint(set(code.co_names) - {"Module"})
