"""Carry out one run: copy the model, call the copy on stand-ins, and return the recording."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import fx, nn

from shapetrace.capture import frames
from shapetrace.capture.base_run import BaseRun, collectives_of
from shapetrace.capture.calls.engine import NeedsAutograd
from shapetrace.capture.calls.explain import explain_escape
from shapetrace.capture.cursor import take_origin
from shapetrace.capture.model.autocasts import Autocasts
from shapetrace.capture.model.boundary import Boundary
from shapetrace.capture.model.copier import StandInCopier
from shapetrace.capture.model.counters import Counters
from shapetrace.capture.model.hooks import Hooks
from shapetrace.capture.objects.reach import Reach
from shapetrace.capture.options import Options
from shapetrace.capture.process import thread
from shapetrace.capture.protection import Protection
from shapetrace.capture.recording_builder import RecordingBuilder, RunInfo
from shapetrace.capture.settings import Depth, RunSettings
from shapetrace.capture.step import StepRunner
from shapetrace.libraries.trainers import move_to_gpu
from shapetrace.meta import CUDA, TraceError
from shapetrace.meta.registry import Rule, Rules
from shapetrace.record.copying import walk
from shapetrace.record.program import Interface, Program
from shapetrace.record.recording import Recording
from shapetrace.record.specs import Spec, SpecError, example_sizes

if TYPE_CHECKING:
    from shapetrace.capture.mesh.rank import Rank


@dataclass(frozen=True)
class TracerOptions:
    """The arguments of a tracer: how to trace, whatever the model."""

    leaves: tuple[type[nn.Module] | str, ...]
    patches: dict[Any, Rule]
    assume: dict[str, Any]
    max_nodes: int


class Run(BaseRun):
    """Copies the model and its inputs, and calls the copy."""

    def __init__(
        self,
        model: Any,
        given: Interface,
        options: Options,
        policy: TracerOptions,
        hooks: Hooks,
        graph: fx.Graph,
        depth: Depth,
        originals: Mapping[int, Any],
    ) -> None:
        self._protection = Protection(originals, collects=depth is not Depth.STEP)
        self._model, self._given, self._options, self._policy, self._graph = model, given, options, policy, graph
        values = [value for _, value in walk(given.arguments)]
        device = options.device_for(model, values)
        self._modes = options.modes_on(device)
        self._lacks_gpu = device is CUDA and not torch.cuda.is_available()
        settings = RunSettings(
            hooks.create_node,
            device,
            Rules(policy.patches),
            gpu=options.gpu,
            depth=depth,
            backward=options.backward,
            own_autocast=options.autocast is not None,
            compile=options.compile,
            assume=policy.assume,
            max_nodes=policy.max_nodes,
            create_arg=hooks.create_arg,
            tracers_code=hooks.code,
            collectives=None if options.mesh is None else collectives_of(options.mesh),
        )
        if settings.on_mesh:
            self._modes = self._modes._replace(grad=settings.trains)
        super().__init__(settings, self._protection.objects, hooks)
        parts = self._parts
        if settings.on_mesh:
            parts.engine.require_autograd()  # DTensor's own code runs below autograd
        for name, (example, defaulted) in example_sizes(each for each in values if isinstance(each, Spec)).items():
            parts.size_env.add_input(name, *((options.sizes[name], False) if options.sizes else (example, defaulted)))

    @frames.entry
    def record(self) -> tuple[Recording, Program]:
        parts, protection, notes = self._parts, self._protection, self._notes
        with ExitStack() as stack:
            stack.callback(self._close)
            stack.enter_context(protection.restoring())
            stack.enter_context(self._with_stand_ins())
            copier = StandInCopier(
                parts.tensor_table,
                parts.inputs,
                parts.weights,
                self.preparer,
                self._optimizers,
                protection,
                parts.settings.on_mesh,
                self._options.learnt.on_host,
            )
            rank = self._rank = self._rank_of_mesh()
            copy, boundary, reach = self._copy(copier)
            named = inspect.isroutine(self._model) and hasattr(self._model, "__name__")  # a partial has none
            name = self._model.__name__ if named else type(self._model).__name__
            step = StepRunner(
                parts, boundary, self.preparer, self._optimizers, self._options, self._modes, protection.originals
            )
            found = RunInfo(
                name, self._graph, self.preparer.classes, copier.unregistered, self._options, protection.rng, notes
            )
            recording_builder = RecordingBuilder(found, parts, self._leaves, boundary, self._optimizers)
            try:
                stack.enter_context(self._watched(reach.objects, (type(copy) for _, copy, _ in self.preparer.pairs)))
                stack.enter_context(rank.world() if rank else nullcontext())
                with protection.running(reach), self._surroundings(), self._autocasts():
                    if rank is not None:
                        copy = rank.shard(copy, copier)
                    self._require_leaves()
                    rehearses = rank is not None and rank.needs_rehearsal and parts.settings.trains
                    counters = Counters(copy, copier.packages)
                    with step.run(copy, counters, rank.end_rehearsal if rank and rehearses else None) as output:
                        ending = recording_builder.ending(output)
            except Exception as error:
                self._fail(error, recording_builder)
            if not self._options.sizes and (unused := parts.evaluator.answers.unused()):
                raise SpecError(f"assume= has no use for {', '.join(map(repr, unused))}: no value was needed there")
            recording, program = recording_builder.finish(
                ending, step.earlier, step.problem, self._modes.grad, getattr(self._model, "training", True)
            )
            recording.annotated = list(self._annotated.calls.values())
            recording.observed = step.findings
            program.originals = protection.originals
            if rank is not None:
                rank.finish(recording, program, ending.logged)
            return recording, program

    def _fail(self, error: Exception, recording_builder: RecordingBuilder) -> NoReturn:
        if self._parts.engine.failed_without_autograd(error):
            raise NeedsAutograd from None
        cause = self._parts.cursor.fatal or error
        origin, outer = take_origin(cause), take_origin(error)
        origin.stack = origin.stack or outer.stack
        explained = explain_escape(self._parts.size_env, cause, origin)
        self._parts.size_env.keep_refusal()
        explained.partial = recording_builder.partial(explained, origin)
        if isinstance(cause, TraceError):
            raise explained.with_traceback(None) from cause.__cause__
        raise explained from error

    def _autocasts(self) -> AbstractContextManager[None]:
        return Autocasts(self._parts.cursor, self._options.autocast).applied() if self._lacks_gpu else nullcontext()

    def _rank_of_mesh(self) -> Rank | None:
        mesh, parallelize = self._options.mesh, self._options.parallelize
        if mesh is None or parallelize is None:
            return None
        from shapetrace.capture.mesh.rank import Rank

        return Rank(self._parts, mesh, parallelize)

    def _copy(self, copier: StandInCopier) -> tuple[Any, Boundary, Reach]:
        parts = self._parts
        with thread.running(parts.size_env, None, None, self._modes):
            copy = copier.copy(self._model)
            boundary = Boundary(parts.tensor_table, parts.inputs, parts.recorder, copier.copy_input, self._given)
            if parts.settings.depth is not Depth.FORWARD:
                copier.copy_gradient_hooks()
        if self._lacks_gpu:
            move_to_gpu(copier.copies.values())
        reach = copier.reach(self._options.loss, self._options.optimizer, self._options.parallelize)
        self._patched.follow_copies(copier.copies)
        copier.release()
        if parts.tensor_table.wraps:
            parts.engine.require_autograd()  # a wrapper's own code runs below autograd
            parts.router.expect_wrappers(self._rank.seen if self._rank else None)
        return copy, boundary, reach

    def _require_leaves(self) -> None:
        for leaf in self._policy.leaves:
            if isinstance(leaf, str) and not any(fnmatchcase(path, leaf) for path in self.preparer.classes):
                raise SpecError(f"leaves= names {leaf!r}, and the model has no module at such a path")

    def _close(self) -> None:
        self._parts.close()
        self._optimizers.forget()
        self.preparer.release()
