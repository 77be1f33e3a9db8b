"""Handle a tensor's attributes, such as ``grad`` and ``data``, and its autograd methods, such as ``backward``."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shapetrace.capture.calls.engine import Args, Engine, Kwargs
from shapetrace.capture.calls.functions import CustomFunctions
from shapetrace.capture.calls.lowering import Lowering
from shapetrace.capture.calls.results import Results
from shapetrace.capture.calls.specials.table import ATTRIBUTES, Route, special
from shapetrace.capture.cursor import Cursor
from shapetrace.capture.frames import running_objects
from shapetrace.capture.graph.recorder import Recorder
from shapetrace.capture.graph.tensor_table import TensorTable
from shapetrace.capture.graph.weights import Weights
from shapetrace.capture.tensors.host import may_be_on_host
from shapetrace.capture.tensors.standin import StandIn
from shapetrace.compat import internals
from shapetrace.meta import TraceError, target_name
from shapetrace.record.replay import assign_data

_handles = partial(special, ATTRIBUTES)
_WITH_RULES = ("T", "H", "mT", "mH", "real", "imag", "requires_grad")
_GETTERS = [
    member.__get__  # type: ignore[union-attr]
    for name in (*vars(Tensor.__base__), "grad_dtype")
    if type(member := getattr(Tensor, name, None)).__name__ == "getset_descriptor" and name not in _WITH_RULES
]


class Attributes:
    """Gets and sets the attributes that have no rule."""

    def __init__(
        self,
        cursor: Cursor,
        tensor_table: TensorTable,
        weights: Weights,
        recorder: Recorder,
        results: Results,
        lowering: Lowering,
        engine: Engine,
        functions: CustomFunctions,
        route: Route,
    ) -> None:
        self._cursor, self._tensor_table, self._recorder, self._results = cursor, tensor_table, recorder, results
        self._weights, self._lowering, self._engine, self._route = weights, lowering, engine, route
        self._functions = functions

    @_handles(torch.autograd.grad, torch.autograd.backward, Tensor.backward)
    def _run_autograd(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        return self._engine.autograd_call(func, args, kwargs)

    @_handles(Tensor.requires_grad_, Tensor.retain_grad)
    def mark(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if internals.is_transformed(args[0]):
            return func(*args, **kwargs)
        tensor = self._tensor_table.stand_in_for(args[0])
        result = func(tensor, *args[1:], **kwargs)
        if not self._cursor.inside:
            node = self._recorder.record(func, (tensor, *args[1:]), kwargs)
            if result is not None:
                self._results.name(node, tensor._whole_meta, [tensor])
        return None if result is None else args[0]

    @_handles(Tensor.register_hook, Tensor.register_post_accumulate_grad_hook)
    def _add_hook(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if internals.is_transformed(args[0]):
            return func(*args, **kwargs)
        handle = func(tensor := self._tensor_table.stand_in_for(args[0]), *args[1:], **kwargs)
        if func is Tensor.register_hook:
            self._functions.hook_added(tensor, (*args, *kwargs.values())[1], handle)
        return handle

    @_handles(internals.set_grad_enabled)
    def _set_grad_mode(self, func: Any, args: Args, kwargs: Kwargs) -> None:
        self._functions.grad_mode_set(*args)
        func(*args)

    @_handles(Tensor.pin_memory)
    def _pin(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """Pin a tensor. One that counts as on the GPU already, as the batch does, stays as it is."""
        tensor = self._tensor_table.stand_in_for(args[0])
        stays = may_be_on_host(self._tensor_table.node_of(tensor)) if tensor.is_cuda else tensor.is_pinned()
        return args[0] if stays else self._route(func, (tensor,), {})

    @_handles(*_GETTERS)
    def access(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        name, tensor = target_name(func), args[0]
        if internals.is_transformed(tensor):
            return self._lowering.as_aten_nodes(func, args, {})
        if func.__name__ == "__set__":
            return self._assign(name, func, *args)
        if name == "grad" and not isinstance(tensor, StandIn):
            self._tensor_table.shared_modules.refuse_optimizer(running_objects())
        elif not self._tensor_table.stands_for(tensor):
            if name == "device" and tensor.is_meta:
                return self._tensor_table.device
            if name != "data" or torch.nn.parameter.is_lazy(tensor):
                with internals.dispatch_off():
                    return func(tensor)
        return self._get(name, func, self._tensor_table.stand_in_for(tensor))

    def _get(self, name: str, func: Any, tensor: StandIn) -> Any:
        if name == "data":
            data = self._route(Tensor.detach, (tensor,), {})
            data._changes = None  # autograd does not notice changes that go through it
            return data
        if name in vars(StandIn):
            return getattr(tensor, name)
        computed = tensor.requires_grad and tensor._lifetime.storage.kind == "activation"
        if computed and name in ("grad_fn", "is_leaf") and func(tensor) in (None, True):
            self._engine.require_autograd()
        result = func(tensor)
        if name == "grad_fn" and result is not None:
            self._functions.grad_fn_read()
        if name == "grad" and result is not None and not self._cursor.inside:
            result = self._tensor_table.stand_in_for(result)
            if result._node is None or result._node.args != (tensor._node, "grad"):
                self._results.name(self._recorder.record(func, (tensor,), {}), result._whole_meta, [result])
        return result

    def _assign(self, name: str, func: Any, tensor: Tensor, value: Any) -> None:
        own = self._tensor_table.stand_in_for
        if name == "requires_grad":
            self.mark(Tensor.requires_grad_, (tensor, value), {})
        elif name in ("real", "imag"):
            self._route(Tensor.copy_, (self._route(getattr(torch, name), (tensor,), {}), value), {})
        elif name != "data":
            tensor, value = own(tensor), own(value) if isinstance(value, Tensor) else value
            if name == "grad" and tensor.grad is not value and not self._cursor.inside:
                self._recorder.record(setattr, (tensor, name, value), {})
            func(tensor, value)
        elif torch.nn.parameter.is_lazy(tensor):
            self._weights.materialize(tensor, value)
        elif (target := own(tensor)) is not (source := own(value)):
            self._replace_data(target, source)

    def _replace_data(self, target: StandIn, source: StandIn) -> None:
        node = None if self._cursor.inside else self._recorder.record(assign_data, (target, source), {})
        if target.device != source.device:
            self._move(target, source)
        elif target._layout is not source._layout:
            target._maker.change_layout(target, source._layout)
        old, new = target._lifetime.storage, source._lifetime.storage
        target._lifetime, target._name = source._lifetime, target._name or old.name
        if new.kind == "activation" and old.kind in ("parameter", "buffer"):
            new.kind, new.name = old.kind, old.name
        if node is not None:
            self._results.name(node, target._whole_meta, [target])

    def _move(self, target: StandIn, source: StandIn) -> None:
        """Give a tensor data on another device, as ``Module.to`` does. Its gradient goes with it."""
        if not target.is_leaf:
            raise TraceError("data on another device is assigned to a tensor that autograd has computed; use .to()")
        gradient, target.grad = target.grad, None
        target._maker.change_layout(target, source._layout)
        if isinstance(gradient, StandIn):
            self._replace_data(gradient, self._route(Tensor.to, (gradient, source.device, source.dtype), {}))
            target.grad = gradient
