"""Ops that regroup the elements into other sizes, or read them as another dtype."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor

from shapetrace.dims import Dim, eq, ne, product
from shapetrace.meta import (
    Shape,
    TensorMeta,
    decide,
    dense_strides,
    refuse,
    register,
    require,
    simplify,
    wrap_axis,
)
from shapetrace.patches.support.arguments import replaced, require_sizes, sizes_of, with_inferred
from shapetrace.patches.support.dtypes import require_dtype, to_complex
from shapetrace.patches.support.layout import at_example, is_contiguous, same
from shapetrace.patches.support.spellings import overloads, spellings
from shapetrace.patches.tensor.views import alias, select

_MISFIT = "cannot arrange {} as {}"


def resolve_shape(old: Shape, wanted: Shape) -> Shape:
    """The wanted sizes with a -1 filled in. They must hold as many elements as the old ones."""
    wanted = with_inferred(wanted)
    given = tuple(size for size in wanted if size != -1)
    if len(given) < len(wanted) - 1:
        refuse("can infer only one size, got {}", wanted)
    have, need = _unmatched(old, require_sizes(given))
    if len(given) == len(wanted):
        if 0 not in old or 0 not in given:
            _require_as_many(old, wanted, have, need)
        return wanted
    for size in given:
        require(ne(size, 0), "cannot infer a size of {} beside a size of 0", wanted)
    if type(product(have) % product(need)) is not int:
        have = _require_windows(have, need, old, wanted)
    count, divisor = product(have), product(need)
    require(eq(count % divisor, 0), _MISFIT, old, wanted)
    return replaced(wanted, wanted.index(-1), simplify(count // divisor))


def _unmatched(old: Shape, new: Shape) -> tuple[list[Dim], list[Dim]]:
    """The sizes of each shape that the other lacks. Leaving the rest out keeps guards and formulas short."""
    have, need = list(old), []
    for size in new:
        if size in have:
            have.remove(size)
        else:
            need.append(size)
    return have, need


def _require_as_many(old: Shape, wanted: Shape, have: list[Dim], need: list[Dim]) -> None:
    if same(product(have), product(need)):
        return
    have = _require_windows(have, need, old, wanted)
    equal = eq(product(have), product(need))
    # A size that both shapes have may be 0, and then the others are free.
    require(eq(product(old), product(wanted)) if at_example(equal) is False else equal, _MISFIT, old, wanted)


def _require_windows(have: list[Dim], need: list[Dim], old: Shape, wanted: Shape) -> list[Dim]:
    """Where ``h`` becomes ``h//7`` and 7, require ``h % 7 == 0``, which says more than a guard on the products."""
    runs = {run for start in range(len(wanted)) for run in accumulate(wanted[start:], mul)}
    windows = sorted(run for run in runs if type(run) is int and run > 1)

    def split(size: Dim) -> Dim:
        for window in windows if type(size) is not int else ():
            whole = size // window * window
            if whole != size and size // window in need and at_example(eq(size % window, 0)):
                require(eq(size % window, 0), _MISFIT, old, wanted)
                return whole
        return size

    return [split(size) for size in have]


def view_strides(input: TensorMeta, shape: Shape, equal: Callable[[Dim, Dim], bool] = same) -> Shape | None:
    """The strides under which the tensor's memory has this shape, or None if it takes a copy."""
    if 0 in input.shape:
        return input.stride if shape == input.shape else dense_strides(shape)
    if input.memory_format is torch.contiguous_format and input.stride[-1:] in ((), (1,)):
        return dense_strides(shape)
    # Each run of axes that is contiguous in itself must become a run of new axes.
    strides: list[Dim] = []
    left = list(shape)
    step: Dim = input.stride[-1]
    count: Dim = 1
    for axis in reversed(range(input.ndim)):
        count = count * input.shape[axis]
        if axis and (equal(input.stride[axis - 1], count * step) or equal(input.shape[axis - 1], 1)):
            continue
        taken: Dim = 1
        while left and (left[-1] == 1 or not axis or not equal(taken, count)):
            strides.append(taken * step)
            taken = taken * left.pop()
        if axis and not equal(taken, count):
            return None
        step, count = input.stride[axis - 1], 1
    return tuple(reversed(strides))


def _equal_by_guard(first: Dim, second: Dim) -> bool:
    return same(first, second) or (bool(at_example(eq(first, second))) and decide(eq(first, second)))


def _decided(first: Dim, second: Dim) -> bool:
    return same(first, second) or (at_example(eq(first, second)) is not None and decide(eq(first, second)))


@register(*spellings("view view.default view.dtype _unsafe_view.default"))
def view(input: TensorMeta, *spread: Any, size: Any = None, dtype: Any = None) -> TensorMeta:
    if dtype is not None or (spread and isinstance(spread[0], torch.dtype)):
        return view_dtype(input, dtype or spread[0])
    wanted = sizes_of(spread, size)
    if wanted is None:
        return NotImplemented
    shape = resolve_shape(input.shape, wanted)
    stride = view_strides(input, shape)
    if stride is None:
        stride = view_strides(input, shape, _equal_by_guard)
    if stride is None and any(_equal_by_guard(size, 0) for size in input.shape):
        stride = dense_strides(shape)
    if stride is None:
        view_strides(input, shape, _decided)  # the model may catch the error, which other sizes might not raise
        refuse("cannot view {} with strides {} as {}; use reshape", input.shape, input.stride, shape)
    return input.view(shape, stride)


@register(*spellings("reshape"))
def reshape(input: TensorMeta, *spread: Any, shape: Any = None) -> TensorMeta:
    wanted = sizes_of(spread, shape)
    return NotImplemented if wanted is None else _reshaped(input, resolve_shape(input.shape, wanted))


def _reshaped(input: TensorMeta, shape: Shape) -> TensorMeta:
    stride = view_strides(input, shape)
    return TensorMeta(shape, input.dtype, device=input.device) if stride is None else input.view(shape, stride)


@register("aten._reshape_alias.default")
def reshape_alias(input: TensorMeta, size: Any, stride: Any) -> TensorMeta:
    return input.view(size, stride)


def flat_view(input: TensorMeta) -> TensorMeta:
    return view(input, input.numel())


@register(*spellings("view_as"), gradient_from=1, mixes_devices=True)
def view_as(input: TensorMeta, other: TensorMeta) -> TensorMeta:
    return view(input, other.shape)


@register(*spellings("reshape_as"), gradient_from=1, mixes_devices=True)
def reshape_as(input: TensorMeta, other: TensorMeta) -> TensorMeta:
    return reshape(input, other.shape)


@register(*spellings("flatten"))
def flatten(input: TensorMeta, start_dim: int = 0, end_dim: int = -1) -> TensorMeta:
    first, last = wrap_axis(start_dim, input.ndim), wrap_axis(end_dim, input.ndim)
    if first > last:
        refuse("needs start_dim to come before end_dim, got {} and {}", start_dim, end_dim)
    if first == last and input.shape:
        return input
    return _reshaped(input, (*input.shape[:first], product(input.shape[first : last + 1]), *input.shape[last + 1 :]))


@register(*spellings("ravel"))
def ravel(input: TensorMeta) -> TensorMeta:
    shape = (input.numel(),)
    return input.view(shape, (1,)) if is_contiguous(input) else TensorMeta(shape, input.dtype)


@register(*spellings("unflatten"))
def unflatten(input: TensorMeta, dim: int, sizes: Any) -> TensorMeta:
    wanted = sizes_of((sizes,))
    if wanted is None:
        return NotImplemented
    if not wanted or not input.shape:
        refuse("needs a dimension to split and sizes for it, got {} and {}", input.shape, wanted)
    axis = wrap_axis(dim, input.ndim)
    parts = resolve_shape(input.shape[axis : axis + 1], wanted)
    steps = [step * input.stride[axis] for step in dense_strides(parts)]
    shape = replaced(input.shape, axis, *parts)
    return input.view(shape, view_strides(input, shape) or replaced(input.stride, axis, *steps))


def view_dtype(input: TensorMeta, dtype: torch.dtype) -> TensorMeta:
    old, new = input.dtype.itemsize, dtype.itemsize
    if old == new:
        return input.view(input.shape, input.stride, dtype=dtype)
    if not input.shape:
        refuse("cannot view a 0-D tensor of {} as {}, whose elements have another size", input.dtype, dtype)
    require(eq(input.stride[-1], 1), "needs a last stride of 1 to view {} as {}", input.dtype, dtype)
    last, *steps, offset = _rescaled((input.shape[-1], *input.stride[:-1], input.offset), old, new)
    return input.view((*input.shape[:-1], last), (*steps, 1), offset, dtype)


def _rescaled(counts: Shape, old: int, new: int) -> list[Dim]:
    """Counts of elements of ``old`` bytes, in elements of ``new`` bytes."""
    for count in counts:
        require(
            eq(count * old % new, 0), "needs sizes, strides and an offset that {} divides, got {}", new // old, count
        )
    return [count * old // new for count in counts]


@register(*spellings(overloads("view_as_real")))
def view_as_real(input: TensorMeta) -> TensorMeta:
    if not input.dtype.is_complex:
        refuse("needs a complex tensor, got {}", input.dtype)
    strides = (*(2 * step for step in input.stride), 1)
    return input.view((*input.shape, 2), strides, 2 * input.offset, input.dtype.to_real())


@register(*spellings(overloads("view_as_complex")))
def view_as_complex(input: TensorMeta) -> TensorMeta:
    require_dtype(input.dtype, (torch.float16, torch.float32, torch.float64))
    message = "needs a last dimension of size 2 and stride 1, got the shape {} and the strides {}"
    for condition in (bool(input.shape) and eq(input.shape[-1], 2), bool(input.shape) and eq(input.stride[-1], 1)):
        require(condition, message, input.shape, input.stride)
    steps = [step - step % 2 if size == 1 else step for size, step in zip(input.shape[:-1], input.stride)]
    *strides, offset = _rescaled((*steps, input.offset), 1, 2)
    return input.view(input.shape[:-1], strides, offset, to_complex(input.dtype))


@register(torch.real, Tensor.real)
def real(input: TensorMeta) -> TensorMeta:
    return select(view_as_real(input), -1, 0) if input.dtype.is_complex else input


@register(torch.imag, Tensor.imag)
def imag(input: TensorMeta) -> TensorMeta:
    part = select(view_as_real(input), -1, 1)
    return _flipped(part) if input.is_lazy else part


def _flipped(input: TensorMeta) -> TensorMeta:
    view = alias(input)
    view.is_lazy = not input.is_lazy
    return view


@register(*spellings("conj"), "aten._conj.default")
def conj(input: TensorMeta) -> TensorMeta:
    return _flipped(input) if input.dtype.is_complex else input


@register("aten._neg_view.default")
def neg_view(input: TensorMeta) -> TensorMeta:
    return alias(input) if input.dtype.is_complex else _flipped(input)
