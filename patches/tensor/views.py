"""Views that reorder, add, drop or cut axes, and their backward ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shapetrace.dims import Dim, ceil_div, eq, ge, gt, le, lt
from shapetrace.meta import (
    TensorMeta,
    broadcast_shapes,
    decide,
    known,
    mutates,
    refuse,
    register,
    require,
    require_rank,
    wrap_axis,
)
from shapetrace.patches.support.arguments import (
    ShapeFunction,
    cut_axis,
    from_front,
    is_tensor,
    least,
    listed,
    most,
    replaced,
    require_broadcast,
    require_sizes,
    size_at,
    sizes_of,
    stretches,
    with_inferred,
    wrap_axes,
)
from shapetrace.patches.support.spellings import overloads, spellings

_NO_END = 2**63 - 1


def _relaid(rule: ShapeFunction) -> ShapeFunction:
    """The rule for ``t_``, given the one for ``t``."""

    def relay(input: TensorMeta, *args: Any, **kwargs: Any) -> TensorMeta:
        return rule(mutates(input), *args, **kwargs)

    return relay


def _taken(input: TensorMeta, axes: list[int]) -> TensorMeta:
    return input.view([input.shape[axis] for axis in axes], [input.stride[axis] for axis in axes])


@register("aten.alias.default", "aten.lift_fresh.default")
def alias(input: TensorMeta) -> TensorMeta:
    return input.view(input.shape, input.stride)


@register(*spellings(overloads("detach")), gradient_from=0)
def detach(input: TensorMeta) -> TensorMeta:
    return alias(input)


@register(*spellings(overloads("permute")))
def permute(input: TensorMeta, *spread: Any, dims: Any = None) -> TensorMeta:
    order = sizes_of(spread, dims)
    if order is None:
        return NotImplemented
    if len(order) != input.ndim:
        refuse("needs {} dimensions for a {}-D tensor, got {}", input.ndim, input.ndim, order)
    return _taken(input, wrap_axes(order, input.ndim))


@register(*spellings("transpose transpose.int swapdims swapaxes"))
def transpose(input: TensorMeta, dim0: int, dim1: int) -> TensorMeta:
    first, second = wrap_axis(dim0, input.ndim), wrap_axis(dim1, input.ndim)
    swap = {first: second, second: first}
    return _taken(input, [swap.get(axis, axis) for axis in range(input.ndim)])


@register(*spellings(overloads("t")))
def t(input: TensorMeta) -> TensorMeta:
    require_rank((0, 1, 2), input=input)
    return transpose(input, 0, -1)


@register(Tensor.T)
def reverse_axes(input: TensorMeta) -> TensorMeta:
    return input.view(input.shape[::-1], input.stride[::-1])


@register(Tensor.mT)
def transpose_matrices(input: TensorMeta) -> TensorMeta:
    if input.ndim == 1:
        refuse("needs a matrix or a batch of matrices, got a 1-D tensor")
    return transpose(input, -2, -1) if input.shape else NotImplemented


@register(Tensor.mH, *spellings("adjoint"))
def adjoint(input: TensorMeta) -> TensorMeta:
    return NotImplemented if input.dtype.is_complex else transpose_matrices(input)


@register(*spellings("movedim moveaxis"))
def movedim(input: TensorMeta, source: Any, destination: Any) -> TensorMeta:
    sources, places = wrap_axes(source, input.ndim), wrap_axes(destination, input.ndim)
    if len(sources) != len(places):
        refuse("needs as many destinations as sources, got {} and {}", destination, source)
    moved = dict(zip(places, sources))
    others = (axis for axis in range(input.ndim) if axis not in sources)
    return _taken(input, [moved[place] if place in moved else next(others) for place in range(input.ndim)])


@register(*spellings(overloads("squeeze", "default dim dims")))
def squeeze(input: TensorMeta, *spread: Any, dim: Any = None) -> TensorMeta:
    axes = range(input.ndim) if dim is None and not spread else wrap_axes(sizes_of(spread, dim), input.ndim)
    dropped = [axis for axis in axes if input.shape and decide(eq(input.shape[axis], 1), False)]
    return _taken(input, [axis for axis in range(input.ndim) if axis not in dropped])


@register(*spellings(overloads("unsqueeze")))
def unsqueeze(input: TensorMeta, dim: int) -> TensorMeta:
    axis, shape, stride = wrap_axis(dim, input.ndim + 1), input.shape, input.stride
    step = shape[axis] * stride[axis] if axis < input.ndim else 1
    return input.view((*shape[:axis], 1, *shape[axis:]), (*stride[:axis], step, *stride[axis:]))


@register(*spellings("expand expand.default broadcast_to"))
def expand(input: TensorMeta, *spread: Any, size: Any = None, implicit: bool = False) -> TensorMeta:
    wanted = sizes_of(spread, size)
    if wanted is None:
        return NotImplemented
    wanted = with_inferred(wanted)
    message, extra = "cannot expand {} to {}", len(wanted) - input.ndim
    require(extra >= 0, message, input.shape, wanted)
    shape, stride = list(wanted), [0] * extra + list(input.stride)
    for axis in reversed(range(len(wanted))):
        if axis >= extra and wanted[axis] == -1:
            shape[axis] = input.shape[axis - extra]
        elif axis >= extra:
            if stretches(input.shape[axis - extra], wanted[axis], message, input.shape, wanted):
                stride[axis] = 0
        elif wanted[axis] == 1 and input.shape:
            stride[axis] = shape[axis + 1] * stride[axis + 1]
    return input.view(require_sizes(tuple(shape)), stride)


@register(*spellings("expand_as"), gradient_from=1, mixes_devices=True)
def expand_as(input: TensorMeta, other: TensorMeta) -> TensorMeta:
    return expand(input, other.shape)


@register(torch.broadcast_tensors)
def broadcast_tensors(*tensors: Any) -> tuple[TensorMeta, ...]:
    # Each result takes a gradient from its own input alone, which a rule cannot say.
    if not tensors or not all(map(is_tensor, tensors)) or len({tensor.requires_grad for tensor in tensors}) > 1:
        return NotImplemented
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    return tuple(tensor if tensor.shape == shape else expand(tensor, shape) for tensor in tensors)


def part(input: TensorMeta, axis: int, start: Dim, length: Dim, step: Dim = 1) -> TensorMeta:
    """A run of elements along an axis, already checked."""
    stride = input.stride[axis]
    offset = input.offset + start * stride
    return input.view(replaced(input.shape, axis, length), replaced(input.stride, axis, stride * step), offset)


def require_index(index: Dim, size: Dim, axis: int) -> None:
    message = f"index {{}} is out of range for dimension {axis}, of size {{}}"
    require(lt(index, size), message, index, size)
    require(ge(index, -size), message, index, size)


@register(*spellings("select select.int"))
def select(input: TensorMeta, dim: int, index: Any) -> TensorMeta:
    if is_tensor(index):
        return NotImplemented
    axis = cut_axis(input, dim)
    require_index(index, input.shape[axis], axis)
    size = input.shape[axis]
    place = index if known(ge(index, 0)) else index + size if known(lt(index, 0)) else index % size
    offset = input.offset + place * input.stride[axis]
    return input.view(replaced(input.shape, axis), replaced(input.stride, axis), offset)


@register("aten.slice.Tensor")
def slice_(input: TensorMeta, dim: int = 0, start: Any = None, end: Any = None, step: Dim = 1) -> TensorMeta:
    axis = cut_axis(input, dim)
    size = input.shape[axis]
    require(gt(step, 0), "needs a step above 0, got {}", step)
    stop = size
    if end is not None and end != _NO_END:
        stop = least(end, size) if decide(ge(end, 0), True) else size + end
    first: Dim
    if start is None or start == 0:
        first, length = 0, stop
    elif decide(ge(start, 0), True):
        first, length = least(start, size), stop - start
    else:
        first, length = most(size + start, 0), least(stop - size - start, stop)
    return part(input, axis, first, ceil_div(length if length is size else most(length, 0), step), step)


@register(*spellings("narrow"))
def narrow(input: TensorMeta, dim: int, start: Any, length: Any) -> TensorMeta:
    if is_tensor(start, length):
        return NotImplemented
    axis = cut_axis(input, dim)
    size = input.shape[axis]
    first = from_front(start, size)
    for condition in (ge(length, 0), ge(first, 0), le(first + length, size)):
        require(condition, "cannot take {} elements from {} on, in a size of {}", length, start, size)
    return part(input, axis, first, length)


@register(*spellings(overloads("unfold")))
def unfold(input: TensorMeta, dimension: int, size: Any, step: Any) -> TensorMeta:
    if is_tensor(size, step):
        return NotImplemented
    axis = wrap_axis(dimension, input.ndim)
    length = size_at(input, axis)
    require(gt(step, 0), "needs a step above 0, got {}", step)
    for condition in (ge(size, 0), le(size, length)):
        require(condition, "needs a window of 0 to {} elements, got {}", length, size)
    if not input.shape:
        return input.view((size,), (1,))
    shape = replaced(input.shape, axis, (length - size) // step + 1)
    return input.view((*shape, size), (*replaced(input.stride, axis, input.stride[axis] * step), input.stride[axis]))


@register(*spellings(overloads("diagonal")))
def diagonal(input: TensorMeta, offset: Dim = 0, dim1: int = 0, dim2: int = 1) -> TensorMeta:
    rows, columns = wrap_axes((dim1, dim2), input.ndim)
    moved, fixed, shift = (columns, rows, offset) if decide(ge(offset, 0), True) else (rows, columns, -offset)
    length = most(least(input.shape[fixed], input.shape[moved] - shift), 0)
    rest = _taken(input, [axis for axis in range(input.ndim) if axis not in (rows, columns)])
    start = input.offset if length == 0 else input.offset + shift * input.stride[moved]
    return input.view((*rest.shape, length), (*rest.stride, input.stride[rows] + input.stride[columns]), start)


@register(*spellings(overloads("as_strided")))
def as_strided(input: TensorMeta, size: Any, stride: Any, storage_offset: Any = None) -> TensorMeta:
    if is_tensor(*listed(size), *listed(stride), storage_offset):
        return NotImplemented
    if len(size) != len(stride):
        refuse("needs a stride for each size, got {} and {}", stride, size)
    for step in (*stride, 0 if storage_offset is None else storage_offset):
        require(ge(step, 0), "needs strides and an offset of at least 0, got {}", step)
    return input.view(require_sizes(tuple(size)), stride, storage_offset)


register(*spellings(overloads("t_")))(_relaid(t))
register(*spellings(overloads("transpose_ swapdims_ swapaxes_")))(_relaid(transpose))
register(*spellings(overloads("squeeze_", "default dim dims")))(_relaid(squeeze))
register(*spellings(overloads("unsqueeze_")))(_relaid(unsqueeze))
register(*spellings(overloads("as_strided_")))(_relaid(as_strided))


def _spread_into(grad_output: TensorMeta, sizes: Any, view: ShapeFunction, *args: Any) -> TensorMeta:
    result = TensorMeta(sizes, grad_output.dtype)
    require_broadcast(grad_output, view(result, *args).shape, "a gradient")
    return result


@register("aten.slice_backward.default")
def slice_backward(grad_output: TensorMeta, input_sizes: Any, dim: int, start: Dim, end: Dim, step: Dim) -> TensorMeta:
    return _spread_into(grad_output, input_sizes, slice_, dim, start, end, step)


@register("aten.select_backward.default")
def select_backward(grad_output: TensorMeta, input_sizes: Any, dim: int, index: Dim) -> TensorMeta:
    return _spread_into(grad_output, input_sizes, select, dim, index)


@register("aten.diagonal_backward.default")
def diagonal_backward(grad_output: TensorMeta, input_sizes: Any, offset: Dim, dim1: int, dim2: int) -> TensorMeta:
    return _spread_into(grad_output, input_sizes, diagonal, offset, dim1, dim2)


@register("aten.unfold_backward.default")
def unfold_backward(grad_in: TensorMeta, input_sizes: Any, dim: int, size: Dim, step: Dim) -> TensorMeta:
    return _spread_into(grad_in, input_sizes, unfold, dim, size, step)
