"""Find the nodes that a custom ``autograd.Function`` made, and the hooks that the model put on its tensors.

With these ``Trace.module`` gives the model's gradients. No torch mode sees ``Function.apply``. Its ``forward`` is
recognized by running with forward-mode autograd off.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import RemovableHandle

from shapetrace.capture import frames
from shapetrace.capture.calls.held import Repeatable, Unrepeatable
from shapetrace.capture.cursor import Cursor
from shapetrace.capture.graph.builder import Builder
from shapetrace.capture.graph.recorder import Recorder
from shapetrace.capture.tensors.standin import StandIn, stand_ins
from shapetrace.compat import internals
from shapetrace.meta import map_leaves
from shapetrace.record.copying import is_atom, is_leaf
from shapetrace.record.modes import current_modes
from shapetrace.record.program import Amended, Applied, Hooked, Lost

_CHECKPOINT = inspect.unwrap(CheckpointFunction.forward).__code__
_NODE_HOOKS = frozenset({"register_hook", "register_prehook"})


class CustomFunctions:
    """Lists each call of a custom Function with the range of nodes that it made, and each hook."""

    def __init__(
        self, cursor: Cursor, builder: Builder, recorder: Recorder, repeatable: Callable[[], Repeatable], wanted: bool
    ) -> None:
        self._cursor, self._builder, self._recorder, self._repeatable = cursor, builder, recorder, repeatable
        self.applied: list[Applied] = []
        self.hooked: list[Hooked] = []
        self.amended: list[Amended] = []
        self.lost: list[Lost] = []
        self._wanted = wanted  # false for a trace that offers no runnable module
        self.open = False
        self._frame_id = 0  # of the forward that is running; the frame itself would keep its tensors alive
        self._context: weakref.ref[Any] | None = None
        self._recomputed = False
        self._grad = True  # false in the model's own ``no_grad`` block, which a forward cannot tell from its own
        self._sets_grad = False  # the model has set the grad mode
        self._made: list[weakref.ref[Any]] = []
        self._forwards: set[CodeType] | None = None

    def call(self, call: Callable[..., Any], func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call, and record whether a Function's ``forward`` has begun or ended since the last one."""
        if not self._wanted:
            return call(func, args, kwargs)
        in_apply = not internals.forward_grad_enabled()
        frame = self._outermost_forward() if in_apply else None
        # ``apply`` makes a view of an input that ``forward`` has returned.
        passes_on = in_apply and func is torch.Tensor.view_as and args[0] is args[-1]
        if frame is None and in_apply and not passes_on:
            frame = frames.outermost([_CHECKPOINT], "forward")
        # A new frame may have the old one's address, but results get a ``grad_fn`` only when ``apply`` returns.
        if self.open and (id(frame) != self._frame_id or self._results() or (self._context and not self._context())):
            self.close()
        if not self.open and (frame or (passes_on and not torch.is_inference_mode_enabled())):
            self._open(frame, frames.positional_arguments(frame) if frame else [args[0]])
        result = call(func, args, kwargs)
        if self.open:
            # One that has a ``grad_fn`` already is an input, which the call has handed back.
            self._made += [weakref.ref(each) for each in stand_ins(result) if each.grad_fn is None]
        return result

    def _open(self, frame: FrameType | None, args: list[Any]) -> None:
        context = args.pop(0) if args and isinstance(args[0], torch.autograd.function.FunctionCtx) else None
        modes = current_modes()._replace(grad=self._grad and not torch.is_inference_mode_enabled())
        inputs = [self._recorder.argument(each) for each in args if isinstance(each, StandIn)]
        applied = Applied(inputs, modes, self._cursor.sources.here(), internals.function_of(context))
        if frame is not None and applied.function is not CheckpointFunction:
            with suppress(Unrepeatable):
                applied.args, _ = self._builder.aliases.in_call(self._converted(args), {}, frame.f_back)
        applied.trains = modes.grad and any(getattr(context, "needs_input_grad", ()))
        applied.start = self._builder.count
        self.applied.append(applied)
        self.open, self._frame_id = True, id(frame) if frame else 0
        # In a checkpoint, a result's ``grad_fn`` is the checkpoint's.
        self._recomputed = applied.function is not CheckpointFunction and bool(
            frames.outermost([_CHECKPOINT], "forward")
        )
        self._context = None if context is None else weakref.ref(context)

    def _results(self) -> list[Any]:
        return [tensor for each in self._made if (tensor := each()) is not None and tensor.grad_fn is not None]

    def close(self) -> None:
        if self.open:
            applied = self.applied[-1]
            applied.end = self._builder.count
            order, further = self._builder.lineage.order, self._builder.aliases.further
            for tensor in () if self._recomputed else self._results():
                applied.function = internals.function_of(tensor.grad_fn)
                for node in (tensor._node, *further.get(tensor._node, ())):
                    if order[node] >= applied.start:
                        applied.outputs[node] = tensor.output_nr
            self.open, self._made = False, []

    def grad_mode_set(self, enabled: bool) -> None:
        if internals.forward_grad_enabled() and not self._cursor.inside:
            self._grad = enabled
            if not enabled and not torch.is_grad_enabled() and not self._sets_grad:
                self._lose("a block without gradients, in a trace that was itself made without them")
            self._sets_grad = True

    def grad_fn_read(self) -> None:
        """Note code that may put a hook on an autograd node, which no mode would see."""
        if any(not _NODE_HOOKS.isdisjoint(frame.f_code.co_names) for frame in frames.users_frames(1)):
            self._lose("a hook on a grad_fn")

    def detached_by_torch(self) -> None:
        """Note a detach that no Python made. In a reentrant checkpoint, it is all that shows of some Functions."""
        if not internals.forward_grad_enabled() and frames.outermost([_CHECKPOINT], "forward"):
            self._lose("the backward of a Function that returns its input")

    def _lose(self, what: str) -> None:
        if self._wanted and not self._cursor.inside and not self.lost:
            self.lost.append(Lost(what, self._cursor.sources.here()))

    def hook_added(self, tensor: StandIn, hook: Callable[..., Any], handle: RemovableHandle) -> None:
        """List a hook until it is removed. One on a weight outlasts the call, and so cannot be a part of it."""
        if tensor._node is None or tensor._node.op == "get_attr":
            return self._lose("a hook on a weight")
        if not self._wanted or self._cursor.inside:
            return
        hooked, listed = Hooked(tensor._node, self._cursor.sources.here()), self.hooked
        with suppress(Unrepeatable):
            hooked.hook = self._repeatable().copy(hook)
        listed.append(hooked)
        twin = object.__new__(RemovableHandle)  # the handle itself would make a cycle
        vars(twin).update(vars(handle))

        def remove() -> None:
            if hooked in listed:
                listed.remove(hooked)
            twin.remove()

        vars(handle)["remove"] = remove

    def amend(self, tensor: Any, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """List a call that only ``Trace.module`` makes, whose result takes the tensor's place."""
        if self._wanted and not self._cursor.inside and isinstance(tensor, StandIn) and tensor._node is not None:
            with suppress(Unrepeatable):
                self.amended.append(Amended(tensor._node, function, self._converted(args)))

    def _converted(self, args: Any) -> tuple[Any, ...]:
        convert, argument = self._repeatable().copy, self._recorder.argument
        return tuple(map_leaves(lambda each: (argument if is_leaf(each) or is_atom(each) else convert)(each), args))

    def start_again(self) -> None:
        self.close()
        self.applied, self.hooked, self.amended, self.lost = [], [], [], []

    def _outermost_forward(self) -> FrameType | None:
        """Find the outermost Function but for checkpoints, whose calls the module makes one by one."""
        if self._forwards is None:
            methods = (inspect.unwrap(cls.forward) for cls in _subclasses(torch.autograd.Function))
            self._forwards = {method.__code__ for method in methods if hasattr(method, "__code__")} - {_CHECKPOINT}
        return frames.outermost(self._forwards, "forward")


def _subclasses(cls: type) -> Iterator[Any]:
    each: type
    for each in cls.__subclasses__():
        yield each
        yield from _subclasses(each)
