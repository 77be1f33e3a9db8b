"""What is known of a tensor without its data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.immutable_collections import immutable_dict
from torch.fx.passes.shape_prop import TensorMetadata

from shapetrace.dims import Dim, Expr, product

Shape = tuple[Dim, ...]

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
_NESTS = (tuple, list, dict, slice)
_NO_QPARAMS: dict[str, Any] = immutable_dict()
_CHANNELS_LAST = {4: (torch.channels_last, (1, 3, 2, 0)), 5: (torch.channels_last_3d, (1, 4, 3, 2, 0))}


def as_dim(size: Any) -> Dim:
    """The formula behind an int, a formula, or the size of a stand-in tensor."""
    if type(size) is int or type(size) is Expr:
        return size
    return size.node.formula if isinstance(size, torch.SymInt) else size.__index__()  # type: ignore[attr-defined]


def dense_strides(shape: Sequence[Dim], order: Iterable[int] | None = None) -> Shape:
    """Strides without gaps. ``order`` lists the axes from the innermost out; the default is row-major."""
    strides: list[Dim] = [1] * len(shape)
    step: Dim = 1
    inner: Dim = 1
    for axis in range(len(shape) - 1, -1, -1) if order is None else order:
        # Torch steps over an empty axis as over one of size 1. A formula takes the general answer.
        if type(inner) is not int or inner > 1:
            step = step * inner
        strides[axis] = step
        inner = shape[axis]
    return tuple(strides)


def format_strides(shape: Sequence[Dim], memory_format: torch.memory_format) -> Shape:
    """The strides of a new tensor in a memory format, which must suit its rank."""
    if memory_format is torch.contiguous_format:
        return dense_strides(shape)
    return dense_strides(shape, _CHANNELS_LAST[len(shape)][1])


class TensorMeta(TensorMetadata):
    """A tensor's shape, dtype and layout.

    >>> TensorMeta((8, 1000), torch.float32)
    float32[8, 1000]

    Each of ``shape``, ``stride`` and ``offset`` holds ints and formulas. In a rule, the tracer fills in ``device``
    and ``requires_grad``, and ``input.view(shape, stride)`` is a result that shares the input's memory.

    It is a tuple, as fx's ``TensorMetadata`` is: test for ``TensorMeta`` before testing for a sequence.
    """

    shape: Shape  # type: ignore[assignment]
    stride: Shape  # type: ignore[assignment]
    device: torch.device | None = None
    offset: Dim = 0
    base: TensorMeta | None = None
    is_lazy: bool = False  # a conjugate, or if real a negative, that most kernels first write out

    def __new__(
        cls,
        shape: Iterable[Dim],
        dtype: torch.dtype,
        stride: Iterable[Dim] | None = None,
        *,
        requires_grad: bool = False,
        device: torch.device | None = None,
        offset: Dim = 0,
    ) -> TensorMeta:
        shape = tuple(map(as_dim, shape))
        dense = dense_strides(shape)
        stride = dense if stride is None else tuple(map(as_dim, stride))
        memory_format: torch.memory_format | None = torch.contiguous_format
        if not _same_steps(shape, stride, dense):
            memory_format, order = _CHANNELS_LAST.get(len(shape), (None, None))
            if order and not _same_steps(shape, stride, dense_strides(shape, order)):
                memory_format = None
        self = tuple.__new__(cls, (shape, dtype, requires_grad, stride, memory_format, False, _NO_QPARAMS))
        self.device, self.offset = device, offset
        return self

    def view(
        self, shape: Iterable[Dim], stride: Iterable[Dim], offset: Dim | None = None, dtype: torch.dtype | None = None
    ) -> TensorMeta:
        """Describe another tensor in the same memory."""
        offset = self.offset if offset is None else as_dim(offset)
        view = TensorMeta(shape, dtype or self.dtype, stride, device=self.device, offset=offset)
        view.base = self if self.base is None else self.base
        view.is_lazy = self.is_lazy and view.dtype is self.dtype
        return view

    def placed(self, device: torch.device | None, requires_grad: bool) -> TensorMeta:
        """A copy with the two facts that the tracer adds to a rule's result."""
        copy = tuple.__new__(TensorMeta, (self[0], self[1], requires_grad, *self[3:]))
        copy.device, copy.offset, copy.is_lazy = device, self.offset, self.is_lazy
        return copy

    def map_dims(self, change: Callable[[Dim], Dim]) -> TensorMeta:
        """A copy with every size, stride and offset passed through ``change``."""
        shape, stride, offset = tuple(map(change, self.shape)), tuple(map(change, self.stride)), change(self.offset)
        if shape == self.shape and stride == self.stride and offset == self.offset:
            return self
        if self.memory_format and self.stride == format_strides(self.shape, self.memory_format):
            stride = format_strides(shape, self.memory_format)  # a product need not simplify as its factors do
        copy = _restore(shape, self.dtype, stride, self.requires_grad, self.device, offset)
        copy.is_lazy = self.is_lazy
        return copy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> Dim:
        return product(self.shape)

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        """The general answer: a formula is taken to be neither 0 nor 1."""
        if memory_format is torch.contiguous_format:
            return self.memory_format is memory_format or 0 in self.shape
        if _CHANNELS_LAST.get(len(self.shape), (None,))[0] is not memory_format:
            return False
        return _same_steps(self.shape, self.stride, format_strides(self.shape, memory_format))

    def __hash__(self) -> int:
        return hash(self[:4])

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.shape, self.dtype, self.stride, self.requires_grad, self.device, self.offset)

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"


def _restore(shape: Shape, dtype: torch.dtype, stride: Shape, grad: bool, device: Any, at: Dim) -> TensorMeta:
    return TensorMeta(shape, dtype, stride, requires_grad=grad, device=device, offset=at)


def _same_steps(shape: Shape, first: Shape, second: Shape) -> bool:
    return first == second or all(a == b or size == 1 for size, a, b in zip(shape, first, second))


def metas_in(value: Any) -> Iterator[TensorMeta]:
    """The tensors in a call's arguments or result, depth first."""
    if type(value) is TensorMeta:
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from metas_in(item)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """A call's arguments or result with ``change`` applied to all but its tuples, lists, dicts and slices."""
    kind = type(value)
    if kind is tuple or kind is list:
        items = [map_leaves(change, item) if isinstance(item, _NESTS) else change(item) for item in value]
        return items if kind is list else tuple(items)
    if kind is TensorMeta or not isinstance(value, _NESTS):
        return change(value)
    if isinstance(value, slice):
        return slice(change(value.start), change(value.stop), change(value.step))
    if isinstance(value, dict):
        return {key: map_leaves(change, item) for key, item in value.items()}
    items = map_leaves(change, list(value))
    if isinstance(value, list):
        return items
    if hasattr(kind, "_make"):
        return kind._make(items)
    return tuple(items) if kind is torch.Size else kind(items)


def leaves_of(value: Any) -> list[Any]:
    """List the values that ``map_leaves`` would change."""
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return leaves
