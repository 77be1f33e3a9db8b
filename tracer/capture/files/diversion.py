"""Send all that the traced code writes to an ``Overlay``, in its own thread and in the threads that it starts."""

from __future__ import annotations

import io
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

from shapetrace.capture import frames
from shapetrace.capture.files import open_files, savers, system_calls
from shapetrace.capture.files.overlay import Function, Overlay
from shapetrace.capture.objects.code import is_users_file
from shapetrace.capture.process import table
from shapetrace.capture.process.changes import Namespace
from shapetrace.capture.process.intercept import Handler, Target
from shapetrace.capture.process.substituted import substituted
from shapetrace.meta import TraceError

# These keep caches that outlive a trace, and that other programs read.
_CACHE_KEEPERS = (
    *("torch._inductor", "torch._dynamo", "torch._functorch", "torch.hub", "torch.utils.cpp_extension"),
    *("triton.", "numba.", "kernels.", "huggingface_hub.file_download", "huggingface_hub._snapshot_download"),
)
_PASS_THROUGH = frozenset({*sys.stdlib_module_names, "filelock", "torch.serialization"})
_STARTS_PROGRAMS = frozenset({"subprocess", "os", "asyncio"})
_IMPORT = (sys.modules["importlib._bootstrap"], "_find_and_load")  # every import of a new module goes through it
_MOST_NAMED = 20


class Diversion:
    """The diverted writes of one run. An import is not diverted, since what it sets up outlives the run."""

    def __init__(
        self,
        files: Overlay,
        scopes: list[Namespace],
        others: list[Any],
        importing: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """``scopes`` are the globals that the traced code can reach, and ``others`` the objects whose state is in C.

        Each import runs inside the context that ``importing`` returns.
        """
        self._files, self._scopes, self._others, self._importing = files, scopes, others, importing
        self._streams = [each for each in others if isinstance(each, io.IOBase)]
        self._undo = ExitStack()
        handlers: dict[Any, Function] = dict(system_calls.HANDLERS)
        handlers |= system_calls.other_names(scopes, (handlers | savers.handlers()) if scopes else handlers)
        for stream in self._streams:
            handlers |= open_files.handlers(stream)
        self._handlers: dict[Any, Handler] = {
            **{target: partial(self._on_files, handler) for target, handler in handlers.items()},
            logging.Handler.handle: partial(open_files.log, files),
            logging.Logger.addHandler: self._add_log_handler,
            threading.Thread.start: self._start_thread,
            ThreadPoolExecutor.submit: self._submit,
            subprocess.Popen.__init__: self._start_program,
            (os, "system"): self._start_program,
        }

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Divert this thread's writes for the length of the run."""
        texts = [each for each in self._streams if isinstance(each, io.TextIOWrapper) and open_files.path_of(each)]
        with table.unbuffered_text.made_to(texts), open_files.read_only(self._others), self._undo, self._in_thread():
            yield

    def summary(self) -> str | None:
        """Return a sentence that lists the files which were kept from changing, or None."""
        paths = [path.removeprefix(os.getcwd() + os.sep) for path in self._changed()]
        more = f", and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
        listed = ", ".join(paths[:_MOST_NAMED]) + more
        return f"The trace kept the code from changing these files: {listed}." if paths else None

    def _changed(self) -> list[str]:
        return self._files.changed()

    @contextmanager
    def _in_thread(self) -> Iterator[None]:
        with self._files.in_use(), ExitStack() as later:
            handlers = self._handlers | self._savers()
            handlers[_IMPORT] = partial(self._import, handlers, later)
            with table.diverted_files.applied_to(handlers):
                yield

    def _savers(self) -> dict[Target, Handler]:
        return {target: partial(self._on_files, handler) for target, handler in savers.handlers().items()}

    def _on_files(self, handler: Function, real: Function, /, *args: Any, **kwargs: Any) -> Any:
        if _caller(_PASS_THROUGH).f_globals.get("__name__", "").startswith(_CACHE_KEEPERS):
            return real(*args, **kwargs)
        return handler(self._files, real, *args, **kwargs)

    def _import(self, handlers: dict[Any, Handler], later: ExitStack, real: Function, name: str, *args: Any) -> Any:
        if name in sys.modules:
            return real(name, *args)
        with table.diverted_files.paused(), self._importing():
            module = real(name, *args)
        self._after_import(handlers, later)
        return module

    def _after_import(self, handlers: dict[Any, Handler], later: ExitStack) -> None:
        """Divert the savers, and substitute the kernels, of the libraries that have been imported since."""
        if table.substituted_functions.state():
            substituted.install(table.substituted_functions)
        if new := {target: handler for target, handler in self._savers().items() if target not in handlers}:
            later.enter_context(table.diverted_files.made_to(new))
            handlers.update(new)

    def _add_log_handler(self, real: Function, logger: logging.Logger, hdlr: logging.Handler) -> None:
        """Add a log handler until the run ends. One that is made during the trace writes to a scratch file."""
        if hdlr not in logger.handlers and isinstance(hdlr, logging.FileHandler):
            self._undo.callback(logger.removeHandler, hdlr)
        real(logger, hdlr)

    def _start_thread(self, real: Function, thread: threading.Thread) -> None:
        run, ready = thread.run, threading.Event()

        def diverted() -> None:
            del vars(thread)["run"]
            with self._in_thread():
                ready.set()
                run()

        vars(thread)["run"] = diverted
        real(thread)
        ready.wait()  # the trace must not end before the thread holds the diversion

    def _submit(
        self, real: Function, pool: ThreadPoolExecutor, function: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Submit a job with its writes diverted. The pool's threads serve other callers too, so they are not."""

        def job() -> Any:
            with self._in_thread():
                return function(*args, **kwargs)

        with table.diverted_files.paused():
            return real(pool, job)

    def _start_program(self, real: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Let a library start a program, such as a compiler.

        Refuse the user's code, whose program may change anything.
        """
        caller = _caller(_STARTS_PROGRAMS)
        if is_users_file(caller.f_code.co_filename) or Namespace(caller.f_globals) in self._scopes:
            raise TraceError(
                "the traced code starts another program, and a trace cannot keep that from changing your files; "
                "move the call out of the traced function"
            )
        with table.diverted_files.paused():
            return real(*args, **kwargs)


def _caller(passed_over: frozenset[str]) -> FrameType:
    """Return the innermost frame that is neither shapetrace's nor in one of these modules or packages."""
    frame = frames.outer(2)
    while frame.f_back is not None:
        module = str(frame.f_globals.get("__name__"))
        ours = frames.owners[frame.f_code.co_filename] >= frames.OURS
        if not ours and module not in passed_over and module.partition(".")[0] not in passed_over:
            break
        frame = frame.f_back
    return frame
