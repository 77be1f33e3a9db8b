"""Compiling the extension against the installed torch, and keeping the result.

There is no lock to leave behind: each build works in a folder of its own, and renames the finished library into place.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch

_SOURCE = Path(__file__).with_name("kernels.cpp")
_TORCH = Path(torch.__file__).parent
_ABANDONED_AFTER = 3600  # seconds
_LOADING = threading.Lock()
_INSTALL = (
    "install a C++20 compiler (Debian or Ubuntu: apt install g++; Fedora: dnf install gcc-c++; "
    "macOS: xcode-select --install), or name one in CXX"
)


class BuildError(RuntimeError):
    """The extension could not be compiled or loaded."""


@functools.cache
def op_names() -> frozenset[str]:
    """The ATen ops that the extension has. Asking needs no compiler."""
    return frozenset(re.findall(r'm\.def\(\s*"(\w+)\(', _SOURCE.read_text(encoding="utf-8")))


def load() -> Any:
    """The extension's ops: ``load().gelu_backward(gradient, input)``. Each has the schema of its ATen namesake."""
    ops = torch.ops.shapetrace_kernels
    with _LOADING, contextlib.ExitStack() as cleanup:
        if not hasattr(ops, "convolution"):  # registering the ops twice would abort the process
            library = _cached(cache_folder()) or build(_writable(cache_folder(), cleanup))
            try:
                torch.ops.load_library(str(library))
            except OSError as error:
                raise BuildError(f"could not load {library}: {error.__cause__ or error}") from None
    return ops


def cache_folder() -> Path:
    chosen = os.environ.get("SHAPETRACE_CACHE")
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shapetrace")
    return Path(os.path.expanduser(chosen or default)).absolute()


def build(folder: Path) -> Path:
    """Compile into the folder, and return the library."""
    command = [*_compiler(), *_flags(), str(_SOURCE), "-isystem", str(_TORCH / "include"), f"-L{_TORCH / 'lib'}"]
    _sweep(folder)
    try:
        with tempfile.TemporaryDirectory(prefix="shapetrace-build-", dir=folder) as scratch:
            made = Path(scratch, "kernels.so")
            _compile([*command, "-lc10", "-ltorch_cpu", "-o", str(made)], Path(scratch))
            return made.replace(folder / _file_name(made))
    except OSError as error:
        raise BuildError(f"could not build the extension in {folder}: {error}") from None


def _flags() -> list[str]:
    # The work is all in torch's kernels, so optimising would only slow the build.
    abi = int(torch.compiled_with_cxx11_abi())
    return ["-std=c++20", "-O0", "-shared", "-fPIC", "-fvisibility=hidden", "-w", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"]


def _key() -> str:
    facts = (torch.__version__, torch.version.git_version, sys.platform, platform.machine(), platform.libc_ver())
    sources = [path.read_bytes() for path in (_SOURCE, _SOURCE.with_name("checks.h"))]
    return f"kernels-{torch.__version__}-{_digest(repr((facts, _flags(), sources)).encode())}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _file_name(library: Path) -> str:
    """The name holds a digest of the content, because loading a truncated library kills the process."""
    return f"{_key()}-{_digest(library.read_bytes())}.so"


def _cached(folder: Path) -> Path | None:
    with contextlib.suppress(OSError):
        for library in sorted(folder.glob(f"{_key()}-*.so")):
            if library.name == _file_name(library):
                return library
    return None


def _writable(folder: Path, cleanup: contextlib.ExitStack) -> Path:
    """The folder, or a temporary one where it is read-only."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        print(f"shapetrace: cannot write to {folder} ({error.strerror}); set SHAPETRACE_CACHE", file=sys.stderr)
        return Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    return folder


def _sweep(folder: Path) -> None:
    """Remove what killed builds left."""
    for scratch in folder.glob("shapetrace-build-*"):
        with contextlib.suppress(OSError):
            if time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(scratch)


def _compiler() -> list[str]:
    if sys.platform == "win32":
        raise BuildError("the extension builds on Linux and macOS only; on Windows, use WSL")
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if shutil.which(chosen[0]) is None:
            raise BuildError(f"CXX names {chosen[0]}, which was not found: {_INSTALL}")
        return chosen
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise BuildError(f"no C++ compiler was found: {_INSTALL}")


def _compile(command: list[str], scratch: Path) -> None:
    line = f"shapetrace: compiling kernels for torch {torch.__version__} (once, about 15 s) ..."
    started, log = time.monotonic(), scratch / "log"
    print(line, end="", file=sys.stderr, flush=True)
    with log.open("wb") as output:
        environment = {**os.environ, "TMPDIR": str(scratch)}
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)
    try:
        while process.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout=1)
            if sys.stderr.isatty():
                print(".", end="", file=sys.stderr, flush=True)
    finally:
        process.kill()
        outcome = "failed" if process.wait() else "done"
        print(f" {outcome} in {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
    if process.returncode:
        lines = log.read_text(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line), lines[-1] if lines else "no message")
        raise BuildError(f"{command[0]} could not compile the extension ({cause.strip()}): {_INSTALL}")
