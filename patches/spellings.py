"""The targets that one op goes by."""

from __future__ import annotations

from typing import Any

import torch

# The classes' own dicts: ``getattr`` on ``torch`` is slow for a name that it lacks.
_METHODS = {**vars(torch._C.TensorBase), **vars(torch.Tensor)}
_FUNCTIONS = vars(torch)


def spellings(names: str) -> list[Any]:
    """The targets for names with spaces between: ``@register(*spellings("add add.Tensor __add__"))``.

    ``add`` is ``torch.add`` and ``Tensor.add``, where they exist. ``add.Tensor`` is that ATen overload, by its name,
    since looking an op up would slow the import. An op that this release of torch lacks is left out.
    """
    targets: list[Any] = []
    for name in names.split():
        if "." in name:
            targets.append("aten." + name)
            continue
        if name in _METHODS:
            targets.append(_METHODS[name])
        if callable(_FUNCTIONS.get(name)):
            targets.append(_FUNCTIONS[name])
    return targets


def within(namespace: Any, names: str) -> list[Any]:
    """The functions of these names that a module has: ``within(torch.special, "expit erf")``."""
    return [getattr(namespace, name) for name in names.split() if hasattr(namespace, name)]
