"""A copy-on-write view of the file system: reads see the user's files, and writes go to a scratch folder."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

from shapetrace.capture.process import table
from shapetrace.meta import TraceError

Function = Callable[..., Any]  # a function that touches files, or a handler for one
_F = TypeVar("_F", bound=Function)

LARGEST_COPY = 1 << 30
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_NO_FILES = ("/dev/std", "/dev/fd/", "/proc/")  # these name streams, even where a stream goes to a file


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _on_real_files(method: _F) -> _F:
    """Let one thread at a time run a method, with the real functions of ``os``."""

    @wraps(method)
    def run(self: Overlay, *args: Any, **kwargs: Any) -> Any:
        with self._lock, table.diverted_files.paused():
            return method(self, *args, **kwargs)

    return cast(_F, run)


class Overlay:
    """Remembers where each changed path really is. Its methods take absolute paths.

    A rename or a link only changes that table, so no checkpoint is copied for it. The scratch folder holds no links,
    so no write there can reach a file of the user's.
    """

    def __init__(self, scratch: str | None = None) -> None:
        self._scratch = scratch  # made when it is first needed
        self._places: dict[str, str | None] = {}  # None for what was removed; a folder's entry covers all below it
        self._touched: dict[str, None] = {}  # the paths that were changed without needing a scratch copy
        self._folders: dict[int, str] = {}  # the path of each open descriptor, for ``dir_fd=``
        self.saved: dict[bytes, Any] = {}  # what was saved with stand-ins in it, by the token that its file holds
        self.reopened: dict[str, Any] = {}  # by path, a library's handle on the copy of a file that was open already
        self._users = 0
        self._lock = threading.RLock()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the scratch folder for the length of the block. A thread of the traced code may outlive the trace."""
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock, table.diverted_files.paused():
                self._users -= 1
                if not self._users and self._scratch is not None:
                    while self.reopened:
                        self.reopened.popitem()[1].close()
                    shutil.rmtree(self._scratch, ignore_errors=True)
                    self._scratch, self.saved = None, {}

    @_on_real_files
    def changed(self) -> list[str]:
        """List the user's paths that would have been written, made or removed."""
        moved = [path for path, place in self._places.items() if place is not None or os.path.lexists(path)]
        return sorted({*moved, *self._touched})

    # ---- Finding a path

    def absolute(self, path: Any, dir_fd: int | None = None) -> str:
        if isinstance(path, int):
            return self._folders[path]
        return os.path.abspath(os.path.join("" if dir_fd is None else self._folders[dir_fd], os.fsdecode(path)))

    def knows(self, descriptor: int) -> bool:
        return descriptor in self._folders

    def locate(self, path: str) -> str:
        """Return the real path to read. Raise ``FileNotFoundError`` if the traced code has removed it."""
        place = self._place(path)
        if place is None:
            raise _error(errno.ENOENT, path)
        return place

    def _place(self, path: str) -> str | None:
        start = path
        while start not in self._places:
            if start == (start := os.path.dirname(start)):
                return path
        place = self._places[start]
        return place and place + path[len(start) :]

    def _exists(self, path: str) -> bool:
        return (place := self._place(path)) is not None and os.path.lexists(place)

    def is_ours(self, place: str) -> bool:
        return self._scratch is not None and place.startswith(self._scratch + os.sep)

    def differs_in(self, folder: str) -> bool:
        """Return whether a listing of the folder differs from the real one."""
        return self._place(folder) != folder or any(os.path.dirname(path) == folder for path in self._places)

    @_on_real_files
    def listdir(self, folder: str) -> list[str]:
        names = dict.fromkeys(os.listdir(self.locate(folder)), True)
        for path, place in self._places.items():
            if os.path.dirname(path) == folder:
                names[os.path.basename(path)] = place is not None and os.path.lexists(place)
        return [name for name, exists in names.items() if exists]

    # ---- Writing

    @_on_real_files
    def open(self, path: str, flags: int, mode: int = 0o666) -> int:
        if flags & _WRITES and (flags & os.O_EXCL or not flags & os.O_CREAT):
            self._require(path, exists=not flags & os.O_CREAT)
        place = self.writable(path, keep=not flags & os.O_TRUNC) if flags & _WRITES else self.locate(path)
        descriptor = os.open(place, flags, mode)
        self._folders[descriptor] = path
        return descriptor

    @_on_real_files
    def writable(self, path: str, keep: bool = True) -> str:
        """Return the real path that receives the writes to this one.

        With ``keep``, it starts with the file's contents.
        """
        old = self._place(path)
        exists = old is not None and os.path.exists(old)
        if path.startswith(_NO_FILES) or self.is_ours(path):
            return path
        if old is not None and exists and (self.is_ours(old) or not os.path.isfile(old)):
            return old  # a device or a pipe holds no data, and a folder refuses to be opened
        if old is not None and exists and keep and os.path.getsize(old) > LARGEST_COPY:
            raise TraceError(
                f"the traced code opens {path} to change it. A trace would change a copy, but makes none of a file "
                f"over {LARGEST_COPY >> 30} GiB; open the file for reading only"
            )
        new = self._new_place(path)
        if old is not None and exists:
            shutil.copyfile(old, new) if keep else os.close(os.open(new, os.O_CREAT))
        self._places[path] = new
        return new

    def _new_place(self, path: str) -> str:
        self._require_folder_of(path)
        return os.path.join(self.empty_folder(), os.path.basename(path))  # savers look at the suffix

    @_on_real_files
    def empty_folder(self) -> str:
        self._scratch = self._scratch or tempfile.mkdtemp(prefix="shapetrace-")
        return tempfile.mkdtemp(dir=self._scratch)

    def _require_folder_of(self, path: str) -> None:
        folder = self._place(os.path.dirname(path))
        if folder is None or not os.path.isdir(folder):
            raise _error(errno.ENOTDIR if folder and os.path.exists(folder) else errno.ENOENT, path)

    def _require(self, path: str, exists: bool) -> None:
        if self._exists(path) != exists:
            raise _error(errno.ENOENT if exists else errno.EEXIST, path)

    @_on_real_files
    def make(self, path: str, make: Callable[[str], None]) -> None:
        """Make a folder or a pipe."""
        self._require(path, exists=False)
        if self.is_ours(path):
            return make(path)
        make(place := self._new_place(path))
        self._places[path] = place

    @_on_real_files
    def remove(self, path: str, folder: bool) -> None:
        self._require(path, exists=True)
        place = self.locate(path)
        if folder != (os.path.isdir(place) and not os.path.islink(place)):
            raise _error(errno.ENOTDIR if folder else errno.EISDIR, path)
        if folder and self.listdir(path):
            raise _error(errno.ENOTEMPTY, path)
        self._move_entries(path, None)
        self._places[path] = None

    @_on_real_files
    def rename(self, source: str, target: str) -> None:
        self._require(source, exists=True)
        self._require_folder_of(target)
        if source != target:
            if self._exists(target):
                self.remove(target, folder=os.path.isdir(self.locate(source)))
            place = self.locate(source)
            self._move_entries(source, target)
            self._places[source], self._places[target] = None, place

    def _move_entries(self, folder: str, target: str | None) -> None:
        for path in [path for path in self._places if path.startswith(folder + os.sep)]:
            place = self._places.pop(path)
            if target is not None:
                self._places[target + path[len(folder) :]] = place

    @_on_real_files
    def link(self, source: str, target: str) -> None:
        """Give a file a second name. A symbolic link is no different here."""
        self._require(target, exists=False)
        self._require_folder_of(target)
        self._places[target] = self._place(source)

    @_on_real_files
    def touch(self, path: str) -> None:
        """Note a change that the traced code is unlikely to look at again, such as one of permissions or times."""
        self._require(path, exists=True)
        if self.locate(path) == path:
            self.note(path)

    def note(self, path: str) -> None:
        """List a path as changed, for a write that was dropped."""
        if not self.is_ours(path):
            self._touched[path] = None
