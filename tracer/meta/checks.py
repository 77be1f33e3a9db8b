"""The checks that rules start with. Each refuses at the example sizes, and leaves a guard for other sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from shapetrace.dims import Condition, Dim, any_of, eq
from shapetrace.meta.context import active, decide, known, oracle, pin, simplify
from shapetrace.meta.errors import ShapeError
from shapetrace.meta.tensor import Shape, TensorMeta, as_dim


def refuse(message: str, *values: Any) -> NoReturn:
    """Raise the ``ShapeError``. The tracer puts the op's name first: ``refuse("needs {} features, got {}", a, b)``."""
    describe = str if active.oracle is None else active.oracle.describe
    raise Refusal(message.format(*map(describe, values)) if values else message)


class Refusal(ShapeError):
    """A ``ShapeError`` whose message still lacks the op's name."""


class AxisRefusal(Refusal):
    """A call names an axis that its tensor does not have. Torch raises ``IndexError`` for that."""


class DeviceRefusal(Refusal):
    """A call's tensors are on different devices."""


def require(condition: bool | Condition, message: str, *values: Any, unless: bool | Condition = False) -> None:
    """Refuse if the condition is false. ``message`` is as for ``refuse``.

    ``unless`` gives other sizes, not the example's, at which the op does not fail but runs in another way.
    """
    if condition is True:
        return
    if (condition is False and unless is False) or not oracle().require(condition, message, values, unless):
        refuse(message, *values)


def require_equal(first: Dim, second: Dim, what: str) -> Dim:
    """Refuse unless two sizes agree, and return the size: ``require_equal(inner, inner2, "inner sizes")``."""
    if first is second:
        return first
    first, second = as_dim(first), as_dim(second)
    require(eq(first, second), f"needs equal {what}, got {{}} and {{}}", first, second)
    return second if type(second) is int else simplify(first)


def require_shape(tensor: TensorMeta, shape: Sequence[Dim], name: str) -> None:
    message = f"needs {name} of shape {{}}, got {{}}"
    require(tensor.ndim == len(shape), message, shape, tensor.shape)
    for got, wanted in zip(tensor.shape, shape):
        require(eq(as_dim(got), as_dim(wanted)), message, shape, tensor.shape)


def require_rank(rank: int | tuple[int, ...], **tensors: TensorMeta) -> None:
    """Refuse tensors of another rank: ``require_rank(3, input=input, mat2=mat2)``."""
    ranks = (rank,) if isinstance(rank, int) else rank
    for name, tensor in tensors.items():
        if tensor.ndim not in ranks:
            refuse(f"needs a {' or '.join(f'{each}-D' for each in ranks)} {name}, got {tensor.ndim}-D")


def same_dtype(first: TensorMeta, *others: TensorMeta | None) -> torch.dtype:
    """Return the dtype of these tensors, and refuse if they differ: ``same_dtype(input, weight, bias)``."""
    for other in others:
        if other is not None and other.dtype is not first.dtype:
            refuse("needs one dtype, got {} and {}", first.dtype, other.dtype)
    return first.dtype


def wrap_axis(axis: Any, rank: int) -> int:
    """An axis counted from the front. As in torch, a scalar has the axes 0 and -1."""
    axis, count = pin(axis), max(rank, 1)
    if not -count <= axis < count:
        raise AxisRefusal(f"needs a dimension in [{-count}, {count - 1}], got {axis}")
    return axis % count


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    result = tuple(shapes[0])
    for shape in shapes[1:]:
        if shape == result:
            continue
        extra = len(shape) - len(result)
        first, second = (1,) * extra + result, (1,) * -extra + tuple(shape)
        result = tuple(_broadcast(a, b, axis) for axis, (a, b) in enumerate(zip(first, second)))
    return result


def _broadcast(first: Dim, second: Dim, axis: int) -> Dim:
    if first is second or second == 1:
        return first
    if first == 1:
        return second
    first, second = as_dim(first), as_dim(second)
    equal = eq(first, second)
    if not known(equal):
        if known(eq(first, 1)):
            return second
        if known(eq(second, 1)):
            return first
        # Equal sizes are the general case, so a size of 1 is a guard only where the example needs it.
        if not _holds_at_example(equal):
            for one, other in ((first, second), (second, first)):
                if _holds_at_example(eq(one, 1)) and decide(eq(one, 1), False):
                    return other
        message = f"cannot broadcast {{}} with {{}} in dimension {axis}"
        require(equal, message, first, second, unless=any_of(eq(first, 1), eq(second, 1)))
    return second if type(second) is int else simplify(first)


def _holds_at_example(condition: bool | Condition) -> bool:
    return condition if isinstance(condition, bool) else oracle().peek(condition) is True
