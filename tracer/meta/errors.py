"""The errors that users see."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class TraceError(Exception):
    """A model could not be traced, or a trace does not hold.

    >>> try:
    ...     trace(nn.Sequential(nn.ReLU(), nn.Linear(8, 3)), spec("batch 5"))
    ... except TraceError as error:
    ...     print(error.partial.graph.find_nodes(op="call_function", target=nn.functional.relu))  # the graph so far
    [relu]

    ``message`` says what went wrong, ``details`` has lines that say where, and ``partial`` is the trace so far.
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.details: list[str] = []
        self.partial: Any = None

    def __str__(self) -> str:
        return "\n  ".join([self.message, *self.details])

    def __reduce__(self) -> tuple[Any, ...]:
        # The partial trace holds the model, which need not be picklable.
        return type(self), (self.message,), {"details": self.details}


class ShapeError(TraceError, RuntimeError):
    """The model is wrong for these inputs: real PyTorch would refuse them too.

    >>> try:
    ...     trace(nn.Linear(8, 3), spec("batch 5"))
    ... except ShapeError as error:
    ...     print(error.message)
    linear needs 8 input features, got 5
    """

    torchs_text: Callable[[ShapeError], str | None] | None = None  # for a model that catches this, and reads it

    def __str__(self) -> str:
        return (self.torchs_text and self.torchs_text(self)) or super().__str__()

    @property
    def args(self) -> tuple[Any, ...]:  # type: ignore[override]
        return ((self.torchs_text and self.torchs_text(self)) or self.message,)


class ModelRaised(TraceError):
    """The model's own code raised an exception. Users see it as a plain ``TraceError``."""


ModelRaised.__name__ = "TraceError"


class GuardError(TraceError):
    """Sizes or values break a condition under which the trace holds.

    >>> try:
    ...     trace(lambda x: x.view(-1, 16), spec("h=64")).at(h=100)
    ... except GuardError as error:
    ...     print(error.message)
    h=100 breaks h % 16 == 0; the nearest that work are h=96 and h=112
    """


class DataDependentError(TraceError):
    """The model needs a tensor's value, and nothing says what it is.

    >>> try:
    ...     trace(lambda x: x if x.sum() > 0 else -x, spec("n"))
    ... except DataDependentError as error:
    ...     print(error.message)
    the model needs the value of a tensor that depends on input 'x', which has no data
    """

    assume: tuple[str, str] | None = None  # a key and an answer for ``assume=`` that would let the trace go on
