"""How a rule asks the running trace about sizes. With plain ints, most of this needs no trace."""

from __future__ import annotations

import threading
from typing import Any, Protocol

import torch

from shapetrace.dims import Condition, Dim, Facts
from shapetrace.meta.errors import TraceError
from shapetrace.meta.tensor import CPU, CUDA, TensorMeta, as_dim


class Oracle(Protocol):
    """The running trace, as a rule sees it."""

    facts: Facts
    device: torch.device
    written: list[TensorMeta]

    def require(self, condition: Any, message: str, values: tuple[Any, ...], unless: Any = False) -> bool: ...
    def decide(self, condition: Condition, default: bool | None = None) -> bool: ...
    def peek(self, condition: Condition) -> bool | None: ...
    def pin(self, dim: Dim) -> int: ...
    def pin_real(self, real: Any) -> Any: ...
    def describe(self, value: Any) -> str: ...
    def new_size(self, origin: str, lower: int | None, upper: Dim | None) -> Dim: ...
    def size(self, dim: Any) -> Any: ...


class _Active(threading.local):
    """The trace that runs in this thread."""

    oracle: Oracle | None = None


active = _Active()


def oracle() -> Oracle:
    if active.oracle is None:
        raise TraceError("a symbolic size has no value outside a trace; give sizes with Trace.at")
    return active.oracle


def known(condition: bool | Condition) -> bool:
    """Whether the condition is proved. It leaves no guard, so ask this for layouts and fast paths."""
    if isinstance(condition, bool):
        return condition
    return active.oracle is not None and active.oracle.facts.prove(condition) is True


def decide(condition: bool | Condition, default: bool | None = None) -> bool:
    """Answer by proof, or else by the example sizes, with a guard.

    ``default`` is assumed of a size that data decides, when there is no data.
    """
    return condition if isinstance(condition, bool) else oracle().decide(condition, default)


def pin(dim: Dim) -> int:
    """The example value, with a guard that fixes it. The last resort, for a size that sets a rank or a count."""
    return dim if isinstance(dim, int) else oracle().pin(dim)


def simplify(dim: Dim) -> Dim:
    """The formula under the guards so far. The tracer does this to a rule's result."""
    return dim if type(dim) is int or active.oracle is None else active.oracle.facts.simplify(dim)


def data_size(upper: Dim | None, lower: int = 0) -> Dim:
    """Make a symbol for a size that data decides. It must be a whole axis of one of the rule's results."""
    upper = None if upper is None else as_dim(upper)  # a user's rule has ``SymInt``s
    return lower if upper == lower else oracle().new_size("data", lower, upper)


def library_size() -> Dim:
    """A new symbol for a size that only a library such as cuDNN knows."""
    return oracle().new_size("library", 0, None)


def mutates(tensor: TensorMeta) -> TensorMeta:
    """Say that the call writes to this argument's memory, and give the argument back.

    A rule that writes to an argument and returns a view of it changes that tensor's own layout, as ``t_`` does.
    """
    if active.oracle is not None:
        active.oracle.written.append(tensor)
    return tensor


def resolve_device(device: Any) -> torch.device:
    """The device that a ``device=`` argument names. ``meta`` stands for the traced device."""
    if isinstance(device, int):
        return CUDA
    kind = torch.device(device).type
    if kind == "meta":
        return CPU if active.oracle is None else active.oracle.device
    if kind not in ("cpu", "cuda"):
        raise TraceError(f"only cpu and cuda tensors can be traced, got {kind}")
    return CPU if kind == "cpu" else CUDA


def meta_of(tensor: torch.Tensor) -> TensorMeta:
    """For lowerings: the metadata of a stand-in."""
    return tensor._meta  # type: ignore[attr-defined]


def as_size(dim: Dim) -> Any:
    """For lowerings: a formula as the ``SymInt`` that torch's functions accept."""
    return dim if type(dim) is int else oracle().size(dim)


def copied_only_if(made: Dim, copy: Any, original: Any) -> None:
    """For lowerings: say that torch makes this copy where ``made`` is 1, and takes a view where it is 0."""
    copy._lifetime.storage.spared = (made, original._lifetime.storage)
