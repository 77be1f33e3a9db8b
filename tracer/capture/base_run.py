"""What the run of a model and the run of a script have in common."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from shapetrace.capture.calls.engine import NeedsWrappers
from shapetrace.capture.model.annotated import AnnotatedFunctions
from shapetrace.capture.model.einx import einx_handlers
from shapetrace.capture.model.hooks import Hooks
from shapetrace.capture.model.leaves import Leaves
from shapetrace.capture.model.optimizers import Optimizers
from shapetrace.capture.model.patched import PatchedCode
from shapetrace.capture.model.preparer import ModulePreparer
from shapetrace.capture.objects.code import functions_of_run
from shapetrace.capture.objects.saved import SavedObjects
from shapetrace.capture.parts import Parts, assemble
from shapetrace.capture.process import table, thread
from shapetrace.capture.settings import Depth, RunSettings
from shapetrace.capture.tensors.standin import StandIn
from shapetrace.compat.wrappers import is_wrapper_class
from shapetrace.meta import CUDA
from shapetrace.meta.gpus import DEFAULT_GPU
from shapetrace.meta.notes import note, taken


def collectives_of(mesh: Mapping[str, int]) -> Callable[[Parts], Callable[..., Any]]:
    from shapetrace.capture.mesh.collectives import Collectives  # it imports torch.distributed

    return lambda parts: Collectives(parts, mesh).call


class BaseRun:
    """Builds the parts of a run, and sets up the process for them."""

    def __init__(self, settings: RunSettings, saved: SavedObjects, hooks: Hooks) -> None:
        parts = self._parts = assemble(settings, saved)
        self._leaves = Leaves(parts.cursor, parts.builder, parts.tensor_table, parts.recorder, parts.results)
        self._optimizers = Optimizers(parts.cursor, parts.tensor_table, parts.weights, parts.router.host, parts.engine)
        self.preparer = ModulePreparer(
            parts.cursor, parts.tensor_table, parts.weights, self._leaves, parts.opaque, parts.regions, hooks
        )
        self.recorder, self._patched = parts.recorder, PatchedCode(parts.opaque)
        self._annotated = AnnotatedFunctions(parts.cursor)
        self._notes: list[str] = []
        self._heard: list[str] = []  # the notes that the answers of a described card call for

    @contextmanager
    def _with_stand_ins(self) -> Iterator[None]:
        """Enter this before the first stand-in is made."""
        with (
            taken(self._notes),
            table.wrappers_on_meta.applied(self._wrapper_made),
            table.foreach_support.applied_to({StandIn: True}),
            self._parts.regions.noticed(),
        ):
            yield

    @contextmanager
    def _surroundings(self, gpus: int = 1, from_the_start: bool = False) -> Iterator[None]:
        """Enter this around the user's code. ``from_the_start`` lets the modules that it imports hear of the card."""
        parts, gpu = self._parts, self._parts.settings.gpu
        with ExitStack() as stack:
            stack.enter_context(self._patched.intercepted())
            stack.enter_context(table.registered_parameters.applied(parts.weights.add_built))
            if parts.size_env.device is CUDA and (gpu or not torch.cuda.is_available()):
                heard = self._heard = stack.enter_context(thread.described(gpu or DEFAULT_GPU, gpus, from_the_start))
                stack.callback(lambda: list(map(note, heard)))
            stack.enter_context(parts.engine.watching())
            yield

    def _wrapper_made(self, cls: type) -> None:
        """Start looking for wrapper subclasses. A model may make them as it runs, as float8 training does."""
        parts = self._parts
        if is_wrapper_class(cls) and not parts.tensor_table.wraps:
            if parts.settings.depth is Depth.FORWARD:
                raise NeedsWrappers
            parts.tensor_table.wraps = True
            parts.router.expect_wrappers()

    def _watched(self, objects: Iterable[Any], classes: Iterable[type]) -> AbstractContextManager[None]:
        """Follow the annotated functions and the calls of einx that these objects and module classes lead to."""
        if "jaxtyping" not in sys.modules and "einx" not in sys.modules:
            return nullcontext()
        functions = functions_of_run(objects, set(classes))
        self._annotated.watch_nested(functions)
        return table.watched_functions.applied_to(self._annotated.handlers(functions) | einx_handlers(functions))
