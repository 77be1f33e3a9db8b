"""Intercept every torch call that the model makes, and send it to the code that handles it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cached_property
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shapetrace.capture.calls.aten import AtenLevel
from shapetrace.capture.calls.cache import CallCache, CallResult
from shapetrace.capture.calls.direct import ONE_KERNEL
from shapetrace.capture.calls.engine import Args, Engine, Kwargs
from shapetrace.capture.calls.explain import explain_call
from shapetrace.capture.calls.functions import CustomFunctions
from shapetrace.capture.calls.host import HostScalars
from shapetrace.capture.calls.lowering import Lowering
from shapetrace.capture.calls.patched import PatchedCalls
from shapetrace.capture.calls.positions import LOOKUPS, require_rows
from shapetrace.capture.calls.specials import SPECIALS, Specials
from shapetrace.capture.calls.wrapped import Wrapped, holds_wrapper
from shapetrace.capture.cursor import Cursor
from shapetrace.capture.regions import CompiledRegions
from shapetrace.capture.sizes.numbers import is_of_numpy, plain
from shapetrace.capture.tensors.layouts import META
from shapetrace.capture.tensors.queries import QUERIES, names
from shapetrace.capture.tensors.standin import StandIn, has_own_behaviour
from shapetrace.capture.values.evaluator import ValueEvaluator, ValueNeeded
from shapetrace.compat import internals
from shapetrace.compat.wrappers import is_wrapper_class
from shapetrace.dims import FormulaTooLarge
from shapetrace.meta import CUDA, TraceError, map_leaves
from shapetrace.meta.context import active
from shapetrace.meta.registry import Rule
from shapetrace.record.copying import is_array
from shapetrace.record.modes import PLAIN_MODES, current_modes
from shapetrace.record.recording import Modes

_ATTENTION = torch.nn.functional.scaled_dot_product_attention
_ONE_HOT = torch.nn.functional.one_hot
_SPLITS = (torch.split, torch.Tensor.split)
_READS = {
    "aten._local_scalar_dense.default": "item",
    "aten.item.default": "item",
    "aten.is_nonzero.default": "__bool__",
}
_COMPARISONS = {"aten.equal.default": torch.equal, "aten.allclose.default": torch.allclose}
_SET = "set_ is traced only as tensor.set_(other), for two tensors of one dtype that autograd does not follow"
_TAKES_NUMBERS_FIRST = {getattr(torch, name) for name in "arange zeros ones empty full eye rand randn".split()}  # noqa: SIM905


class Router(TorchFunctionMode):
    """Receives each call, as function mode, dispatch mode and ``Owner`` of the stand-ins, and dispatches it."""

    def __init__(
        self,
        cursor: Cursor,
        regions: CompiledRegions,
        call_cache: CallCache,
        evaluator: ValueEvaluator,
        lowering: Lowering,
        functions: CustomFunctions,
        aten: AtenLevel,
        opaque: PatchedCalls,
        engine: Engine,
        specials: Callable[[], Specials],
        between_ranks: Callable[[Any, Args, Kwargs], Any] | None,
    ) -> None:
        """``specials`` are built later, as they make calls. On a mesh, ``between_ranks`` answers the collectives."""
        self._get_specials, self._between_ranks, self._regions = specials, between_ranks, regions
        self._cursor, self._call_cache, self._evaluator, self._lowering = cursor, call_cache, evaluator, lowering
        self._functions, self.aten, self._opaque, self._engine = functions, aten, opaque, engine
        self._size_env, self._tensor_table = call_cache.size_env, call_cache.tensor_table
        self._lock = threading.RLock()  # the model may hand tensors to threads of its own
        self._arrays = evaluator.arrays
        self.host = HostScalars()
        self._wrapped: Wrapped | None = None
        self.dispatch_mode = internals.DispatchMode(self._dispatch)

    @cached_property
    def _specials(self) -> Specials:
        return self._get_specials()

    def expect_wrappers(self, seen: Callable[[Any], None] | None = None) -> None:
        """Start checking for wrapper subclasses. That slows every call, so it is off until a model has one."""
        self._wrapped = Wrapped(self._cursor, self._size_env, self._tensor_table, self._lowering, seen)
        self.dispatch_mode.lets_pass = is_wrapper_class

    # ---- Torch's functions

    @internals.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs, cursor = kwargs or {}, self._cursor
        try:
            if types and (result := self._offer_to_subclasses(func, types, args, kwargs)) is not NotImplemented:
                return result
            wraps = self._wrapped is not None and (holds_wrapper(args) or holds_wrapper(kwargs.values()))
            if wraps and self._wrapped and (result := self._wrapped.call(func, args, kwargs)) is not NotImplemented:
                return result
            if cursor.phase == "optimizer" and (result := self.host.call(func, args, kwargs)) is not NotImplemented:
                return result
            special = SPECIALS.get(func)
            if special is not None:
                return special.handler(self._specials[special.group], func, args, kwargs)
            rule = self._call_cache.rules[func]
            if rule is not None and rule.opaque:
                with self._lock:
                    if (result := self._opaque.call_function(func, rule, func, args, kwargs)) is not NotImplemented:
                        return result
            if cursor.inside:
                if cursor.phase == "optimizer" and func in ONE_KERNEL and not torch.is_grad_enabled():
                    return self.aten.call_one_kernel(func, args, kwargs, self._lowering.descend)
                return self._lowering.descend(func, args, kwargs)
            with self._lock:
                if self._functions.open or not internals.forward_grad_enabled():
                    return self._functions.call(self.call, func, args, kwargs)
                return self.call(func, args, kwargs)
        except TraceError as error:
            if not cursor.inside:
                cursor.ending(error)
            raise
        except FormulaTooLarge as error:
            raise cursor.ending(TraceError(str(error))) from None

    def route(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """Make an ordinary call on the model's behalf."""
        return self._lowering.descend(func, args, kwargs) if self._cursor.inside else self.call(func, args, kwargs)

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """Compute the outputs of a call that the model made, and record its node."""
        call_cache, lowering = self._call_cache, self._lowering
        rule = call_cache.rules[func]
        if rule is None or rule.opaque:  # an opaque rule has already declined the call
            rule = None
            if type(func) is FunctionType and lowering.can_enter(func):
                return lowering.enter(func, args, kwargs)
            if getattr(func, "__name__", "") in ("__get__", "__set__"):
                return self._specials.attributes.access(func, args, kwargs)
        if internals.transforms_active():
            return lowering.as_aten_nodes(func, args, kwargs)
        if self._size_env.refused is not None:
            self._size_env.keep_refusal()
        modes = current_modes() if internals.any_autocast() else PLAIN_MODES[torch.is_grad_enabled()]
        key: list[Any] = [func, modes, internals.settings() if func is _ATTENTION else torch.get_default_dtype()]
        tensors: list[StandIn] = []
        call_cache.scan(args, key, tensors)
        if kwargs:
            key += kwargs
            call_cache.scan(kwargs.values(), key, tensors)
        answer = call_cache.memo.get(memo_key := tuple(key))
        try:
            if answer is None or (func in LOOKUPS and (len(tensors) > 1 or func is _ONE_HOT)):
                answer = self._ask(func, rule, args, kwargs, modes, memo_key)
            if answer is not None and self._arrays:
                self._arrays.check(storages := [each._lifetime.storage for each in tensors])
                result = self._engine.call(answer, func, args, kwargs, tensors)
                self._arrays.follow(storages)
                return result
            if answer is not None:
                return self._engine.call(answer, func, args, kwargs, tensors)
        except ValueNeeded as needed:
            return self._with_value(func, args, kwargs, tensors, needed)
        except TraceError as error:
            raise explain_call(self._cursor, call_cache, error, func, args, kwargs) from error.__cause__
        return lowering.enter(func, args, kwargs)

    def _ask(
        self, func: Any, rule: Rule | None, args: Args, kwargs: Kwargs, modes: Modes, key: Any
    ) -> CallResult | None:
        call_cache = self._call_cache
        with self._cursor.at(target=func):
            if func in LOOKUPS:
                require_rows(self._tensor_table, func, args, kwargs)
            elif func in _SPLITS and len(args) > 1 and is_of_numpy(args[1]) and not is_array(args[1]):
                raise TypeError("split takes an int or a list of ints, and not one of NumPy's; use int(...)")
            answer = call_cache.memo.get(key) or self._engine.ask(call_cache.query(func, args, kwargs, modes), rule)
        if answer is not None and not answer.new_sizes:
            call_cache.memo[key] = answer
        return answer

    def _with_value(self, func: Any, args: Args, kwargs: Kwargs, tensors: list[StandIn], needed: ValueNeeded) -> Any:
        """Retry a call that needs the value of one of its tensors, as ``torch.arange(tensor)`` does."""
        position = needed.position
        if position is None:
            position = next((index for index, tensor in enumerate(tensors) if tensor is needed.tensor), None)
        source = None if position is None or (position == 0 and func not in _TAKES_NUMBERS_FIRST) else tensors[position]
        with self._cursor.at(target=func):
            if source is not None and source.dtype is not torch.bool and source._meta.numel() == 1:
                number = source.item()

                def put(leaf: Any) -> Any:
                    return (
                        number
                        if isinstance(leaf, torch.Tensor) and self._tensor_table.stand_in_for(leaf) is source
                        else leaf
                    )

                try:
                    return self.call(func, *map_leaves(put, (args, kwargs)))
                except TypeError:
                    pass
            result = self._lowering.lowered(func, args, kwargs)  # out here, a lowering may read values
            return self._lowering.as_aten_nodes(func, args, kwargs) if result is NotImplemented else result

    def _offer_to_subclasses(self, func: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
        """Call a subclass's own ``__torch_function__``.

        A mode runs before it, but the model depends on what it does.
        """
        for cls in types:
            if cls is not StandIn and has_own_behaviour(cls) and internals.subclasses_on():
                if self._wrapped is not None:
                    args = map_leaves(self._tensor_table.in_trace, args) if is_wrapper_class(cls) else args
                result = self._lowering.watched(cls, cls.__torch_function__, (func, types, args, kwargs), {})
                if result is not NotImplemented:
                    return result
        return NotImplemented

    # ---- ATen's ops

    def _dispatch(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        name = names[op]
        if name in QUERIES:
            return QUERIES[name](*args, **kwargs)
        tensor_table = self._tensor_table
        with internals.functions_off():
            if name in _READS:
                return plain(self.read(tensor_table.stand_in_for(args[0]), _READS[name], (), {}))
            if name in _COMPARISONS:
                return self._specials.queries.compare(_COMPARISONS[name], args, kwargs)
            if name.startswith(("profiler.", "aten.promote_types.")):
                return op(*args, **kwargs)
            if name.startswith("aten.set_."):
                raise self._cursor.ending(TraceError(_SET))
            if name == "aten.lift_fresh.default":
                if isinstance(args[0], StandIn):
                    return args[0]
                return self._lift(args[0])
            elif name == "aten.detach.default" and self._cursor.inside:
                return tensor_table.stand_in_for(
                    args[0]
                )._alias()  # autograd detaches all the time, and no graph needs to show it
            elif name == "aten.detach.default":
                self._functions.detached_by_torch()
            elif self._between_ranks is not None and not name.startswith("aten."):
                result = self._between_ranks(op, args, kwargs)
                if result is not NotImplemented:
                    return result
            if kwargs.get("device") == META:
                kwargs = {**kwargs, "device": CUDA}
            return self.aten.call(op, args, kwargs, self.dispatch_mode)

    def _lift(self, real: torch.Tensor) -> Any:
        """Return the stand-in for a tensor that torch has just made from Python numbers or a NumPy array."""
        with internals.real_torch():
            values = real if real.untyped_storage().resizable() else real.clone()
        literal = self._tensor_table.add_constant(values, literal=True)
        tensor = self.aten.call(torch.ops.aten.clone.default, (literal,), {}, self.dispatch_mode)
        if values is not real:
            self._arrays.borrow(tensor, real, values)
        return tensor

    # ---- As the owner of the stand-ins

    @internals.never_compiled
    def read(self, tensor: StandIn, name: str, args: Args, kwargs: Kwargs) -> Any:
        with self._lock:
            if self._arrays:
                self._arrays.check([tensor._lifetime.storage])
            self._regions.value_read()
            return self._evaluator.read(tensor, name, args, kwargs)

    def as_text(self, tensor: StandIn, spec: str) -> str:
        return self._evaluator.as_text(tensor, spec)

    def dispatch_unseen(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        outer, active.oracle = active.oracle, self._size_env
        try:
            with self._lock:
                return self._dispatch(op, args, kwargs)
        finally:
            active.oracle = outer
