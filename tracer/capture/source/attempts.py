"""Record, during a run, which of the user's functions should be lifted before the next run.

These are the functions in which a builtin such as ``len`` or ``int`` pinned a size. ``lifting/`` recompiles them.
"""

from __future__ import annotations

import ast
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType, MethodType
from typing import Any, TypeVar

from shapetrace.capture.frames import USER, caller, operation_of, owners, users_frames
from shapetrace.capture.source.syntax import LRU, is_changed, resolve, scope_of, syntax_of

_T = TypeVar("_T")
_MOST_CALLERS = 100
_TORCHS_OWN = ("torch.nn.modules._functions",)  # SyncBatchNorm


class StartAgain(BaseException):
    """Abort this run. The next one, with more code lifted, will not have the same problem."""


@dataclass
class Attempt:
    """The lifting state of one run.

    ``can_lift`` tells whether a callee has a symbolic version; None turns lifting off.
    """

    can_lift: Callable[[Any], bool] | None
    tried: dict[int, CodeType]  # by id: the code that earlier runs wanted lifted
    wanted: dict[int, CodeType] = field(default_factory=dict)
    scopes: dict[int, dict[str, Any]] = field(default_factory=dict)  # by id: the globals of that code and its callers
    lifted: bool = False  # a call has given a formula in place of a number
    misfit: bool = False  # the model has used such a formula where it needs a real number or array
    # Replaces every ``lru_cache`` that is called with a symbolic size.
    cache: dict[Any, Any] = field(default_factory=dict)
    # Takes a function that lifted code has defined, and gives the handler of its calls if it has annotations to check.
    handler_of: Callable[[Any], Any] | None = None
    numbers: list[weakref.ref[Any]] = field(default_factory=list)  # every symbolic number that the model was given


class _Current(threading.local):
    """The run in this thread."""

    attempt: Attempt | None = None


current = _Current()


def handed_out(number: _T) -> _T:
    if current.attempt is not None:
        current.attempt.numbers.append(weakref.ref(number))
    return number


def lift() -> bool:
    """Return whether a call may return a formula in place of a number. If so, record that one has."""
    attempt = current.attempt
    if attempt is None or attempt.can_lift is None:
        return False
    attempt.lifted = True
    return True


def notice(only_in_a_call: bool) -> None:
    """Check, after a size has added a guard, whether the user's line passes it to a function that can be lifted."""
    attempt = current.attempt
    for frame in _pinning_frames() if attempt and attempt.can_lift else ():
        calling = _is_calling(frame)
        if calling or not only_in_a_call:
            _want(frame, (ast.Call,) if calling else (ast.Assign, ast.Call), attempt.can_lift)  # type: ignore[union-attr,arg-type]


def _pinning_frames() -> list[FrameType]:
    """Return the user's innermost frame, or the frame of one of the few modules of torch's that pin a size."""
    frame = caller()
    return [frame] if frame.f_globals.get("__name__") in _TORCHS_OWN else users_frames(1)


def before_hash(frame: FrameType) -> None:
    """Stop before an ``lru_cache`` takes the size as a key: the entry would keep the whole run alive."""
    if owners[frame.f_code.co_filename] == USER and _is_calling(frame) and _want(frame, (ast.Call,), is_cached):
        raise StartAgain


def is_cached(callee: Any) -> bool:
    return type(callee) is LRU or (type(callee) is MethodType and type(callee.__func__) is LRU)


def _is_calling(frame: FrameType) -> bool:
    return operation_of(frame).startswith(("CALL", "PRECALL"))


def _want(frame: FrameType, kinds: tuple[type, ...], accepts: Callable[[Any], bool]) -> bool:
    attempt, code = current.attempt, frame.f_code
    if attempt is None or attempt.can_lift is None or id(code) in attempt.tried or is_changed(code):
        return False
    syntax, scope = syntax_of(code), scope_of(frame)
    for node in syntax.running(frame, *kinds) if syntax else ():
        for call in (each for each in ast.walk(node) if isinstance(each, ast.Call)):
            callee = resolve(call.func, scope)
            if callee is map and call.args:
                callee = resolve(call.args[0], scope)
            # A wrong guess here only costs a run, in which the real callee is seen.
            if accepts(callee) or (accepts is not is_cached and getattr(call.func, "attr", "") == "numel"):
                attempt.wanted[id(code)] = code
                attempt.scopes.update(
                    {id(each.f_globals): each.f_globals for each in (frame, *users_frames(_MOST_CALLERS))}
                )
                return True
    return False
