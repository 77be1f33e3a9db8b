"""Find how ``Trace.module`` repeats each custom Function, and raise in backward for what it cannot repeat."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointFunction

from shapetrace.meta import TraceError
from shapetrace.record.program import Applied, Lost, Program
from shapetrace.record.recheck import located
from shapetrace.record.replay import after_writes, as_made


class Functions(NamedTuple):
    """The nodes that custom Functions made, by what the module does with them."""

    replaced: dict[fx.Node, Applied]  # a call of the Function takes their place
    recomputed: set[fx.Node]  # those of reentrant checkpoints, which need no Function
    refused: dict[fx.Node, Applied]  # the results of a Function that cannot be called again


def custom_functions(graph: fx.Graph, program: Program) -> Functions:
    order, leaving, found = list(program.lineage.order), set(program.interface.results), Functions({}, set(), {})
    for applied in program.applied:
        inside = {node for node in order[applied.start : applied.end] if node.graph is graph}
        if applied.function is CheckpointFunction and (applied.trains or applied.outputs or not program.grad):
            found.recomputed.update(inside)
        elif applied.outputs or applied.modes.grad or not program.grad:
            inside = {node for node in inside if node.op != "get_attr" and "value" not in node.meta}
            used = {node for node in inside if node in leaving or not inside.issuperset(_readers(node))}
            if not applied.outputs and len(used) == 1 and _has_one_output(applied.function):
                applied.outputs = dict.fromkeys(used, 0)  # autograd did not tell, as no input needed a gradient
            known = applied.function is not None and applied.args is not None and bool(applied.outputs)
            if known and used <= applied.outputs.keys() <= inside and order[applied.end - 1] in inside:
                found.replaced.update(dict.fromkeys(inside, applied))
            else:
                found.refused.update(dict.fromkeys(used, applied))
    return found


def _has_one_output(function: Any) -> bool:
    parameters = inspect.signature(function.backward).parameters.values() if function else ()
    return [each.kind < each.VAR_POSITIONAL for each in parameters] == [True, True]


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """List the calls that take a node's value as an argument."""
    for user in node.users:
        if user.target is not after_writes:
            yield user
        elif as_made(user) is node:
            yield from user.users


class Refusal(Lost):
    """A hook or a backward that raises, in place of one of the model's."""

    def __call__(self, *_: Any) -> None:
        raise TraceError(
            f"the trace's module cannot repeat {self.what}{located(self.source, '')}, so its gradients would be "
            "wrong; run backward through the model itself"
        )


class _Refused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, refusal: Refusal, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.refusal = refusal
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        ctx.refusal()


def refuse_backward(refusal: Refusal, result: Any, *inputs: torch.Tensor) -> Any:
    """Return a Function's result, which raises if a gradient comes to it on the way to these inputs."""
    if isinstance(result, (tuple, list)):
        return type(result)([refuse_backward(refusal, each, *inputs) for each in result])
    needed = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs)
    return _Refused.apply(refusal, result, *inputs) if needed and isinstance(result, torch.Tensor) else result


def add_hook(tensor: torch.Tensor, hook: Callable[..., Any]) -> None:
    if tensor.requires_grad:
        tensor.register_hook(hook)
