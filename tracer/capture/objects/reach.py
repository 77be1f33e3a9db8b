"""Find the objects that code can reach by name: through globals, closures, defaults and class attributes."""

from __future__ import annotations

import collections
import gc
import io
import sys
import threading
import weakref
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache, partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, cast

import torch

from shapetrace.capture.frames import USER, owners
from shapetrace.capture.objects.code import functions_from, functions_of_class, is_users_file, is_users_module
from shapetrace.compat.code import all_names, assigned_names, cell_contents, global_names
from shapetrace.record.copying import ATOMS, plain_base, slots

MOST_OBJECTS, MOST_ITEMS = 50_000, 1000  # that are searched: in all, and of one container
CONTAINERS = (list, dict, set, collections.deque, collections.defaultdict, collections.Counter, collections.OrderedDict)
_INERT = ATOMS - {type, ModuleType}
_SYNCHRONISING = ("threading", "_thread", "queue", "_queue", "concurrent", "multiprocessing", "asyncio")


class Reach:
    """A breadth-first search for such objects. It runs none of the user's code, and stops at the copies in ``copies``.

    In a library's code it finds only the constants that the code names, and leaves the library's own state alone.
    """

    def __init__(self, roots: Iterable[Any], copies: Mapping[int, Any], packages: Collection[str] = ()) -> None:
        """Search from ``roots``. The installed ``packages`` are treated as the user's own code."""
        self.objects: list[Any] = []  # whose items or attributes the code may change
        self.variables: list[CellType | tuple[dict[str, Any], str]] = []  # that the code assigns to
        self.collectors: set[int] = set()  # the ids of the plain containers that a function names itself
        self.also_copied: dict[int, Any] = {}  # the objects that the code also sees as a copy
        self.numbers: set[int] = set()  # in containers; one may be the ``id`` of a copied module
        self.scopes: dict[int, dict[str, Any]] = {}  # the globals of the user's functions
        self.asking_types: dict[int, dict[str, Any]] = {}  # and of libraries' functions that call ``type``
        self.others: list[Any] = []  # objects whose state is in C, such as open files and random generators
        self._copies, self._ours, self._packages = copies, set(map(id, copies.values())), packages
        self._pending: list[Any] = []
        self._seen: set[int] = set()
        self._add(roots)
        for value in islice(self._pending, MOST_OBJECTS):  # it grows on the way
            self._visit(value)

    def _add(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) not in _INERT and id(value) not in self._seen:
                self._seen.add(id(value))
                self._pending.append(value)

    def _is_users(self, module: Any) -> bool:
        return type(module) is str and (is_users_module(module) or module.partition(".")[0] in self._packages)

    def _visit(self, value: Any) -> None:
        cls = type(value)
        if cls is FunctionType:
            self._visit_function(value)
        elif issubclass(cls, type):
            self._visit_class(value)
        elif cls in (MethodType, partial, property, staticmethod, classmethod) or cls.__module__ in (
            "functools",
            "_csv",
        ):
            self._add(gc.get_referents(value) if cls.__module__ != "functools" or cls is partial else _wrapped(value))
        elif cls is type(len):
            self._add([value.__self__])
        elif cls is weakref.ref:
            self._add([value()])
        elif issubclass(cls, (torch.Tensor, ModuleType)):
            pass  # a tensor gets a stand-in, and a module's variables count where a function names them
        elif id(value) in self._ours:
            self._add(_parts(value) if cls in CONTAINERS else [cls])
        elif id(value) in self._copies and not issubclass(cls, tuple):
            self.also_copied[id(value)] = value
        elif issubclass(cls, io.IOBase) or not (plain_base(cls) or self._is_users(cls.__module__)):
            self.others.append(value)
        else:
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        cls, parts = type(value), _parts(value)
        if cls not in CONTAINERS and cls is not tuple and not self._is_users(cls.__module__):
            if any(type(part).__module__.startswith(_SYNCHRONISING) for part in parts):
                return  # a library's service, whose threads could not be restored with it
        elif id(value) in self.collectors:
            self.collectors.update(id(part) for part in parts if type(part) in CONTAINERS)
        self.numbers.update(part for part in parts if type(part) is int)
        if not issubclass(cls, tuple):
            self.objects.append(value)
        self._add((*parts, cls))

    def _visit_class(self, cls: type) -> None:
        if issubclass(cls, torch.nn.Module):
            self._note_library(*_library_names(cast(Any, cls)))
        for base in cls.__mro__:
            if base is not cls and self._is_users(base.__module__):
                self._add([base])
        if self._is_users(cls.__module__):
            self.objects.append(cls)
            self._add([member for name, member in vars(cls).items() if name not in ("__init__", "__annotations__")])

    def _visit_function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        if not is_users_file(code.co_filename) and str(function.__module__).partition(".")[0] not in self._packages:
            # A decorator holds the user's function.
            self._add(each for each in map(cell_contents, cells.values()) if type(each) in (FunctionType, MethodType))
            if owners[code.co_filename] == USER:
                lasting = not cells and id(scope) not in self._ours  # a cache must not keep a part of the copy
                self._note_library(*(_library_names if lasting else _library_names.__wrapped__)(function))
            return
        self.scopes[id(scope)] = scope
        assigned = assigned_names(code)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        named = [*map(scope.get, global_names(code)), *map(cell_contents, cells.values()), *defaults]
        self.collectors.update(id(each) for each in named if type(each) in CONTAINERS)
        self.variables += [cell for name, cell in cells.items() if name in assigned and id(cell) not in self._ours]
        self.variables += [(scope, name) for name in assigned.difference(cells) if id(scope) not in self._ours]
        self.objects.append(function)
        self._add((*named, *vars(function).values()))
        self._visit_modules([*named, *map(sys.modules.get, all_names(code))], code)  # it may import one itself

    def _visit_modules(self, values: list[Any], code: CodeType) -> None:
        """Find what the code reaches as an attribute of a module, as in ``utils.meter``."""
        modules = list(dict.fromkeys(each for each in values if type(each) is ModuleType))
        for module in modules:  # it grows by the submodules
            if self._is_users(module.__name__):
                found = [vars(module)[name] for name in all_names(code) & vars(module).keys()]
                self.variables += [(vars(module), name) for name in assigned_names(code)]
                self._add(found)
                modules += [each for each in found if type(each) is ModuleType and each not in modules]

    def _note_library(self, constants: dict[int, Any], scopes: dict[int, dict[str, Any]]) -> None:
        self.asking_types.update(scopes)
        for key in constants.keys() & self._copies.keys():
            if self._copies[key] is not constants[key]:
                self.also_copied[key] = constants[key]


def _wrapped(value: Any) -> list[Any]:
    """Return the function behind ``lru_cache``, ``cached_property`` and the like."""
    return [vars(value).get(name) for name in ("__wrapped__", "func")] if hasattr(value, "__dict__") else []


def _parts(value: Any) -> list[Any]:
    """List the first items of a container, with their keys, and all its attributes."""
    cls = type(value)
    base = next((each for each in (dict, list, tuple, set, collections.deque) if issubclass(cls, each)), None)
    parts = list(islice(base.__iter__(value), MOST_ITEMS)) if base else []
    if base is dict:
        parts += list(islice(dict.values(value), MOST_ITEMS))
    if cls.__dictoffset__:
        parts += list(object.__getattribute__(value, "__dict__").values())
    return parts + [getattr(value, name, None) for name in slots(cls)]


@lru_cache(maxsize=512)
def _library_names(start: type | FunctionType) -> tuple[dict[int, Any], dict[int, dict[str, Any]]]:
    """Return, by id, the plain objects that a library's class or function names, and its globals if it calls
    ``type``.
    """
    functions = functions_of_class(start) if isinstance(start, type) else functions_from([start], {})
    constants: dict[int, Any] = {}
    scopes: dict[int, dict[str, Any]] = {}
    for function, names in functions.items():
        code, scope = function.__code__, function.__globals__
        if is_users_file(code.co_filename):
            continue
        # Some of these names are those of attributes, which only the slower ``global_names`` leaves out.
        for name in names & scope.keys():
            if _is_constant(value := scope[name]) and id(value) not in constants and name in global_names(code):
                constants[id(value)] = value
        if "type" in names and id(scope) not in scopes and "type" in global_names(code):
            scopes[id(scope)] = scope
    for base in start.__mro__ if isinstance(start, type) else ():
        constants |= {} if is_users_module(base.__module__) else _constants_of_class(base)
    return constants, scopes


def _is_constant(value: Any) -> bool:
    return type(value) is not FunctionType and plain_base(type(value)) not in (None, tuple)


@lru_cache(maxsize=512)
def _constants_of_class(cls: type) -> dict[int, Any]:
    return {id(each): each for each in vars(cls).values() if _is_constant(each)}


def used_by_other_threads() -> set[int]:
    """Return the ids of the objects that the user's other threads can reach from their target functions."""
    roots: list[Any] = []
    for thread in threading.enumerate():
        given = list(vars(thread).values())
        functions = [each for each in (getattr(part, "__func__", part) for part in given) if type(each) is FunctionType]
        users = is_users_module(type(thread).__module__) or any(
            is_users_file(each.__code__.co_filename) for each in functions
        )
        if users and thread is not threading.current_thread():
            roots += [*given, type(thread)]
    return set(map(id, Reach(roots, {}).objects)) if roots else set()
