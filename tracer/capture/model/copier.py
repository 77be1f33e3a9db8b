"""Make the copy of the model that a run calls, with a stand-in for each tensor."""

from __future__ import annotations

from collections.abc import Callable, Container
from operator import is_
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from shapetrace.capture.graph.inputs import Inputs
from shapetrace.capture.graph.tensor_table import TensorTable
from shapetrace.capture.graph.weights import Weights
from shapetrace.capture.model.optimizers import Optimizers
from shapetrace.capture.model.preparer import ModulePreparer
from shapetrace.capture.objects.iterators import is_builtin_iterator
from shapetrace.capture.objects.places import places_in, reached
from shapetrace.capture.objects.reach import Reach
from shapetrace.capture.protection import NeedsOriginals, Protection
from shapetrace.compat.modules import PARAMETERS
from shapetrace.compat.optimizers import gradient_hooks
from shapetrace.meta import CPU
from shapetrace.record.copying import LASTING, is_leaf, walk
from shapetrace.record.model_copy import ModelCopier
from shapetrace.record.recording import StorageKind


class _Home(NamedTuple):
    """Where a weight is registered."""

    module: nn.Module
    name: str


class StandInCopier(ModelCopier):
    """Puts a stand-in in place of each tensor, and prepares each module and optimizer to be traced."""

    def __init__(
        self,
        tensor_table: TensorTable,
        inputs: Inputs,
        weights: Weights,
        preparer: ModulePreparer,
        optimizers: Optimizers,
        protection: Protection,
        on_mesh: bool,
        on_host: Container[int],
    ) -> None:
        super().__init__()
        self._inputs, self._weights = inputs, weights
        self._tensor_table, self._preparer = tensor_table, preparer
        self.optimizers, self._rng = optimizers, protection.rng
        self.originals, self._saved = protection.originals, protection.objects
        self._twins = protection.twins
        self._shared: list[Any] = []
        self._of_model: set[int] | None = None  # the ids of what was copied before the inputs
        # On a mesh, modules are prepared after sharding. Until then this maps the id of each copy to its original.
        self._late: dict[int, nn.Module] | None = {} if on_mesh else None
        self.models: list[tuple[nn.Module, str]] = []  # on a mesh, the outermost copies, with their paths
        self._in_inputs = False
        self._classes: set[type] = set()
        self.copies = tensor_table.shared_modules.copies
        self._on_host = on_host  # the ids of the user's tensors that stay in host memory
        if not on_host:
            self.weight = weights.add_registered  # type: ignore[method-assign]  # saves a call for each weight
        self.module_path = preparer.name if preparer.names_matter else None

    def copy_input(self, value: Any, path: str) -> Any:
        self._in_inputs = True
        if self._of_model is None:
            self._of_model = set(self.copies)
        return self.copy(value, path)

    def weight(self, tensor: torch.Tensor, path: str, kind: StorageKind) -> Any:
        if id(tensor) in self._on_host and self._tensor_table.find(tensor) is None:
            return self._weights.add(tensor, path, kind, CPU)
        return self._weights.add_registered(tensor, path, kind)

    def other_leaf(self, value: Any, path: str) -> Any:
        if id(value) in self._on_host:
            return self.weight(value, path, "parameter" if isinstance(value, nn.Parameter) else "constant")
        if self.trainers and (scalar := self.optimizers.host.copy_of(value)) is not None:
            self.copies[id(value)] = scalar
            return scalar
        if self._in_inputs and not self.trainers:
            return self._inputs.add(value, path)
        return self._weights.add_attribute(value, path, in_module=bool(self.depth) and not self.trainers)

    def module_copied(self, original: nn.Module, copy: nn.Module, path: str) -> None:
        if type(original) not in self._classes:
            self._classes.add(type(original))
            self._rng.held(type(original))
        if self._late is None:
            self._preparer.prepare(original, copy, path, self.copy)
            return
        self._late[id(copy)] = original
        if self.depth == 1 and not any(path.startswith(f"{at}.") or not at for _, at in self.models):
            self.models.append((copy, path))

    def prepare_late(self, model: nn.Module, path: str) -> None:
        """Prepare a model's modules after sharding, which adds hooks and modules."""
        for at, module in model.named_modules(prefix=path):
            self._preparer.prepare((self._late or {}).get(id(module), module), module, at, self.copy)
            self.copies[id(module)] = module

    def trainer_copied(self, copy: Any) -> None:
        if isinstance(copy, torch.optim.Optimizer):
            self.optimizers.prepare(copy)

    def copy_other(self, value: Any, path: str) -> Any:
        return super().copy_other(self._twins.of(value) if is_builtin_iterator(value) else value, path)

    def shared(self, value: Any) -> None:
        self._rng.held(value)
        if type(value) is not FunctionType:  # a function is searched as its copy
            self._shared.append(value)

    def changing(self, original: Any) -> None:
        self._saved.add(original)

    def reach(self, *callbacks: Any) -> Reach:
        """Find what the copy's code, and the callbacks', can reach that is not a part of the copy."""
        # An input is the call's own data, even where the code has another name for it.
        inputs = self.copies.keys() - (self.copies if self._of_model is None else self._of_model)
        functions = [each for each in self.copies.values() if type(each) is FunctionType]
        roots = (*callbacks, *functions, *self._shared, *set(map(type, self.copies.values())))
        while True:
            reach = Reach(roots, self.copies, self.packages)
            data = [key for key, each in reach.also_copied.items() if key in inputs and _holds_tensors(each)]
            if not data:
                break
            for key in data:
                del self.copies[key]
        by_id = (
            {id(each): each for each, _, _ in self._preparer.pairs if id(each) in reach.numbers}
            if reach.numbers
            else {}
        )
        if (by_id | reach.also_copied).keys() - self.originals.keys():
            raise NeedsOriginals(by_id | reach.also_copied)
        return reach

    def copy_gradient_hooks(self) -> None:
        """Copy the hooks on the user's tensors, such as one that steps a weight as soon as its gradient is whole."""
        self._in_inputs = False
        for real, tensor in self._tensor_table.pairs():
            before, after = gradient_hooks(real) if tensor.requires_grad else (None, None)
            for hook in list(before.values()) if before else ():
                tensor.register_hook(self.copy(hook))
            for hook in list(after.values()) if after else ():
                tensor.register_post_accumulate_grad_hook(self.copy(hook))

    def detach_weights(self, model: Any, homes: dict[int, tuple[nn.Module, str]]) -> Callable[[], None]:
        """Take the weights out of the step's own variables and lists, before sharding replaces them.

        ``homes`` has the module and the name of each, by its id. The returned function puts the new weights in.
        """

        def home(value: Any) -> Any:
            if type(value) is tuple:
                return value if all(map(is_, items := tuple(map(home, value)), value)) else items
            found = isinstance(value, torch.Tensor) and homes.get(id(value), homes.get(id(find(value))))
            return _Home(*found) if found else value

        def weight(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(weight, value))
            return getattr(*value) if type(value) is _Home else value

        find = self._tensor_table.find
        # Of every module, since a tied weight has several holders and one home.
        tables = {id(vars(module)[PARAMETERS]) for each, _ in self.models for module in each.modules()}
        emptied = [
            place._replace(value=marked)
            for place in places_in(reached([model], self.packages))
            if id(place.holder) not in tables and (marked := home(place.value)) is not place.value
        ]
        for place in emptied:
            if place.variable is not None:  # the user's containers are saved already
                self._saved.add_variable(place.variable)
            place.put(None)

        def attach() -> None:
            for place in emptied:
                place.put(weight(place.value))

        return attach

    def release(self) -> None:
        """Drop the references to copied containers, so that each is freed with its tensors when the model drops it."""
        for key in [key for key, copy in self.copies.items() if not isinstance(copy, LASTING)]:
            del self.copies[key]
        self._inputs.release()


def _holds_tensors(value: Any) -> bool:
    return any(is_leaf(each) for _, each in walk(value))
