"""Wrap the ``forward`` of each copied module, to track the module stack and to handle leaves and patched classes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from shapetrace.capture.calls.fixes import fix_for_state
from shapetrace.capture.calls.patched import PatchedCalls
from shapetrace.capture.cursor import Cursor, ModuleScope, origin_of
from shapetrace.capture.graph.tensor_table import TensorTable
from shapetrace.capture.graph.weights import Weights
from shapetrace.capture.model.hooks import Hooks, WatchedTable
from shapetrace.capture.model.leaves import Leaves
from shapetrace.capture.regions import CompiledRegions
from shapetrace.compat import modules
from shapetrace.meta.notes import note
from shapetrace.meta.registry import Rule
from shapetrace.record.recording import StorageKind


class ModulePreparer:
    """Prepares each module's copy to be traced."""

    def __init__(
        self,
        cursor: Cursor,
        tensor_table: TensorTable,
        weights: Weights,
        leaves: Leaves,
        opaque: PatchedCalls,
        regions: CompiledRegions,
        hooks: Hooks,
    ) -> None:
        self._weights, self._regions = weights, regions
        self._cursor, self._tensor_table, self._leaves = cursor, tensor_table, leaves
        self._opaque, self._hooks = opaque, hooks
        self._kinds: dict[type, tuple[Rule | None, str | None, bool]] = {}
        self._attribute_cache: dict[str, Any] = {}
        self.classes: dict[str, str] = {}
        self.pairs: list[tuple[nn.Module, nn.Module, str]] = []  # each module, its copy and its path
        self.paths: dict[int, str] = {}  # the path of each module, by id; only a tracer's overrides need it
        self._names: dict[int, str] = {}
        self.names_matter = any((hooks.path_of_module, hooks.call_module, hooks.getattr, hooks.create_arg))

    def name(self, module: nn.Module, path: str) -> str:
        self.paths[id(module)] = path
        hook = self._hooks.path_of_module
        self._names[id(module)] = name = hook(module) if hook and path else path
        return name

    def prepare(self, original: nn.Module, copy: nn.Module, path: str, copy_of: Callable[[Any], Any]) -> None:
        cls, hooks = type(original), self._hooks
        self.classes.setdefault(path, cls.__name__)
        if copy is original and isinstance(copy, torch.jit.ScriptModule):  # its weights are in C++
            for name, weight in original.state_dict(keep_vars=True).items():
                kind: StorageKind = (
                    "parameter" if isinstance(weight, nn.Parameter) or weight.requires_grad else "buffer"
                )
                self._tensor_table.keep_alive(
                    weight, self._weights.add_registered(weight, f"{path}.{name}" if path else name, kind)
                )
            return
        self.pairs.append((original, copy, path))
        self._opaque.originals[id(copy)] = original
        rule, wrapped, lazy = self._kinds.get(cls) or self._kind(cls)
        state = copy.__dict__
        if type(state.get(modules.DEVICE)) is torch.device:
            state[modules.DEVICE] = self._tensor_table.device
        for name in modules.CALLS:
            if type(state.get(name)) is ModuleScope:  # of an outer trace
                state[name] = copy_of(state[name].__wrapped__)
        if isinstance(copy, nn.RNNBase):
            state["flatten_parameters"] = lambda: None  # it moves the weights' memory, for cuDNN
            state["check_forward_args"] = partial(_check_unless_packed, copy.check_forward_args)
        if wrapped is not None:
            state["forward"] = self._regions.wrapped_like(vars(original).get("forward"), getattr(copy, wrapped))
            if isinstance(copy, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
                note(
                    f"{cls.__name__} is looked through: its buckets, replicas and traffic are left out. "
                    'To count them, trace the plain model with mesh={"ddp": ...}.'
                )
        # A lazy module initialises itself on its first real call, so the graph must hold that call.
        lazy = lazy and copy.has_uninitialized_params()  # type: ignore[operator]
        if rule is not None:
            state.update(dict.fromkeys(modules.CALLS, partial(self._call_patched, rule, original, copy, path)))
        elif lazy or (path and hooks.is_leaf_module and not hooks.call_module and hooks.is_leaf_module(original, path)):
            for name in modules.CALLS:
                state[name] = partial(self._leaves.call, getattr(copy, name), original, path)
        if hooks.getattr is not None:
            for table in modules.TABLES:
                state[table] = WatchedTable(state[table], vars(original)[table], self._get_attribute)
        if path:
            entry, call = (path, cls), modules.CALL
            state["forward"] = ModuleScope(self._cursor, entry, copy.forward)
            if hooks.call_module is not None:
                state[call] = partial(self._call_hook, original, getattr(copy, call))
            if call in state or state[modules.FORWARD_HOOKS] or state[modules.FORWARD_PRE_HOOKS]:
                state[call] = ModuleScope(self._cursor, entry, getattr(copy, call))
        if (compiled := vars(original).get(modules.COMPILED_CALL, state.get(modules.COMPILED_CALL))) is not None:
            state[modules.COMPILED_CALL] = self._regions.wrapped_like(compiled, getattr(copy, modules.CALL))

    def release(self) -> None:
        """Break the cycle between each copy and its ``forward``, so that the copy goes without a collection."""
        for _, copy, _ in self.pairs:
            scope = vars(copy).get("forward")
            is_ours = type(scope) is ModuleScope and scope.cursor is self._cursor
            if is_ours and getattr(scope.__wrapped__, "__func__", None) is type(copy).forward:  # type: ignore[union-attr]
                del vars(copy)["forward"]
        self.pairs.clear()

    def _kind(self, cls: type) -> tuple[Rule | None, str | None, bool]:
        rule = None
        for base in cls.__mro__:
            rule = self._opaque.rules[base]
            if rule is not None or "forward" in vars(base):
                break
        self._kinds[cls] = rule, modules.wrapped_attribute(cls), issubclass(cls, nn.modules.lazy.LazyModuleMixin)
        return self._kinds[cls]

    # ---- A tracer's hooks

    def _call_hook(self, original: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        assert self._hooks.call_module is not None
        return self._hooks.call_module(original, forward, args, kwargs)

    def call_module(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Implement a tracer's default ``call_module``."""
        path, is_leaf = self._names[id(module)], self._hooks.is_leaf_module
        if is_leaf and is_leaf(module, path) and self._kinds[type(module)][0] is None:
            return self._leaves.call(forward, module, path, *args, **kwargs)
        return forward(*args, **kwargs)

    def _get_attribute(self, name: str, value: Any) -> Any:
        assert self._hooks.getattr is not None
        return self._hooks.getattr(name, value, self._attribute_cache)

    # ---- Patched classes

    def _call_patched(
        self, rule: Rule, original: nn.Module, copy: nn.Module, path: str, /, *args: Any, **kwargs: Any
    ) -> Any:
        def record() -> fx.Node:
            return self._leaves.module_node(original, path, args, kwargs)

        return self._opaque.call_module(original, copy, rule, args, kwargs, record)


def _check_unless_packed(check: Any, input: torch.Tensor, hidden: Any, batch_sizes: Any) -> None:
    """Check an RNN's arguments unless they are packed.

    That check reads a tensor's value, and the op's rule does it too.
    """
    if batch_sizes is None:
        try:
            check(input, hidden, None)
        except RuntimeError as error:
            fix = fix_for_state(check.__self__, input, hidden)
            origin_of(error).fix = lambda: fix
            raise
