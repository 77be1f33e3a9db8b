"""Finding the user's line, and reading what it does next."""

from __future__ import annotations

import dis
import inspect
import os
import sys
import sysconfig
from functools import lru_cache
from types import CodeType, FrameType

import torch

from shapetrace import patches
from shapetrace.capture.recording import Source

_OURS = tuple(folder + os.sep for folder in (os.path.dirname(os.path.dirname(__file__)), *patches.__path__))
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_ENTRY = os.path.join(os.path.dirname(__file__), "tracer.py")

USER, LIBRARY, OURS, ENTRY = range(4)


class _Owners(dict[str, int]):
    def __missing__(self, file: str) -> int:
        if len(self) > 4096:
            self.clear()
        if file.startswith(_OURS):
            owner = ENTRY if file == _ENTRY else OURS
        elif file.startswith((_TORCH, "<frozen")) or (file.startswith(_STANDARD) and "-packages" not in file):
            owner = LIBRARY
        else:
            owner = USER
        self[file] = owner
        return owner


owners = _Owners()


class Sources:
    """One ``Source`` for each line that a trace meets."""

    def __init__(self) -> None:
        self.known: dict[tuple[int, int], tuple[Source, CodeType]] = {}

    def here(self, frame: FrameType | None = None) -> Source | None:
        """The innermost line of the model that is not torch's. A model made of torch's layers alone gets theirs."""
        frame = frame or sys._getframe(1)
        found = None
        while frame is not None:
            code = frame.f_code
            owner = owners[code.co_filename]
            if owner == USER:
                found = frame
                break
            if owner == ENTRY:
                break
            if owner == LIBRARY and (found is None or (code.co_name == "forward" != found.f_code.co_name)):
                found = frame
            frame = frame.f_back
        if found is None:
            return None
        key = (id(found.f_code), found.f_lasti)
        entry = self.known.get(key)
        if entry is None:
            code = found.f_code  # kept, so that its id stays its own
            entry = self.known[key] = (Source(code.co_filename, found.f_lineno, code.co_name), code)
        return entry[0]


def caller() -> FrameType:
    """The innermost frame that is not ours."""
    frame = sys._getframe(1)
    while frame.f_back is not None and owners[frame.f_code.co_filename] >= OURS:
        frame = frame.f_back
    return frame


def calls_lru_cache(frame: FrameType) -> bool:
    """Whether the frame is in a call, on a line that names a function under ``functools.lru_cache``."""
    if not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(("CALL", "PRECALL")):
        return False
    scope = {**frame.f_globals, **frame.f_locals}
    names = _names_on_line(frame.f_code, frame.f_lineno)
    found = [scope[name] for name in names if name in scope]
    found += [inspect.getattr_static(owner, name, None) for owner in found for name in names]
    return any(type(getattr(each, "__func__", each) if type(each) is staticmethod else each) is _LRU for each in found)


@lru_cache(maxsize=256)
def _names_on_line(code: CodeType, line: int) -> list[str]:
    spans = [(start, end) for start, end, at in code.co_lines() if at == line]
    here = (each for each in dis.get_instructions(code) if any(start <= each.offset < end for start, end in spans))
    return [each.argval for each in here if each.opname.startswith("LOAD") and isinstance(each.argval, str)]


_LRU = type(_names_on_line)


def side_that_survives(frame: FrameType) -> bool | None:
    """If the frame is testing a value and one side can only raise, as in ``assert``, the other side."""
    return _surviving_side(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)
def _surviving_side(code: CodeType, offset: int) -> bool | None:
    program = list(dis.get_instructions(code))
    position = {instruction.offset: index for index, instruction in enumerate(program)}
    index = max(index for at, index in position.items() if at <= offset)
    while program[index].opname in ("TO_BOOL", "EXTENDED_ARG"):
        index += 1
    test = program[index]
    if not (test.opname.startswith("POP_JUMP") and test.opname.endswith(("TRUE", "FALSE"))):
        return None

    def raises(index: int) -> bool:
        for instruction in program[index:]:
            if instruction.opname == "RAISE_VARARGS":
                return True
            if instruction.opname.startswith(("RETURN", "JUMP", "POP_JUMP", "FOR_ITER")):
                break
        return False

    jumps_when = test.opname.endswith("TRUE")
    if raises(index + 1):
        return jumps_when
    if raises(position[test.argval]):
        return not jumps_when
    # In ``if a or b: raise`` and ``assert a or b``, only the last test falls into the raise.
    return None
