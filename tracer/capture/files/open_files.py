"""Divert writes to files that were opened before the trace began, such as a log that a script keeps open."""

from __future__ import annotations

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from shapetrace.capture.files.overlay import Function, Overlay
from shapetrace.meta import TraceError

_METHODS = (
    "write",
    "writelines",
    "truncate",
    "seek",
    "tell",
    "fileno",
    "read",
    "read1",
    "readinto",
    "readline",
    "close",
)


def path_of(stream: Any) -> str | None:
    """Return the path that a stream writes to, or None for a terminal, a pipe, a buffer or the standard output."""
    if not isinstance(stream, io.IOBase) or any(stream is each for each in (sys.stdout, sys.stderr)):
        return None
    name: Any = getattr(stream, "name", None)
    is_file = isinstance(name, (str, os.PathLike)) and not stream.closed and stream.writable()
    return os.path.abspath(name) if is_file and not stream.isatty() and name != os.devnull else None


def handlers(stream: Any) -> dict[tuple[Any, str], Function]:
    """Send the methods of a stream to a copy of its file. For a text stream, that is done one level below."""
    path = path_of(stream)
    if path is None:
        return {}
    binary = stream.buffer if isinstance(stream, io.TextIOWrapper) else stream
    copies: list[Any] = []

    def call(name: str, files: Overlay, real: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not copies:
            copies.append(_copy_of(files, binary, path))
        return getattr(copies[0], name)(*args, **kwargs)

    return {(binary, name): partial(call, name) for name in _METHODS if hasattr(binary, name)}


def _copy_of(files: Overlay, stream: Any, path: str) -> Any:
    """Open a scratch copy of a stream's file.

    Only a plain file can be copied, so writes to a compressed one are dropped.
    """
    if not isinstance(stream, (io.FileIO, io.BufferedWriter, io.BufferedRandom)) or not os.path.isfile(path):
        files.note(path)
        return io.BytesIO()
    stream.flush()
    copy = io.FileIO(files.writable(path), "r+")
    copy.seek(type(stream).tell(stream))
    return copy


def log(files: Overlay, real: Function, handler: logging.Handler, record: logging.LogRecord) -> Any:
    """Drop a record on its way to a file. A handler lives on after the trace, so it must not open or rotate one."""
    path = getattr(handler, "baseFilename", None) or path_of(getattr(handler, "stream", None))
    return real(handler, record) if path in (None, os.devnull) else files.note(str(path))


@contextmanager
def read_only(objects: list[Any]) -> Iterator[None]:
    """Refuse writes through the SQLite connections among these objects. A connection cannot be sent to a copy."""
    sqlite = sys.modules.get("_sqlite3")
    if sqlite is None:
        yield
        return
    found = [each.connection if issubclass(type(each), sqlite.Cursor) else each for each in objects]
    with ExitStack() as undo:
        for connection in (each for each in found if issubclass(type(each), sqlite.Connection)):
            with suppress(sqlite.ProgrammingError):  # it is closed, or only another thread may use it
                cursor = sqlite.Cursor(connection)
                if cursor.execute("pragma query_only").fetchone() == (0,):
                    cursor.execute("pragma query_only = on")
                    undo.callback(_writable_again, cursor, connection.in_transaction)
        try:
            yield
        except sqlite.OperationalError as error:
            if "readonly database" not in str(error):
                raise
            raise TraceError(
                "the traced code writes to a database that was open before the trace, or is read-only; "
                "connect inside the traced function, which then writes to a copy, or move the write out of it"
            ).with_traceback(error.__traceback__) from None


def _writable_again(cursor: Any, was_in_transaction: bool) -> None:
    with suppress(cursor.connection.ProgrammingError):  # the traced code has closed it
        if not was_in_transaction:
            cursor.connection.rollback()
        cursor.execute("pragma query_only = off")
