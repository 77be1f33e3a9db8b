"""Rerun a model with its functions recompiled, so that ``len(x)``, ``int(h / 4)`` and the like keep formulas.

Those builtins return a plain number whatever their argument does, so the call itself must change. A function in which
one added a guard is recompiled with each ``f(x)`` as ``route(f)(x)``. That code replaces the function's own while a
trace runs, and behaves like the original in any thread that is not tracing.
"""

from __future__ import annotations

import ast
import gc
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, wraps
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch

from shapetrace.capture.lifting.forms import can_lift, form_of
from shapetrace.capture.process import table
from shapetrace.capture.sizes.leftovers import make_plain
from shapetrace.capture.source.attempts import Attempt, StartAgain, current
from shapetrace.capture.source.syntax import Syntax, codes_in, is_changed, syntax_of
from shapetrace.meta import TraceError
from shapetrace.record.annotations import hints_of
from shapetrace.record.copying import ATOMS

_T = TypeVar("_T")
_MARK = "\0the router\0"  # a placeholder in the source, replaced after compiling

_MOST_SEARCHED, _MOST_ITEMS = 200_000, 10_000  # objects in all, and in one container
_PLAIN = ATOMS - {type}
_codes: WeakKeyDictionary[FunctionType, tuple[CodeType, CodeType]] = WeakKeyDictionary()  # its own, and the lifted


def with_pins_lifted(roots: Any, run: Callable[[], _T]) -> _T:
    """Call ``run`` until it finds no more code to lift, and return its result. Later traces reuse the lifted code.

    ``roots`` holds the model and its arguments, from which the search for functions starts.
    """
    tried: dict[int, CodeType] = {}
    lifting = True
    while True:
        attempt = Attempt(can_lift if lifting else None, tried)
        try:
            with _swapped(), _running(attempt):
                result = run()
            if not _lift(roots, attempt) and not attempt.misfit:
                return result
            del result
        except StartAgain:
            _lift(roots, attempt)
        except TraceError as error:
            if _lift(roots, attempt) or attempt.misfit:
                continue
            if not attempt.lifted or error.__cause__ is None:
                raise
            lifting = False  # the model's code may have met a formula where it needs a true int
        finally:
            lifting = lifting and not attempt.misfit
            make_plain(attempt.numbers)


@contextmanager
def _running(attempt: Attempt) -> Iterator[None]:
    outer, current.attempt = current.attempt, attempt
    try:
        yield
    finally:
        current.attempt = outer
        attempt.cache.clear()


def _swapped() -> AbstractContextManager[None]:
    known = list(_codes.items())
    # A function with neither code has been reloaded.
    return table.lifted_code.applied_to({(each, codes[1]): True for each, codes in known if each.__code__ in codes})


def _lift(roots: Any, attempt: Attempt) -> bool:
    """Recompile the functions that run or define the wanted code. Return whether there were any."""
    wanted = attempt.wanted
    if not wanted:
        return False
    attempt.tried.update(wanted)
    found = False
    for function in _functions_in({code.co_filename for code in wanted.values()}, [roots, *attempt.scopes.values()]):
        code = function.__code__
        if not wanted.keys().isdisjoint(map(id, codes_in(code))) and (lifted := _lifted(code, code.co_filename)):
            _codes[function], found = (code, lifted), True
    return found


def _functions_in(files: set[str], roots: list[Any]) -> Iterator[FunctionType]:
    """Find the functions from these files that the roots lead to. A frame knows its code, but not its function.

    Listing every object of the process would miss those that are frozen, and would hold tuples that other threads are
    still building.
    """
    pending, seen = list(roots), set(map(id, roots))
    for value in islice(pending, _MOST_SEARCHED):  # it grows on the way, so the nearest come first
        cls = type(value)
        if cls is FunctionType:
            if value.__code__.co_filename in files:
                yield value
            inner: Iterable[Any] = (value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__)
        elif issubclass(cls, type):
            inner = (*vars(value).values(), *value.__bases__)
        elif issubclass(cls, (ModuleType, FrameType, CodeType, torch.Tensor)):
            continue
        else:
            inner = gc.get_referents(value)[:_MOST_ITEMS]
        for each in inner:
            if type(each) not in _PLAIN and id(each) not in seen:
                seen.add(id(each))
                pending.append(each)


class _Router:
    """Lifted code calls ``route`` on each callee, to get the function to call."""

    @staticmethod
    def route(callee: Any) -> Any:
        attempt = current.attempt
        return callee if attempt is None or attempt.can_lift is None else form_of(callee, attempt)

    @staticmethod
    def watch(function: FunctionType) -> Callable[..., Any]:
        """Decorate a nested function, so that a trace sees the calls of one that has jaxtyping annotations."""

        def watched(*args: Any, **kwargs: Any) -> Any:
            handler = current.attempt and current.attempt.handler_of and current.attempt.handler_of(function)
            return handler(function, *args, **kwargs) if handler else function(*args, **kwargs)

        return wraps(function)(watched) if current.attempt and hints_of(function) else function


class _Routing(ast.NodeTransformer):
    """Rewrites ``f(x)`` as ``route(f)(x)``. The call is still made from the user's frame, as ``super()`` needs."""

    def __init__(self) -> None:
        self._depth = 0

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        self._depth += 1
        self.generic_visit(node)
        self._depth -= 1
        if self._depth and (node.returns or any(getattr(each, "annotation", None) for each in ast.walk(node.args))):
            node.decorator_list.append(ast.copy_location(ast.Attribute(ast.Constant(_MARK), "watch", ast.Load()), node))
        return node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """Leave annotations alone, since they may be kept as text."""
        kept: dict[str, Any] = {name: vars(node).pop(name) for name in ("annotation", "returns") if name in vars(node)}
        vars(super().generic_visit(node)).update(kept)
        return node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        route = ast.Attribute(ast.Constant(_MARK), "route", ast.Load())
        node.func = ast.copy_location(ast.Call(route, [node.func], []), node.func)
        return node


@lru_cache(maxsize=512)
def _lifted(code: CodeType, file: str) -> CodeType | None:
    syntax = syntax_of(code)
    return syntax.compiled(_Routing(), _with_router) if syntax and not is_changed(code) else None


def lifted_file(source: str, code: CodeType) -> CodeType:
    """Return the lifted form of a whole file's code. A script cannot be run again in its process, so it starts so."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # compiling the code has given them already
        tree = ast.parse(source)
    return Syntax(tree, code, 0).compiled(_Routing(), _with_router) or code


def _with_router(constant: Any) -> Any:
    if type(constant) is CodeType:
        return constant.replace(co_consts=tuple(map(_with_router, constant.co_consts)))
    return _Router if type(constant) is str and constant == _MARK else constant
