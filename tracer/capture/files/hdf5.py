"""Handlers for h5py, whose files are often open for a whole training run."""

from __future__ import annotations

import os
import sys
from functools import partial
from typing import Any

from shapetrace.capture.files.overlay import Function, Overlay


def _open(files: Overlay, real: Function, self: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
    if isinstance(name, (str, bytes, os.PathLike)):
        path = files.absolute(name)
        if mode in ("x", "w-"):
            os.close(files.open(path, os.O_CREAT | os.O_EXCL))
            mode = "w"
        name = files.locate(path) if mode == "r" else files.writable(path, keep=mode != "w")
    real(self, name, mode, *args, **kwargs)


def _on_a_copy(writes: bool, files: Overlay, real: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """From the first write to a file that was open already, send its objects' methods to those of a copy."""
    h5py, handle = sys.modules["h5py"], vars(self)["_id"]
    path = files.absolute(h5py.h5f.get_name(handle))
    is_users = path not in files.reopened and not files.is_ours(path) and os.path.isfile(path)
    if writes and is_users and h5py.h5i.get_file_id(handle).get_intent() != h5py.h5f.ACC_RDONLY:
        h5py.h5f.flush(handle)
        files.reopened[path] = h5py.File(path, "r+")
    if path in files.reopened:
        twin = files.reopened[path][h5py.h5i.get_name(handle)]
        self = twin.attrs if isinstance(self, h5py.AttributeManager) else twin
    return real(self, *args, **kwargs)


_WRITES = {
    "Dataset": "__setitem__ resize write_direct",
    "Group": "__setitem__ __delitem__ create_group create_dataset create_virtual_dataset move",
    "AttributeManager": "__delitem__ create modify",
}
_READS = {
    "Dataset": "__getitem__ len",
    "Group": "__getitem__ __contains__ __len__ __iter__",
    "AttributeManager": "__getitem__ __contains__",
}
HANDLERS: dict[str, Function] = {
    "File.__init__": _open,
    **{
        f"{cls}.{name}": partial(_on_a_copy, methods is _WRITES)
        for methods in (_WRITES, _READS)
        for cls, names in methods.items()
        for name in names.split()
    },
}
