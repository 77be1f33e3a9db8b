"""Keep sizes as formulas through einx, which solves for plain numbers and writes them into the code that it runs.

einx parses the call, and each of its axes gets a formula. einx is then asked for its code at marked sizes, in which
each formula is a prime of its own. The factors of a number in that code tell its formula. Where they do not, the call
runs as it is, and pins its sizes.
"""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Collection
from itertools import count, islice
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shapetrace import dims
from shapetrace.capture.process.intercept import Handler
from shapetrace.capture.sizes.numbers import plain
from shapetrace.capture.tensors.standin import StandIn
from shapetrace.compat import internals
from shapetrace.compat.code import cell_contents
from shapetrace.meta import map_leaves
from shapetrace.meta.tensor import as_dim, leaves_of

_NUMBER = re.compile(r"(?<![\w.])(\d+)(?![\w.])")
_FIRST_PRIMES = (23, 59)  # a second marking checks the first. They are small, as einx counts in 32 bits.

Sizes = dict[str, Any]  # by the name of an axis: an int or a ``SymInt``


def einx_handlers(functions: Collection[FunctionType]) -> dict[FunctionType, Handler]:
    """Return a handler for each operation of einx, if one of these functions uses einx."""
    operations = [
        each for each in getattr(sys.modules.get("einx._src.frontend.ops"), "ops", ()) if type(each) is FunctionType
    ]
    ours = {id(sys.modules.get("einx")), *map(id, operations)}
    for each in functions if operations else ():
        named = [*each.__globals__.values(), *map(cell_contents, each.__closure__ or ())]
        if "einx" in each.__code__.co_names or not ours.isdisjoint(map(id, named)):
            return dict.fromkeys(operations, _call)
    return {}


def _call(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 1 and "graph" not in kwargs and (function := _with_formulas(real, args, kwargs)):
        return function(*args[1:])
    return real(*args, **map_leaves(plain, kwargs))  # einx keeps its keywords in a cache


def _with_formulas(real: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return einx's function for this call with formulas for its sizes, or None if they cannot be told."""
    first_tensor = next((each for each in args if isinstance(each, StandIn)), None)
    if first_tensor is None:
        return None
    examples = first_tensor._maker.size_env.examples

    def example(leaf: Any) -> Any:
        return dims.evaluate(as_dim(leaf), examples) if isinstance(leaf, torch.SymInt) else leaf

    shapes = [tuple(each.shape) if isinstance(each, torch.Tensor) else None for each in args[1:]]
    try:
        trees = _parsed(args[0], map_leaves(example, shapes), map_leaves(example, kwargs))
        sizes = _solved(trees, shapes, kwargs)
        first, second = (_marked_code(real, args, kwargs, trees, sizes, start) for start in _FIRST_PRIMES)
    except Exception:  # a real mistake is raised again, with the real sizes
        return None
    (code, scope), other = first, second[0]
    if code != other or "const" in code:
        return None
    exec(compile(code, "<einx>", "exec"), scope)
    return scope["op"]


def _parsed(description: str, shapes: list[Any], kwargs: Any) -> list[Any]:
    """Return einx's tree for each tensor and then for each result."""
    listed = description.replace("->", ",")
    given = {name: each for name, each in kwargs.items() if re.search(rf"\b{name}\b", listed)}
    shapes = shapes + [None] * (listed.count(",") + 1 - len(shapes))
    return sys.modules["einx._src.frontend.util"]._solve(listed, shapes, given, reraise=True, cse=True)  # noqa: SLF001


def _parts(tree: Any) -> list[Any]:
    return [tree.inner] if hasattr(tree, "inner") else getattr(tree, "children", [])


def _is_sum(tree: Any) -> bool:
    return type(tree).__name__ == "ConcatenatedAxis"


def _size(tree: Any, sizes: Sizes) -> Any:
    """Return the size of a part of a description, or None while one of its axes has none."""
    if hasattr(tree, "name"):
        return sizes.get(tree.name)
    parts = [_size(each, sizes) for each in _parts(tree)]
    return None if any(each is None for each in parts) else (sum if _is_sum(tree) else math.prod)(parts)


def _solved(trees: list[Any], shapes: list[Any], kwargs: Any) -> Sizes:
    """Give each axis its formula. What einx requires of the sizes becomes a guard."""
    sizes: Sizes = {}
    for axis in (each for tree in trees for each in tree.nodes() if hasattr(each, "name")):
        name, *indices = axis.name.split(".")  # an ellipsis numbers its axes
        given = kwargs.get(name)
        if name == "unnamed" or given is not None:
            given = given[int(indices[-1])] if isinstance(given, (tuple, list)) else given
            sizes[axis.name] = given if isinstance(given, torch.SymInt) else axis.value
    waiting = [pair for tree, shape in zip(trees, shapes) if shape is not None for pair in zip(tree, shape)]
    while waiting:
        tree, size = waiting.pop(min(range(len(waiting)), key=lambda at: len(_unknown(waiting[at][0], sizes))))
        if (known := _size(tree, sizes)) is not None:
            if known != size:
                raise ValueError("the sizes differ")
        elif hasattr(tree, "name"):
            sizes[tree.name] = size
        else:
            (part,) = _unknown(tree, sizes)
            others = [_size(each, sizes) for each in _parts(tree) if each is not part]
            if size <= sum(others) if _is_sum(tree) else size % math.prod(others):
                raise ValueError("the size does not split")
            waiting.append((part, size - sum(others) if _is_sum(tree) else size // math.prod(others)))
    return sizes


def _unknown(tree: Any, sizes: Sizes) -> list[Any]:
    return [each for each in _parts(tree) if _size(each, sizes) is None]


def _marked_code(
    real: Callable[..., Any], args: Any, kwargs: Any, trees: list[Any], sizes: Sizes, start: int
) -> tuple[str, dict[str, Any]]:
    """Return einx's code for a call, with a formula for each marked number, and the values of that code's names."""
    leaves = [*sizes.values(), *leaves_of(kwargs)]
    formulas = {as_dim(each): each for each in leaves if isinstance(each, torch.SymInt)}
    fixed = math.prod(each or 1 for each in leaves if type(each) is int)
    primes = islice((n for n in count(start) if fixed % n and all(n % d for d in range(2, n))), len(formulas))
    marks = dict(zip(formulas, sorted(primes, reverse=start != _FIRST_PRIMES[0])))  # so that no difference repeats

    def marked(leaf: Any) -> Any:
        return marks[as_dim(leaf)] if isinstance(leaf, torch.SymInt) else leaf

    numbers = map_leaves(marked, sizes)
    sums = [(_size(each, numbers), _size(each, sizes)) for tree in trees for each in tree.nodes() if _is_sum(each)]
    factors = [each for each in sums if isinstance(each[1], torch.SymInt)] + [*zip(marks.values(), formulas.values())]
    scope = {f"size{index}": size for index, (_, size) in enumerate(factors)}

    def formula(match: re.Match[str]) -> str:
        number, names = int(match[0]), []
        for name, (factor, _) in zip(scope, factors):
            while number and number % factor == 0:
                number //= factor
                names.append(name)
        return f"({' * '.join(names)} * {number})" if names else match[0]

    with internals.real_torch():
        tensors = [
            torch.empty((), dtype=each.dtype, device="meta").expand([_size(axis, numbers) for axis in tree])
            if isinstance(each, torch.Tensor)
            else each
            for each, tree in zip(args[1:], trees)
        ]
        code = real(args[0], *tensors, **map_leaves(marked, kwargs), graph=True)
        if "def op" not in code:  # it is a single function of torch's, which the code does not name
            with _LastCall() as call:
                real(args[0], *tensors, **map_leaves(marked, kwargs))
            return "", {"op": call.function}
    return _NUMBER.sub(formula, code), scope


class _LastCall(TorchFunctionMode):
    """Notes the function of torch's that was called last."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.function = func
        return func(*args, **(kwargs or {}))
