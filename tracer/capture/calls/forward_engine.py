"""The engine for a plain forward pass. Rules compute each call's outputs directly, and autograd is not involved."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import fx

from shapetrace.capture.calls.cache import CallQuery, CallResult
from shapetrace.capture.calls.engine import Args, Kwargs, NeedsAutograd, NeedsRehearsal
from shapetrace.capture.calls.isolated import IsolatedCalls
from shapetrace.capture.calls.lowering import Lowering
from shapetrace.capture.calls.results import Results
from shapetrace.capture.cursor import Cursor
from shapetrace.capture.graph.recorder import Recorder
from shapetrace.capture.tensors.standin import StandIn
from shapetrace.meta.registry import Rule
from shapetrace.record.recording import RuleUsed


class ForwardEngine:
    """The ``Engine`` that works from metadata alone. A call with no rule is lowered once, on copies of its tensors."""

    uses_autograd = used_by_model = False

    def __init__(
        self, cursor: Cursor, recorder: Recorder, results: Results, lowering: Lowering, isolated: IsolatedCalls
    ) -> None:
        self._cursor, self._recorder, self._results = cursor, recorder, results
        self._lowering, self._isolated = lowering, isolated

    def ask(self, query: CallQuery, rule: Rule | None) -> CallResult | None:
        autocast = query.modes.cpu_autocast or query.modes.cuda_autocast
        if rule is not None and not autocast and (answer := query.ask(rule)) is not None:
            return answer
        checked = bool(rule and autocast and query.check(rule))
        if not checked and self._lowering.can_enter(query.target):
            return None
        (answer, _), pinned = self._isolated.run(query, checked)
        if pinned:
            answer.call.rule = RuleUsed("example", answer.call.rule.name)
        return answer

    def call(self, answer: CallResult, func: Any, args: Args, kwargs: Kwargs, tensors: list[StandIn]) -> Any:
        return self._results.deliver(answer, self._recorder.record(func, args, kwargs), tensors)

    def aten_call(self, answer: CallResult, op: Any, args: Args, kwargs: Kwargs, tensors: list[StandIn]) -> Any:
        results = self._results
        if self._cursor.inside:
            return results.nest(answer.call.result, results.make(answer, None, tensors, True))
        return results.deliver(answer, self._recorder.record(op, args, kwargs), tensors, below_autograd=True)

    def opaque_call(
        self, answer: CallResult, node: fx.Node, tensors: list[StandIn], below_autograd: bool
    ) -> list[StandIn]:
        return self._results.deliver_flat(answer, node, tensors, below_autograd)

    def autograd_call(self, func: Any, args: Args, kwargs: Kwargs) -> NoReturn:
        raise NeedsAutograd if func is torch.autograd.grad else NeedsRehearsal

    def optimizer_call(self, body: Callable[[], Any], steps: bool) -> NoReturn:
        raise NeedsRehearsal

    def require_autograd(self, *_: Any) -> NoReturn:
        raise NeedsAutograd

    rehearsal = in_phase = run_backward = run_optimizer = require_autograd

    def failed_without_autograd(self, error: Exception) -> bool:
        # To C++, all our tensors look like leaves. Reading the text of a rule's error would pin sizes.
        return type(error) is RuntimeError and "leaf Variable" in str(error)

    def watching(self) -> AbstractContextManager[None]:
        return nullcontext()

    def start_again(self) -> None:
        pass

    def collect_gradients(self, weights: Iterable[Any]) -> None:
        pass

    def last_backward_node(self) -> None:
        return None

    gradient_storages = finish_backward = last_backward_node
