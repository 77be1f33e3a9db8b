"""Handlers for ``open`` and the functions of ``os``. All of ``pathlib``, ``shutil`` and ``tempfile`` goes through them.

Each takes the overlay, the real function, and the call's arguments.
"""

from __future__ import annotations

import builtins
import io
import os
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

from shapetrace.capture.files.overlay import Function, Overlay
from shapetrace.capture.process.intercept import Switch


def _open(files: Overlay, real: Function, file: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(file, int) or len(args) > 6 or kwargs.get("opener"):
        return real(file, *args, **kwargs)  # an opener calls ``os.open``

    def opener(path: Any, flags: int) -> int:
        return files.open(files.absolute(path), flags)

    # With an opener, the file keeps the name that the code gave it.
    return real(file, *args, **{**kwargs, "opener": opener})


def _os_open(files: Overlay, real: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None) -> int:
    return files.open(files.absolute(path, dir_fd), flags, mode)


def _read(files: Overlay, real: Function, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> Any:
    if isinstance(path, int) or (dir_fd is not None and not files.knows(dir_fd)) or not os.fspath(path):
        return real(path, *args, **kwargs) if dir_fd is None else real(path, *args, dir_fd=dir_fd, **kwargs)
    whole = files.absolute(path, dir_fd)
    place = files.locate(whole)
    return real(path if place == whole and dir_fd is None else place, *args, **kwargs)


def _access(files: Overlay, real: Function, *args: Any, **kwargs: Any) -> bool:
    try:
        return _read(files, real, *args, **kwargs)
    except FileNotFoundError:
        return False


def _listdir(files: Overlay, real: Function, path: Any = None) -> list[Any]:
    folder = _changed_folder(files, path)
    if folder is None:
        return real(path)
    return [os.fsencode(name) if isinstance(path, bytes) else name for name in files.listdir(folder)]


def _scandir(files: Overlay, real: Function, path: Any = None) -> Any:
    folder = _changed_folder(files, path)
    if folder is None:
        return real(path)
    start = "" if isinstance(path, int) else os.fspath("." if path is None else path)
    names = _listdir(files, real, path)
    return _Entries(
        [_Entry(name, os.path.join(start, name), os.path.join(folder, os.fsdecode(name))) for name in names]
    )


def _changed_folder(files: Overlay, path: Any) -> str | None:
    if isinstance(path, int) and not files.knows(path):
        return None
    folder = files.absolute("." if path is None else path)
    return folder if files.differs_in(folder) else None


class _Entry:
    """Replaces an ``os.DirEntry``, which Python code cannot construct."""

    def __init__(self, name: Any, path: Any, whole: str) -> None:
        self.name, self.path, self._whole = name, path, pathlib.Path(whole)

    def __fspath__(self) -> Any:
        return self.path

    def is_symlink(self) -> bool:
        return self._whole.is_symlink()

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._whole.is_dir() and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._whole.is_file() and (follow_symlinks or not self.is_symlink())

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return self._whole.stat(follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Entries(Iterator[_Entry]):
    """Replaces the iterator that ``os.scandir`` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def close(self, *_: Any) -> None:
        pass

    __exit__ = close


def _make(files: Overlay, real: Function, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> None:
    files.make(files.absolute(path, dir_fd), lambda place: real(place, *args, **kwargs))


def _remove(files: Overlay, real: Function, path: Any, *, dir_fd: Any = None) -> None:
    files.remove(files.absolute(path, dir_fd), folder=real.__name__ == "rmdir")


def _rename(
    files: Overlay, real: Function, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None
) -> None:
    files.rename(files.absolute(src, src_dir_fd), files.absolute(dst, dst_dir_fd))


def _link(
    files: Overlay, real: Function, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **_: Any
) -> None:
    os.stat(source := files.absolute(src, src_dir_fd))
    files.link(source, files.absolute(dst, dst_dir_fd))


def _symlink(files: Overlay, real: Function, src: Any, dst: Any, *_: Any, dir_fd: Any = None, **__: Any) -> None:
    target = files.absolute(dst, dir_fd)
    files.link(files.absolute(os.path.join(os.path.dirname(target), os.fsdecode(src))), target)


def _truncate(files: Overlay, real: Function, path: Any, length: int) -> None:
    real(path if isinstance(path, int) else files.writable(files.absolute(path), keep=length > 0), length)


def _touch(files: Overlay, real: Function, path: Any, *_: Any, dir_fd: Any = None, **__: Any) -> None:
    if not isinstance(path, int) or files.knows(path):
        files.touch(files.absolute(path, dir_fd))


def _unswitched(function: Any) -> Any:
    return function.__wrapped__ if type(function) is Switch else function


_OF_OS: dict[str, Function] = {
    "open": _os_open,
    "stat lstat readlink listxattr getxattr statvfs": _read,
    "access": _access,
    "listdir": _listdir,
    "scandir": _scandir,
    "mkdir mkfifo": _make,
    "remove unlink rmdir": _remove,
    "rename replace": _rename,
    "link": _link,
    "symlink": _symlink,
    "truncate": _truncate,
    "chmod chown lchown utime setxattr removexattr": _touch,
}
HANDLERS: dict[tuple[Any, str], Function] = {
    **dict.fromkeys([(builtins, "open"), (io, "open")], _open),
    **{(os, name): handler for names, handler in _OF_OS.items() for name in names.split() if hasattr(os, name)},
}


def other_names(owners: list[Any], handlers: dict[Any, Function]) -> dict[tuple[Any, str], Function]:
    """Return the handlers for these modules' own names for builtins, as after ``from os import remove``."""
    by_function = {id(_unswitched(getattr(*each))): handlers[each] for each in handlers if type(each) is tuple}
    # In Python 3.10, pathlib keeps them in a class.
    owners = [*owners, *map(sys.modules.get, ("tarfile", "bz2")), vars(pathlib).get("_NormalAccessor")]
    return {
        (owner, name): by_function[id(_unswitched(value))]
        for owner in filter(None, owners)
        for name, value in list(vars(owner).items())
        if id(value) in by_function or (type(value) is Switch and id(_unswitched(value)) in by_function)
    }
