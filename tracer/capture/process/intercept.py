"""Send the calls of a function to a handler of ours, in the threads that have one."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, update_wrapper
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from shapetrace.capture.process.changes import Change, replaced

Target = FunctionType | tuple[Any, str]
Handler = Callable[..., Any]  # takes the real function, and then the call's arguments

_MARK = "\0the switch\0"  # a placeholder in the generated source, replaced after compiling


@contextmanager
def intercept(change: Change, target: Target) -> Iterator[None]:
    """Make a function ask ``change.state(target)`` for a ``Handler``.

    A Python function gets other code, so it does not matter by which name it is called. A builtin has no code: it is
    given as a module and a name, and replaced there.
    """
    if isinstance(target, tuple):
        switch = _switch if isinstance(target[0], ModuleType) else Switch  # the cache must keep nothing of the user's
        with replaced(*target, switch(change, target, getattr(*target))):
            yield
        return
    code, signature = redirecting_code(change, target, target.__code__)
    with replaced(target, "__code__", code), replaced(target, "__signature__", signature):
        yield


class Switch:
    """Calls this thread's handler, or else the real function or class. It becomes a bound method where that would."""

    def __init__(self, change: Change, target: Target, real: Any) -> None:
        update_wrapper(self, real, updated=())
        self._change, self._target, self._real = change, target, real
        owner = target[0] if isinstance(target, tuple) else None
        self._binds = isinstance(owner, type) and hasattr(inspect.getattr_static(*target), "__get__")  # type: ignore[misc]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        handler = self._change.state(self._target)
        return self._real(*args, **kwargs) if handler is None else handler(self._real, *args, **kwargs)

    def __get__(self, instance: Any, cls: Any = None) -> Any:
        return MethodType(self, instance) if self._binds and instance is not None else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self._real)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self._real,)

    # The standard library looks functions up in sets such as ``os.supports_dir_fd``.
    def __hash__(self) -> int:
        return hash(self._real)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self._real

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._real], 0)


_switch = lru_cache(maxsize=256)(Switch)


@lru_cache(maxsize=64)
def redirecting_code(change: Any, function: FunctionType, code: CodeType) -> tuple[CodeType, inspect.Signature]:
    real = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    real.__kwdefaults__ = function.__kwdefaults__
    template = _template(len(code.co_freevars))
    constants = tuple(Switch(change, function, real) if each == _MARK else each for each in template.co_consts)
    return template.replace(co_consts=constants), inspect.signature(function)


@lru_cache(maxsize=16)
def _template(cells: int) -> CodeType:
    """Compile code that forwards its arguments. It needs as many free variables as the function has cells."""
    names = "".join(f"cell{index}, " for index in range(cells))
    source = (
        f"def outer({names}):\n"
        f"    def redirect(*args, **kwargs):\n"
        f"        if False: ({names})\n"
        f"        return {_MARK!r}.__call__(*args, **kwargs)\n"
    )
    outer = next(each for each in compile(source, __file__, "exec").co_consts if type(each) is CodeType)
    return next(each for each in outer.co_consts if type(each) is CodeType)
