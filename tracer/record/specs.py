"""Define ``spec``, which describes an input tensor by its axes and dtype."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from shapetrace import dims
from shapetrace.dims import Dim, Expr
from shapetrace.meta import TensorMeta, TraceError, dense_strides
from shapetrace.record.axis_text import split_axes

Values = Literal["ones", "zeros", "arange", "padded"]

BATCH_NAME = re.compile(r"b|bs|bsz|\w*batch\w*", re.IGNORECASE)
_IMAGE_AXES = {"h", "w", "height", "width"}


class SpecError(TraceError, ValueError):
    """The inputs, or the sizes given for them, are malformed."""


@dataclass(frozen=True, eq=False)
class Spec:
    """The description of an input tensor, as ``spec`` returns it."""

    shape: tuple[Dim, ...]
    dtype: torch.dtype
    examples: tuple[int | None, ...]  # for each axis
    like: torch.Tensor | None = field(default=None, repr=False)
    values: Values | None = None
    requires_grad: bool = False

    def meta(self) -> TensorMeta:
        order = None
        if self.like is not None and not self.like.is_contiguous():
            strides = self.like.stride()
            order = sorted(range(len(strides)), key=lambda axis: (strides[axis] or float("inf"), -axis))
        return TensorMeta(self.shape, self.dtype, dense_strides(self.shape, order), requires_grad=self.requires_grad)

    def __repr__(self) -> str:
        return f"spec({self.meta()})"


def spec(
    shape: str | Sequence[Dim | str],
    dtype: torch.dtype | None = None,
    *,
    like: torch.Tensor | None = None,
    values: Values | None = None,
    requires_grad: bool = False,
) -> Spec:
    """Describe an input tensor by its axes.

    >>> spec("batch 3 h=224 w=224")
    spec(float32[batch, 3, h, w])
    >>> spec("batch past+seq", torch.long)
    spec(int64[batch, past + seq])
    >>> spec("batch _ h w", like=torch.ones(2, 3, 8, 8))
    spec(float32[batch, 3, h, w])

    Args:
        shape: The axes, each a number, a name or a formula. A name is a symbol: an integer of at least 1 that is the
            same in every spec of one trace. ``=224`` gives its example value, which decides the model's branches.
        dtype: By default that of ``like``, or else torch's default.
        like: A tensor that gives the dtype, layout, ``requires_grad``, example sizes and example data. An axis written
            as ``_`` keeps the size that it has there.
        values: The data to use if the model reads it: "ones" (the default for integers and booleans), "zeros",
            "arange" along the last axis, or "padded" for a mask of ones that ends in 0.
        requires_grad: Whether the input gets a gradient.
    """
    if like is not None and not isinstance(like, torch.Tensor):
        raise SpecError(f"like= must be a tensor, got {type(like).__name__}")
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise SpecError(f"dtype must be a torch.dtype such as torch.long, got {dtype!r}")
    if values not in (None, "ones", "zeros", "arange", "padded"):
        raise SpecError(f"values must be 'ones', 'zeros', 'arange' or 'padded', got {values!r}")
    dtype = dtype or (torch.get_default_dtype() if like is None else like.dtype)
    if requires_grad and not (dtype.is_floating_point or dtype.is_complex):
        raise SpecError(f"only floating and complex tensors can require a gradient, got {dtype}")
    requires_grad = requires_grad or (like is not None and like.requires_grad and like.dtype is dtype)
    given = words(shape)
    if like is not None and like.dim() != len(given):
        raise SpecError(f"spec {shape!r} has {len(given)} axes, but like= has shape {list(like.shape)}")
    try:
        axes = [_axis(word, None if like is None else int(like.shape[index])) for index, word in enumerate(given)]
    except ValueError as error:
        raise SpecError(f"in spec {shape!r}: {error}") from None
    return Spec(tuple(dim for dim, _ in axes), dtype, tuple(at for _, at in axes), like, values, bool(requires_grad))


def words(shape: object) -> list[str]:
    """Return the text of each axis of a shape, which is a string or a sequence."""
    if isinstance(shape, str):
        try:
            return split_axes(shape)
        except ValueError as error:
            raise SpecError(f"in spec {shape!r}: {error}") from None
    if not isinstance(shape, Sequence) or isinstance(shape, bytes):
        hint = "; to describe a tensor, pass it as like=" if isinstance(shape, torch.Tensor) else ""
        raise SpecError(f"a spec's shape is a string or a sequence of axes, got {type(shape).__name__}{hint}")
    for axis in shape:
        if isinstance(axis, bool) or not (isinstance(axis, (str, Expr)) or hasattr(axis, "__index__")):
            raise SpecError(f"an axis is an int or a word such as 'batch' or 'h=224', got {axis!r}")
    return [str(axis) if isinstance(axis, (str, Expr)) else str(axis.__index__()) for axis in shape]


def _axis(word: str, actual: int | None) -> tuple[Dim, int | None]:
    if word == "_":
        if actual is None:
            raise ValueError("'_' keeps an axis of like= fixed, and no like= was given")
        return actual, actual
    if word in ("None", "?", "-1"):
        raise ValueError(f"an axis is a number of at least 0 or a name such as batch, so name the size that is {word}")
    text, equals, example_text = word.partition("=")
    try:
        dim = dims.parse(text)
    except dims.FormulaError as error:
        raise ValueError(f"cannot read the axis {word!r}: {error}") from None
    if isinstance(dim, int):
        if equals or dim < 0:
            raise ValueError(f"a fixed axis is a number of at least 0, with no example value, got {word!r}")
        example: int | None = dim
    elif not equals:
        example = actual
    elif example_text.strip().isdecimal():
        example = int(example_text)
    else:
        raise ValueError(f"the example value in {word!r} must be a whole number of at least 1")
    if actual is not None and example != actual:
        raise ValueError(f"the axis {word!r} disagrees with like=, whose size there is {actual}")
    if example == 0 and isinstance(dim, Expr) and dim.name:
        raise ValueError(f"the symbol {dim} stands for a size of at least 1, and its example value is 0")
    return dim, example


def example_sizes(specs: Iterable[Spec]) -> dict[str, tuple[int, bool]]:
    """Return each symbol's example value, and whether that is a default, in the order of first mention."""
    given: dict[str, int] = {}
    defaults: dict[str, int] = {}
    formulas: list[tuple[Expr, int]] = []
    for each in specs:
        for axis, (dim, example) in enumerate(zip(each.shape, each.examples)):
            if isinstance(dim, int):
                continue
            for name in sorted(dims.free_symbols(dim)):
                defaults.setdefault(name, _default(name, axis, len(each.shape)))
            if example is not None and dim.name is None:
                formulas.append((dim, example))
            elif example is not None and dim.name and given.setdefault(dim.name, example) != example:
                raise SpecError(f"{dim.name} has two example values, {given[dim.name]} and {example}")
    if formulas:
        known = [(dims.symbol(name), value) for name, value in given.items()]
        try:
            given.update(dims.solve(*zip(*known, *formulas)))
        except ValueError as error:
            raise SpecError(f"cannot work out the example sizes: {error}") from None
    return {name: (given.get(name, default), name not in given) for name, default in defaults.items()}


def _default(name: str, axis: int, rank: int) -> int:
    if name.lower() in _IMAGE_AXES or (rank == 4 and axis >= 2 and name.lower() not in ("seq", "past")):
        return 224
    return 2 if name.lower() in ("b", "batch", "bs", "batch_size") else 32
