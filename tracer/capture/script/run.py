"""One run of a script, from its first line until its steps repeat."""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, wraps
from importlib.machinery import SourceFileLoader
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import fx, nn
from torch.optim import Optimizer

from shapetrace.capture.base_run import BaseRun, collectives_of
from shapetrace.capture.lifting.forms import can_lift
from shapetrace.capture.model.boundary import Boundary
from shapetrace.capture.model.hooks import Hooks
from shapetrace.capture.objects.saved import SavedObjects
from shapetrace.capture.options import Options
from shapetrace.capture.process import table, thread
from shapetrace.capture.recording_builder import RecordingBuilder, RunInfo
from shapetrace.capture.rng import RngState
from shapetrace.capture.script import failures, outside, program, report
from shapetrace.capture.script.batches import Batches
from shapetrace.capture.script.host import Host
from shapetrace.capture.script.job import Outcome, ScriptJob
from shapetrace.capture.script.models import ModelCall, Models
from shapetrace.capture.script.ranks import AXIS, Ranks
from shapetrace.capture.script.turns import Turns
from shapetrace.capture.settings import Depth, RunSettings
from shapetrace.capture.source.attempts import Attempt, StartAgain, current
from shapetrace.compat import internals, scripts
from shapetrace.compat.distributed import GPUS_IN_A_HOST
from shapetrace.compat.graphs import append_node
from shapetrace.meta import CPU, CUDA, TraceError
from shapetrace.meta.notes import note
from shapetrace.meta.registry import Rules
from shapetrace.record.events import Ran
from shapetrace.record.program import Interface
from shapetrace.record.recording import Modes

FEWEST_STEPS, MOST_STEPS = 3, 20
MOST_PASSES = 1024  # backward passes in one step
MOST_NODES = 600_000  # in one step
_NOT_ON_THE_CARD = "the script computes nothing on the card, as it moves no model there; trace it without a GPU"


class ScriptRun(BaseRun):
    """Runs a script with hooks in torch, and gives the outcome from inside the hook that sees its steps repeat."""

    def __init__(self, job: ScriptJob, outcome: Outcome) -> None:
        self._job, self._outcome = job, outcome
        in_a_group = job.in_a_group or job.ranks > 1
        settings = RunSettings(
            self._create_node,
            CUDA if job.gpu else CPU,
            Rules({}),
            gpu=job.gpu,
            depth=Depth.STEP,
            max_nodes=MOST_NODES,
            collectives=collectives_of({AXIS: job.ranks}) if in_a_group else None,
            has_loop=True,
        )
        super().__init__(settings, SavedObjects(), Hooks(self._create_node, None, None, None, None, None, []))
        parts = self._parts
        parts.tensor_table.shared_modules.allow_optimizer()
        parts.tensor_table.begin_rehearsal()
        self._turns = Turns(parts, fx.Graph())
        self._host = Host(parts, self._after_backward)
        self._models = Models(parts, self.preparer, self._host, self._model_called)
        self._batches = Batches(parts, self._host, self._counts, self._wants_symbols, self._wrong_loader, job.batch)
        self._ranks = Ranks(parts, job.ranks, in_a_group, lambda: self._again(in_a_group=True))
        self._diversion = outside.ScriptDiversion(job.scratch, job.is_fenced)
        self._attempt = current.attempt = Attempt(None if job.without_symbols else can_lift, {})
        self._stepped: list[Optimizer] = []  # in the order of their first steps
        self._stepped_in_backward = False
        self._rehearsal, self._watching = ExitStack(), ExitStack()
        self._watched_classes = 0

    def _create_node(self, *args: Any) -> fx.Node:
        return append_node(self._turns.all[-1].graph, *args)

    def run(self) -> NoReturn:
        parts, job = self._parts, self._job
        handlers = {
            nn.Parameter.__new__: self._models.new_parameter,
            scripts.MODULE_CALL: self._models.call,
            scripts.NEW_ITERATOR: self._batches.new_pass,
            scripts.NEXT_BATCH: self._batches.next_batch,
            nn.RNNBase.flatten_parameters: lambda *_: None,  # it moves the weights' memory, for cuDNN
            Optimizer.__init__: self._new_optimizer,
            SourceFileLoader.get_code: partial(program.code_of, job),
            **self._ranks.handlers(),
            **outside.handlers(),
        }
        with ExitStack() as stack:
            stack.enter_context(self._with_stand_ins())
            stack.enter_context(self._diversion.applied())
            stack.enter_context(table.script_functions.applied_to({inspect.unwrap(k): v for k, v in handlers.items()}))
            stack.enter_context(self._surroundings(min(job.ranks, GPUS_IN_A_HOST), from_the_start=True))
            stack.enter_context(table.registered_parameters.paused())  # ``Models`` names them
            stack.enter_context(table.registered_modules.applied(self._models.registered))
            stack.enter_context(thread.running(parts.size_env, self._host, parts.router.dispatch_mode, Modes(True)))
            self._rehearsal.enter_context(parts.engine.rehearsal())
            self._outcome.progress("starting")
            try:
                program.start(job)
            except StartAgain:
                self._lift_more()
                self._again(without_symbols="a size is the key of a cache")
            except (Exception, SystemExit) as error:
                self._ended(error)
            self._ended(None)

    # ---- What the script does

    def _counts(self) -> tuple[int, int] | None:
        if not self._models.has_weights:
            return None
        return sum(len(turn.calls) for turn in self._turns.all), sum(turn.backward_passes for turn in self._turns.all)

    def _wants_symbols(self, loader: int) -> bool:
        return self._job.without_symbols is None and loader not in self._job.other_loaders

    def _wrong_loader(self, loader: int) -> None:
        self._again(other_loaders=(*self._job.other_loaders, loader))

    def _model_called(self, call: ModelCall) -> None:
        if len(classes := self._models.classes) > self._watched_classes:
            self._watched_classes = len(classes)
            self._watching.enter_context(self._watched(list(vars(sys.modules["__main__"]).values()), classes))
        turn = self._turns.all[-1]
        turn.calls.append(call)
        doing = "evaluating" if call.for_inference else f"pass {turn.backward_passes + 1}"
        self._outcome.progress(f"step {len(self._turns.all)}, {doing}")

    def _after_backward(self) -> None:
        self._turns.all[-1].backward_passes += 1
        if self._stepped_in_backward:
            self._stepped_in_backward = False
            self._end_turn()
        elif self._turns.all[-1].backward_passes >= MOST_PASSES:
            self._fail_here(f"the script has made {MOST_PASSES:,} backward passes without a step of an optimizer")

    def _new_optimizer(self, real: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        real(optimizer, *args, **kwargs)
        self._optimizers.prepare(optimizer)
        step = optimizer.step

        @wraps(type(optimizer).step)
        def stepping(_: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if self._parts.cursor.phase == "optimizer":  # one optimizer wraps another
                return step(*args, **kwargs)
            if not any(each is optimizer for each in self._stepped):
                self._stepped.append(optimizer)
            with internals.functions_off():
                for group in optimizer.param_groups:  # a lazy layer's weights got their stand-ins late
                    group["params"][:] = map(self._parts.tensor_table.in_trace, group["params"])
                self._models.name_all(iter(self._trained()))
            result = step(*args, **kwargs)
            if optimizer is self._stepped[0] and self._parts.cursor.phase == "backward":
                self._stepped_in_backward = True
            elif optimizer is self._stepped[0]:
                self._end_turn()
            return result

        vars(optimizer)["step"] = MethodType(stepping, optimizer)  # a scheduler looks for ``__func__``

    def _trained(self) -> list[torch.Tensor]:
        return [weight for each in self._stepped for group in each.param_groups for weight in group["params"]]

    # ---- Turns

    def _end_turn(self) -> None:
        parts, turns, count = self._parts, self._turns, len(self._turns.all)
        if parts.cursor.fatal is not None:  # the script has caught it
            self._ended(parts.cursor.fatal)
        turns.end()
        with internals.real_torch():
            for storage, _ in self._optimizers.state():
                storage.kind = "optimizer" if storage.kind == "activation" and count == 1 else storage.kind
            trained = set(map(id, self._trained()))
            repeats = count >= FEWEST_STEPS and turns.repeat(trained)
            has_seen_all = repeats and not self._optimizers.unstepped() and turns.first_has_recurred(trained)
            if (has_seen_all and not turns.growth().has_just_risen()) or count == (self._job.last_step or MOST_STEPS):
                self._finish(repeats)
        if count == 1 and self._ranks.rank is not None:
            self._ranks.rank.end_rehearsal()
        gc.collect()
        self._start_turn()

    def _start_turn(self) -> None:
        parts = self._parts
        self._turns.start(fx.Graph())
        parts.builder.start_again(MOST_NODES)
        parts.engine.start_again()
        parts.functions.start_again()
        parts.evaluator.start_again()
        if len(self._turns.all) == min(FEWEST_STEPS, self._job.last_step or FEWEST_STEPS):
            self._rehearsal.close()
        with internals.functions_off():
            self._models.name_all(iter(self._trained()))
            self._batches.start_turn()

    # ---- The end

    def _finish(self, repeats: bool) -> NoReturn:
        parts, turns, job = self._parts, self._turns, self._job
        if parts.size_env.pinned:
            self._lift_more()
        self._outcome.progress("writing the result")
        graph, trained = turns.all[-1].graph, set(map(id, self._trained()))
        boundary = Boundary(parts.tensor_table, parts.inputs, parts.recorder, lambda *_: None, Interface(None, 0, {}))
        boundary.close(None, [])
        found = RunInfo(report.name_of(job), graph, self.preparer.classes, set(), Options(), RngState(), self._notes)
        builder = RecordingBuilder(found, parts, self._leaves, boundary, self._optimizers)
        ending = builder.ending(None)
        growing = turns.growth().findings(parts.builder.lineage)
        log, phases = turns.marked_log(trained)
        parts.results.log[:] = log
        ending = ending._replace(logged=len(log))
        recording, traced = builder.finish(ending, [turn.graph for turn in turns.all[:-1]], None, True, True)
        if self._ranks.rank is not None:
            self._ranks.rank.finish(recording, traced, ending.logged)
        recording.assumptions += dict.fromkeys(self._batches.assumptions)
        recording.observed, recording.annotated = growing, list(self._annotated.calls.values())
        report.tidy(recording, traced, log)
        self._notes.insert(0, report.choices(recording, log, turns.all[-1].backward_passes, job))
        for sentence in (
            *report.limits(job, len(turns.all), repeats, phases, growing),
            self._diversion.summary(),
            *self._heard,
        ):
            if sentence:
                note(sentence)
        if job.gpu and not any(
            storage.meta.device is CUDA for each in log if type(each) is Ran for storage in each.made
        ):
            self._outcome.failed(TraceError(_NOT_ON_THE_CARD))
        parts.close()
        self._outcome.done(recording, traced)

    def _lift_more(self) -> None:
        files = {code.co_filename for code in self._attempt.wanted.values()} - set(self._job.lifted_files)
        if files:
            self._again(lifted_files=(*self._job.lifted_files, *files))

    def _again(self, **learnt: Any) -> NoReturn:
        self._outcome.again(replace(self._job, **learnt))

    def _fail_here(self, message: str) -> NoReturn:
        error = TraceError(message)
        error.details.append(failures.scripts_line(None))
        self._outcome.failed(error)

    def _ended(self, error: BaseException | None) -> NoReturn:
        """Handle the end of a script that has not been stopped."""
        parts, job, steps = self._parts, self._job, len(self._turns.all) - 1
        cause = parts.cursor.fatal or error
        with internals.real_torch():
            if cause is None or (isinstance(cause, SystemExit) and not cause.code):
                if steps > 1 and job.last_step is None:
                    self._again(last_step=steps)
                self._outcome.failed(failures.too_few_steps(steps), shows_output=True)
            if self._ranks.rank is None and failures.needs_torchrun(cause):
                self._again(in_a_group=True)
            if parts.builder.is_full:
                cause = failures.no_step_in_sight(MOST_NODES)
            explained = failures.explain(parts.size_env, cause, error, self._diversion.refused_hosts)
            if parts.size_env.inputs and failures.may_come_from_a_symbol(cause):
                self._again(without_symbols=" ".join(str(explained).split()))
            self._outcome.failed(explained, shows_output=isinstance(cause, SystemExit))
