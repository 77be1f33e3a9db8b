"""Note the tensors that pass through functions with jaxtyping annotations, for lint to check."""

from __future__ import annotations

import inspect
import re
import string
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from shapetrace.capture.cursor import SCOPE, Cursor
from shapetrace.capture.process.intercept import Handler
from shapetrace.capture.source.attempts import current
from shapetrace.capture.source.syntax import is_changed
from shapetrace.capture.tensors.standin import StandIn
from shapetrace.compat.code import all_names, cell_contents
from shapetrace.record.annotations import Annotation, choices_of, hints_of, members_of
from shapetrace.record.recording import AnnotatedCall, Claim, Source


class AnnotatedFunctions:
    """Intercepts the annotated functions of one run. It compares no sizes, so it leaves no guards."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self.calls: dict[tuple[Source, tuple[Claim, ...]], AnnotatedCall] = {}

    def handlers(self, functions: Iterable[FunctionType]) -> dict[FunctionType, Handler]:
        """Return a handler for each of these functions that has annotations."""
        return {each: handler for each in functions if (handler := self._handler_of(each))}

    def watch_nested(self, functions: Iterable[FunctionType]) -> None:
        """Have each function lifted that may define an annotated one, since lifted code reports what it defines."""
        if attempt := current.attempt:
            attempt.handler_of = self._handler_of
            for function in functions:
                code = function.__code__
                if id(code) not in attempt.tried and not is_changed(code) and _may_define_one(function):
                    attempt.wanted[id(code)] = code
                    attempt.scopes[id(function.__globals__)] = function.__globals__

    def _handler_of(self, function: FunctionType) -> Handler | None:
        hints = hints_of(function)
        return partial(self._call, inspect.signature(function), hints) if hints else None

    def _call(
        self,
        signature: inspect.Signature,
        hints: dict[str, Any],
        real: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        given: dict[str, Any] = {}
        with suppress(TypeError):  # the call itself will say so
            given = signature.bind(*args, **kwargs).arguments
        claims = [claim for name in given if name in hints for claim in _claims(name, hints[name], given[name], given)]
        result = real(*args, **kwargs)
        claims += _claims("return", hints["return"], result, given) if "return" in hints else ()
        code, cursor = real.__code__, self._cursor
        source = Source(code.co_filename, code.co_firstlineno, code.co_name)
        if (key := (source, tuple(claims))) not in self.calls:
            callers = cursor.sources.trail(cursor.callers, SCOPE)
            self.calls[key] = AnnotatedCall(key[1], source, callers, next(reversed(cursor.stack), ""))
        return result


def _may_define_one(function: FunctionType) -> bool:
    """Whether a function has a ``def`` inside, and jaxtyping within reach."""
    code = function.__code__
    if not any(type(each) is CodeType and each.co_name.isidentifier() for each in code.co_consts):
        return False
    named = [*function.__globals__.values(), *map(cell_contents, function.__closure__ or ())]
    origins = {each.__name__ if type(each) is ModuleType else str(type(each).__module__) for each in named}
    return any(each.partition(".")[0] == "jaxtyping" for each in origins | all_names(code))


def _claims(subject: str, hint: Any, value: Any, arguments: Mapping[str, Any]) -> Iterator[Claim]:
    """Pair the tensors in a value with the annotations in its hint, inside tuples, lists and dicts too."""
    if isinstance(value, StandIn):
        if choices := choices_of(hint):
            yield Claim(subject, tuple(_filled(each, arguments) for each in choices), value._meta)
    elif isinstance(value, (tuple, list, dict)):
        items = list(value.values() if isinstance(value, dict) else value)
        for member in members_of(hint):
            origin, parts = typing.get_origin(member), typing.get_args(member)
            if isinstance(origin, type) and isinstance(value, origin) and parts:
                if origin is not tuple or parts[-1] is ...:
                    parts = (parts[0] if origin is tuple else parts[-1],) * len(items)
                for part, item in zip(parts, items) if len(parts) == len(items) else ():
                    yield from _claims(subject, part, item, arguments)
                return


def _filled(annotation: Annotation, arguments: Mapping[str, Any]) -> Annotation:
    """Put in the numbers that an axis such as ``{self.width}`` names."""

    def number(match: re.Match[str]) -> str:
        with suppress(LookupError, AttributeError, ValueError):
            if type(value := string.Formatter().get_field(match[1], (), arguments)[0]) is int:
                return str(value)
        return match[0]

    return annotation._replace(axes_text=re.sub(r"\{([^{}]*)\}", number, annotation.axes_text))
