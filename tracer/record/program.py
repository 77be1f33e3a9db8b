"""Define ``Program``: what it takes, beyond the ``Recording``, to run a traced graph or a part of it.

It refers to the model's own tensors and modules, so a trace that is loaded from a dump has none.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from shapetrace.dims import Condition
from shapetrace.meta import Real
from shapetrace.record.arithmetic import Axes
from shapetrace.record.recording import Modes, Place, Recording, Source, Symbol
from shapetrace.record.replay import Lineage, Plan


@dataclass(frozen=True)
class Slot:
    """A placeholder in a nested structure, for the graph's result at ``index`` or for the input at ``path``."""

    index: int | None = None
    path: str | None = None
    cls: type | None = None  # a user's tensor subclass


class ChangedBuffer(NamedTuple):
    """A buffer to which the model assigned a new tensor."""

    owner: nn.Module
    path: str  # of the owner
    name: str
    value: Slot


@dataclass
class Interface:
    """How the model was called, and what it gave back. A ``Slot`` stands for each tensor."""

    signature: inspect.Signature | None  # None where the arguments do not bind to one
    positional: int  # how many of the arguments were positional
    arguments: dict[str, Any]
    subclassed: frozenset[str] = frozenset()  # the paths of the inputs that were of a user's tensor subclass
    results: list[Any] = field(default_factory=list)  # the graph's nodes for all that leaves the model
    output: Any = None
    changed_inputs: dict[str, Any] = field(default_factory=dict)  # by path: the new state of an input object
    changed_buffers: list[ChangedBuffer] = field(default_factory=list)


def positional_names(signature: inspect.Signature | None, count: int, keywords: Mapping[str, Any]) -> list[str]:
    """Return a name for each positional argument of a call."""
    names: list[str] = []
    for parameter in signature.parameters.values() if signature else ():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += (f"{parameter.name}_{index}" for index in range(count - len(names)))
        elif parameter.kind < parameter.VAR_POSITIONAL:
            names.append(parameter.name)
    names += (f"input_{index}" for index in range(len(names), count))
    return [name + "_" * (name in keywords) for name in names[:count]]


@dataclass
class Expectation:
    """A runtime check: once node ``after`` has run, ``subject`` (a node, a condition or a ``Real``) must equal
    ``value``.
    """

    after: fx.Node
    subject: fx.Node | Condition | Real
    value: Any
    text: str
    place: Place
    plan: Plan | None = None  # where sizes alone decide a tensor's value


class Definition(NamedTuple):
    """Where a data-dependent symbol comes from: an axis or an element of ``node``, when the graph had ``until``
    nodes.
    """

    node: fx.Node
    until: int
    at: int | tuple[int, ...]
    place: Place
    plan: Plan | None  # where sizes alone decide it

    def take(self, tensor: torch.Tensor) -> Any:
        if isinstance(self.at, int):
            return tensor.shape[self.at]
        return (tensor[self.at] if self.at else tensor).item()


@dataclass
class Applied:
    """One call of an ``autograd.Function``, by its range of nodes."""

    inputs: list[fx.Node]  # the tensors among its arguments
    modes: Modes
    source: Source | None
    function: type[torch.autograd.Function] | None
    args: tuple[Any, ...] | None = None  # None where no graph can hold them
    trains: bool = False  # whether an input needed a gradient
    start: int = 0
    end: int = 0
    outputs: dict[fx.Node, int] = field(default_factory=dict)


@dataclass(eq=False)
class Hooked:
    """A hook that the model registered on a tensor."""

    node: fx.Node
    source: Source | None
    hook: Callable[..., Any] | None = None  # None where it holds something that only the trace has


class Amended(NamedTuple):
    """A node whose value ``Trace.module`` replaces by ``function(value, *args)``."""

    node: fx.Node
    function: Callable[..., Any]
    args: tuple[Any, ...]


class Lost(NamedTuple):
    """Something that changes the model's gradients, and that ``Trace.module`` cannot repeat."""

    what: str
    source: Source | None


@dataclass
class Program:
    """The plans and checks that ``at`` and ``module`` need. A loaded trace has none."""

    interface: Interface
    lineage: Lineage
    symbols: dict[str, Symbol]  # with those of floats that were read from tensors
    axes: Axes
    definitions: dict[str, Definition]
    expectations: list[Expectation]
    applied: list[Applied]
    hooked: list[Hooked]
    amended: list[Amended]
    lost: list[Lost]
    named: dict[str, torch.Tensor | nn.Module]  # what each get_attr and call_module node names
    grad: bool  # the grad mode of the caller
    uses_autograd: bool  # whether the model's own code does
    training: bool
    laid_out: frozenset[str] = frozenset()  # the inputs whose strides the model's Python has seen
    originals: Mapping[int, Any] = field(
        default_factory=dict
    )  # by id: the objects that ran as themselves, not as copies
    not_runnable: str | None = None  # why the graph cannot stand for the model
    # Traces the forward pass again, with this example data for the inputs at these paths.
    with_data: Callable[[Mapping[str, torch.Tensor]], tuple[Recording, Program]] | None = None
    recheck: Callable[[Mapping[str, Any]], None] | None = None  # raises ``GuardError`` at sizes that no guard covers
