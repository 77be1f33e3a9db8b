"""Compute the outputs of a patched module or function from its rule.

Its own code does not run, in forward or in backward.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from shapetrace.capture.calls.cache import CallCache, CallQuery, CallResult
from shapetrace.capture.calls.engine import Args, Engine, Kwargs
from shapetrace.capture.calls.explain import explain_call
from shapetrace.capture.calls.functions import CustomFunctions
from shapetrace.capture.calls.held import Originals, closed_over
from shapetrace.capture.calls.results import Results
from shapetrace.capture.calls.stated import Stated
from shapetrace.capture.cursor import Cursor
from shapetrace.capture.graph.recorder import Recorder
from shapetrace.capture.regions import CompiledRegions
from shapetrace.capture.tensors.standin import StandIn, stand_ins
from shapetrace.compat import internals
from shapetrace.meta import TensorMeta, TraceError, map_leaves, target_name
from shapetrace.meta.notes import note
from shapetrace.meta.registry import Rule
from shapetrace.meta.users import arguments_for
from shapetrace.record.modes import PLAIN_MODES, current_modes
from shapetrace.record.recording import RuleUsed

_EMPTY = torch.ops.aten.empty.memory_format


class PatchedCall(NamedTuple):
    """One call of patched code, with the result that its rule gave."""

    name: str
    rule: Rule
    answer: CallResult
    args: Args
    kwargs: Kwargs
    tensors: list[StandIn]  # the tensors among the arguments
    record: Callable[[], fx.Node]  # adds its node


def patched_backward(wanted: list[tuple[Any, torch.dtype, torch.device]], *reads: Any) -> list[torch.Tensor]:
    """Represent the backward pass of patched code in the graph. It reads the output gradients and the saved tensors."""
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in wanted]


class _PatchedFunction(torch.autograd.Function):
    """Connects the outputs of a patched module or function to its inputs and weights in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[Any], tuple[StandIn, ...]], *tensors: StandIn) -> Any:
        return run(ctx)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return ctx.run_backward(ctx, *gradients)


class PatchedCalls:
    """Answers the calls of patched modules, ``autograd.Function``s and functions."""

    def __init__(
        self,
        cursor: Cursor,
        call_cache: CallCache,
        recorder: Recorder,
        results: Results,
        functions: CustomFunctions,
        engine: Engine,
        regions: CompiledRegions,
    ) -> None:
        self._cursor, self._call_cache, self._recorder, self._results = cursor, call_cache, recorder, results
        self.functions, self._engine, self.rules, self.regions = functions, engine, call_cache.rules, regions
        self.originals: dict[int, Any] = {}  # by the id of a copy in the traced model, the user's own object

    def call_module(
        self, module: nn.Module, copy: nn.Module, rule: Rule, args: Args, kwargs: Kwargs, record: Callable[[], fx.Node]
    ) -> Any:
        with internals.functions_off():
            weights = self._requiring_grad(copy.parameters())
            query = self._query(module, args, kwargs, weights)
            query.fit = lambda formula, args, kwargs: arguments_for(
                formula, type(module).forward, (copy, *args), kwargs, has_self=True
            )
            return self._connected_outputs(self._required(self._ask(query, rule, args, kwargs, record), rule), weights)

    def call_function(self, function: Any, rule: Rule, code: Any, args: Args, kwargs: Kwargs) -> Any:
        """Answer a call of a function whose own code is ``code``. The rule may hand it on with ``NotImplemented``."""

        def call(*_: Any) -> Any:
            originals = Originals(self._call_cache.tensor_table, self.originals)
            real_args, real_kwargs = map_leaves(originals.of, (args, kwargs))
            weights = self._requiring_grad((*originals.weights, *closed_over(code)))
            query = self._query(function, args, kwargs, weights)
            has_self = inspect.isfunction(code) and next(iter(inspect.signature(code).parameters), "") in (
                "self",
                "cls",
            )
            query.fit = lambda formula, args, kwargs: arguments_for(formula, code, args, kwargs, has_self)
            record = partial(self._recorder.record, function, real_args, real_kwargs)
            if (patched := self._ask(query, rule, real_args, real_kwargs, record)) is None:
                return NotImplemented
            described = self._query(function, real_args, real_kwargs, [])
            patched.answer.call.args, patched.answer.call.kwargs = described.args, described.kwargs
            return self._connected_outputs(patched, weights)

        with internals.functions_off():
            return call() if self._cursor.inside else self.functions.call(call, function, args, kwargs)

    def call_autograd_function(self, cls: Any, rule: Rule, args: Args) -> tuple[Any, Callable[[Any], None]]:
        """Compute the outputs inside ``apply``, which connects them to the inputs. Also return a ``setup_context``."""
        with internals.functions_off():
            query = self._query(cls.apply, args, {}, [])
            query.modes = query.modes._replace(grad=any(tensor.requires_grad for tensor in stand_ins(args)))
            query.fit = lambda formula, args, kwargs: (args, kwargs)
            asked = self._ask(query, rule, args, {}, partial(self._recorder.record, cls.apply, args, {}))
            call = self._required(asked, rule)._replace(name=cls.__name__)
            results, node = self._deliver(call, below_autograd=True)
        set_up = partial(self._set_up, call=call, inputs=args, results=results, node=node)
        return self._results.nest(call.answer.call.result, results), set_up

    # ---- The forward pass

    def _requiring_grad(self, weights: Iterable[torch.Tensor]) -> list[Any]:
        found = (self._call_cache.tensor_table.in_trace(each) for each in weights if each.requires_grad)
        return list({id(each): each for each in found}.values())

    def _query(self, target: Any, args: Args, kwargs: Kwargs, weights: list[Any]) -> CallQuery:
        query = self._call_cache.query(target, args, kwargs, current_modes())
        query.trained = bool(weights)
        return query

    def _ask(
        self, query: CallQuery, rule: Rule, args: Args, kwargs: Kwargs, record: Callable[[], fx.Node]
    ) -> PatchedCall | None:
        target = query.target
        try:
            answer = query.ask(rule)
        except TraceError as error:
            raise explain_call(self._cursor, self._call_cache, error, target, args, kwargs) from error.__cause__
        if answer is None:
            return None
        tensors: list[StandIn] = []
        self._call_cache.scan((*args, *kwargs.values()), [], tensors)
        answer.call.rule = RuleUsed("module", rule.name)
        return PatchedCall(target_name(target), rule, answer, args, kwargs, tensors, record)

    def _required(self, call: PatchedCall | None, rule: Rule) -> PatchedCall:
        if call is None or not call.answer.outputs:
            error = TraceError(f"the rule {rule.name} does not take these arguments, or gave no TensorMeta")
            raise self._cursor.ending(error)
        return call

    def _deliver(self, call: PatchedCall, below_autograd: bool) -> tuple[list[StandIn], fx.Node | None]:
        """Make the outputs and the call's node.

        Inside another call or a backward pass, it is recorded like an ATen op.
        """
        rule = call.rule
        unknown = {"FLOPs": rule.flops is None, "inner tensors": rule.saves is None and rule.scratch is None}
        if left_out := " and ".join(what for what, missing in unknown.items() if missing):
            note(f"{call.name} is known by its rule alone: its {left_out} are left out.")
        if self._cursor.inside:
            args, logged = call.args, call.answer.call
            if isinstance(module := logged.target, nn.Module):  # the backward graph holds no modules, only functions
                logged.target, logged.args, args = type(module).forward, (module, *logged.args), (module, *args)
            result = self._engine.aten_call(call.answer, logged.target, args, call.kwargs, call.tensors)
            return list(stand_ins(result)), self._cursor.node
        node = call.record()
        return self._engine.opaque_call(call.answer, node, call.tensors, below_autograd), node

    def _connected_outputs(self, call: PatchedCall, weights: list[Any]) -> Any:
        """Make the results, under autograd if a backward pass can follow."""
        answer, tensors = call.answer, call.tensors
        inputs = (*tensors, *weights)
        if not (self._engine.uses_autograd and torch.is_grad_enabled() and any(each.requires_grad for each in inputs)):
            return self._results.nest(answer.call.result, self._deliver(call, below_autograd=False)[0])
        # A returned input must stay the same object, but a Function would return a view of it.
        places = [each.shares if each.same else None for each in answer.outputs]
        written = [tensors[at] for at in dict.fromkeys(answer.writes)]

        def run(ctx: Any) -> tuple[StandIn, ...]:
            results, node = self._deliver(call, below_autograd=True)
            self._set_up(ctx, call, (None, *inputs), results, node)
            ctx.mark_dirty(*written)
            return (*(each for each, at in zip(results, places) if at is None), *written)

        made = iter(_PatchedFunction.apply(run, *inputs))
        return self._results.nest(answer.call.result, [next(made) if at is None else tensors[at] for at in places])

    def _set_up(self, ctx: Any, call: PatchedCall, inputs: Args, results: list[StandIn], node: fx.Node | None) -> None:
        """Save what the rule says, and tell the context how to run the backward pass."""
        if not self._engine.uses_autograd:
            return
        stated, tensors = call.answer.stated or Stated(), [*call.tensors, *results]
        if any(ctx.needs_input_grad):
            with internals.functions_off(), self._cursor.at(inside=True, node=node):
                ctx.save_for_backward(*(tensors[at] for at in stated.saved), *map(self._empty, stated.saved_new))
        metas = [getattr(each, "_meta", None) for each in inputs]
        ctx.run_backward = partial(self._backward, call.name, call.rule, stated, metas)

    def _empty(self, meta: TensorMeta) -> StandIn:
        args, kwargs = (meta.shape,), {"dtype": meta.dtype, "device": meta.device}
        query = self._call_cache.query(_EMPTY, args, kwargs, PLAIN_MODES[False])
        answer = query.answer(meta, [], RuleUsed("patch", "empty"), lambda *_: False)
        return self._engine.aten_call(answer, _EMPTY, args, kwargs, [])

    # ---- The backward pass

    def _backward(
        self, name: str, rule: Rule, stated: Stated, inputs: Sequence[Any], ctx: Any, *gradients: Any
    ) -> tuple[StandIn | None, ...]:
        """Add one node that gives a gradient for each input that needs one."""
        if rule.flops is not None and rule.backward_flops is None:
            note(f"The backward pass of {name} is taken to cost twice its FLOPs.")
        if rule.saves is None and rule.scratch is not None:
            note(f"What {name} saves for backward is left out.")
        needed = [meta if wanted else None for meta, wanted in zip(inputs, ctx.needs_input_grad)]
        args = ([(each.shape, each.dtype, each.device) for each in needed if each], gradients, ctx.saved_tensors)
        with internals.functions_off():
            query, tensors = self._call_cache.query(patched_backward, args, {}, PLAIN_MODES[False]), list[StandIn]()
            self._call_cache.scan(args, [], tensors)
            result = [TensorMeta(shape, dtype, device=device) for shape, dtype, device in args[0]]
            answer = query.answer(result, [], RuleUsed("module", rule.name), lambda *_: False)
            answer.call.flops, answer.call.temporaries = stated.backward_flops, stated.backward_scratch
            made = iter(self._engine.aten_call(answer, patched_backward, args, {}, tensors))
        return tuple(next(made) if each else None for each in needed)
