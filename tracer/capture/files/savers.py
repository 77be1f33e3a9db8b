"""Handlers for the functions that save tensors, and for others that open a file in C, bypassing Python's ``open``."""

from __future__ import annotations

import inspect
import io
import os
import sys
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import FunctionType
from typing import Any, cast

import torch

from shapetrace.capture.files import hdf5
from shapetrace.capture.files.overlay import Function, Overlay
from shapetrace.capture.process import table
from shapetrace.capture.process.intercept import Target
from shapetrace.capture.sizes.numbers import is_symbolic, plain
from shapetrace.capture.tensors.standin import StandIn
from shapetrace.compat import internals
from shapetrace.compat.wrappers import innermost
from shapetrace.record.copying import Copier, walk

_TOKEN_LENGTH = 32


def _bound(real: Function, args: Any, kwargs: Any, position: int) -> tuple[inspect.BoundArguments, str]:
    """Bind a call's arguments, and also return the name of the one at ``position``."""
    signature = inspect.signature(real)
    return signature.bind(*args, **kwargs), list(signature.parameters)[position]


def _is_path(file: Any) -> bool:
    return isinstance(file, (str, bytes, os.PathLike))


def _save(position: int, suffix: str, files: Overlay, real: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Divert a save.

    The file is the argument at ``position``, and the function adds ``suffix`` to a name without it.
    """
    call, name = _bound(real, args, kwargs, position)
    file = call.arguments[name]
    if _is_path(file):
        path = files.absolute(file).removesuffix(suffix) + suffix
        file = call.arguments[name] = files.writable(path, keep=False)
    data = [each for key, each in call.arguments.items() if key != name]
    with internals.real_torch():
        if not any(map(_has_no_data, (each for _, each in walk(data)))):
            return real(*call.args, **call.kwargs)
        token = uuid.uuid4().hex.encode()
        files.saved[token] = Copier(_described).copy(data[0])
    with open(file, "wb") if _is_path(file) else nullcontext(file) as opened:
        cast(Any, opened).write(token.decode() if isinstance(opened, io.TextIOBase) else token)


def _has_no_data(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):
        return any(map(_has_no_data, (*value.parameters(), *value.buffers())))
    return is_symbolic(value) or (isinstance(value, torch.Tensor) and isinstance(innermost(value), StandIn))


class _SavedMetadata:
    """A saved stand-in's shape and dtype. Holding the stand-in itself would count its memory as in use."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype


def _described(leaf: Any, path: str) -> Any:
    return _SavedMetadata(leaf) if isinstance(leaf, torch.Tensor) else leaf


def _load(files: Overlay, real: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Divert a load. A tensor that was saved as a stand-in comes back without data, so its values cannot be read."""
    call, name = _bound(real, args, kwargs, 0)
    file = call.arguments[name]
    if files.saved and (token := _first_bytes(file)) in files.saved:
        with internals.real_torch():
            return Copier(_on_meta, lambda value: type(value) is _SavedMetadata).copy(files.saved[token])
    if not _is_path(file):
        return real(*args, **kwargs)
    call.arguments[name] = files.locate(files.absolute(file))
    with table.diverted_files.paused():
        return real(*call.args, **call.kwargs)


def _first_bytes(file: Any) -> bytes:
    if _is_path(file):
        with open(file, "rb") as opened:
            return opened.read(_TOKEN_LENGTH)
    start, found = file.tell(), file.read(_TOKEN_LENGTH)
    file.seek(start)
    return found


def _on_meta(saved: _SavedMetadata, path: str) -> torch.Tensor:
    return torch.empty(list(map(plain, saved.shape)), dtype=saved.dtype, device="meta")


def _connect(files: Overlay, real: Function, database: Any, *args: Any, **kwargs: Any) -> Any:
    name, query = os.fsdecode(database), ""
    if kwargs.get("uri") and name.startswith("file:"):
        name, _, query = name.removeprefix("file:").partition("?")
    if name in ("", ":memory:") or "mode=ro" in query or "mode=memory" in query:
        return real(database, *args, **kwargs)
    return real(files.writable(files.absolute(name)), *args, **kwargs)


def _at(position: int, keyword: str, place: Callable[[Overlay, str], str]) -> Function:
    """Make the handler for a function whose path is at this position or keyword. ``place`` gives the real one."""

    def handler(files: Overlay, real: Function, /, *args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        key = position if position in given else keyword
        if _is_path(given.get(key)) and (new := place(files, path := files.absolute(given[key]))) != path:
            given[key] = new
            if "filesystem" in given:
                given["filesystem"] = None  # pyarrow's may be a remote one
        return real(*map(given.get, range(len(args))), **{name: given[name] for name in kwargs})

    return handler


def _new_file(files: Overlay, path: str) -> str:
    return files.writable(path, keep=False)


def _new_folder(files: Overlay, path: str) -> str:
    """Return a folder for files whose names only the library knows. The traced code does not see them."""
    files.note(path)
    return files.empty_folder()


_writes = partial(_at, place=_new_file)
_reads = partial(_at, place=Overlay.locate)


def _open_arrow(files: Overlay, real: Function, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    path = files.absolute(path)
    place = files.locate(path) if mode in ("r", "rb") else files.writable(path, keep=mode not in ("w", "wb"))
    return real(place, mode, *args, **kwargs)


def _add_rows(files: Overlay, real: Function, writer: Any, *args: Any, **kwargs: Any) -> None:
    """Drop the rows for a Parquet file that was open before the trace."""
    if _is_path(writer.where) and not files.is_ours(path := files.absolute(writer.where)):
        return files.note(path)
    real(writer, *args, **kwargs)


def _drop_event(files: Overlay, real: Function, writer: Any, *_: Any, **__: Any) -> None:
    """Drop a TensorBoard event. The writer would pass it to its own thread, which may be older than the trace."""
    files.note(files.absolute(writer.get_logdir()))


# By module name, since only the modules that are already imported are patched.
_HANDLERS: dict[str, dict[str, Function]] = {
    "torch.serialization": {"save": partial(_save, 1, ""), "load": _load},
    "torch.jit": {"RecursiveScriptModule.save": partial(_save, 1, "")},
    "torch._C": {
        "PyTorchFileWriter.__init__": _writes(1, "file_name"),
        "ScriptFunction.save": _writes(1, "filename"),
        "ScriptModule.save": _writes(1, "filename"),
    },
    "torch.autograd.profiler": {"profile.export_chrome_trace": _writes(1, "path")},
    "torchvision.io.image": {
        "write_file": partial(_save, 0, ""),
        "write_png": partial(_save, 1, ""),
        "write_jpeg": partial(_save, 1, ""),
    },
    "torch.utils.tensorboard.writer": {"FileWriter.add_event": _drop_event},
    "tensorboardX.writer": {"FileWriter.add_event": _drop_event},
    "tokenizers": {"Tokenizer.save": _writes(1, "path")},
    "tokenizers.models": {"Model.save": _at(1, "folder", _new_folder)},
    "safetensors.torch": {"save_file": partial(_save, 1, ""), "save_model": partial(_save, 1, ""), "load_file": _load},
    "safetensors.numpy": {"save_file": partial(_save, 1, ""), "load_file": _load},
    "numpy": {
        "save": partial(_save, 0, ".npy"),
        "savez": partial(_save, 0, ".npz"),
        "savez_compressed": partial(_save, 0, ".npz"),
        "savetxt": partial(_save, 0, ""),
    },
    "sqlite3": {"connect": _connect},
    "sqlite3.dbapi2": {"connect": _connect},
    "pyarrow": {"memory_map": _open_arrow, "OSFile": _open_arrow, "output_stream": _writes(0, "source")},
    "pyarrow.ipc": {f"RecordBatch{kind}Writer.__init__": _writes(1, "sink") for kind in ("File", "Stream")},
    "pyarrow.csv": {"write_csv": _writes(1, "output_file"), "CSVWriter": _writes(0, "sink")},
    "pyarrow.feather": {"write_feather": _writes(1, "dest"), "read_table": _reads(0, "source")},
    "pyarrow.dataset": {"write_dataset": _at(1, "base_dir", _new_folder)},
    "pyarrow.parquet": {
        "ParquetWriter.__init__": _writes(1, "where"),
        "ParquetWriter.write_table": _add_rows,
        "read_table": _reads(0, "source"),
    },
    "cv2": {"imwrite": _writes(0, "filename"), "VideoWriter": _writes(0, "filename"), "imread": _reads(0, "filename")},
    "h5py": hdf5.HANDLERS,
}


def handlers(by_module: dict[str, dict[str, Function]] = _HANDLERS) -> dict[Target, Function]:
    """Return the handler for each such function of the libraries that are imported now."""
    found: dict[Target, Function] = {}
    for module, rows in by_module.items():
        for dotted, handler in rows.items() if module in sys.modules else ():
            cls, _, name = dotted.rpartition(".")
            owner: Any = getattr(sys.modules[module], cls, None) if cls else sys.modules[module]
            if owner is not None and hasattr(owner, name):  # the module may be only half imported
                function = inspect.unwrap(getattr(owner, name))
                found[function if type(function) is FunctionType else (owner, name)] = handler
    return found
