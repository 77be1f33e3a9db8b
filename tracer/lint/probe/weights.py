"""Draw the weights of a replay. The model's own would not do: it may have none, and zeros hide what depends on what."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import fx

from shapetrace.lint.graph import argument, name_of, shape_of
from shapetrace.meta import CPU, dense_strides
from shapetrace.record.events import Storage
from shapetrace.record.replay import as_made

SMALL = 1 << 20  # a weight up to this many elements is scaled for itself, and larger ones share memory
DENSE = 1 << 25  # beyond this many, the rows of a weight overlap
_PERIOD, _SCALE, _ROW_STEP = 1_048_573, 0.02, 16

FEATURES = 104  # a product with a wide weight computes this many, and repeats them. Few widths are its multiples.
_WIDE = 1 << 16  # elements
# For each product: the place of its weight, and the axis of features in that weight and in the result.
PRODUCTS = {
    "linear": (1, 0, -1),
    **{f"conv{rank}d": (1, 0, -1 - rank) for rank in (1, 2, 3)},
    **dict.fromkeys(("matmul", "mm", "bmm", "grouped_mm"), (1, -1, -1)),
    "addmm": (2, -1, -1),
}
_CASTS = frozenset(("to", "type_as", "float", "half", "bfloat16", "cuda", "cpu"))


def widened(dtype: torch.dtype) -> torch.dtype:
    """Return float32 for a narrower float, whose rounding would look like a leak."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


class Weights:
    """Gives each weight the same random values in every replay, all cut from one stretch of numbers."""

    def __init__(self, storages: Mapping[fx.Node, Storage]) -> None:
        self.storages = storages
        self._shared = torch.empty(0, dtype=torch.float32, device=CPU)

    @cached_property
    def _numbers(self) -> torch.Tensor:
        return torch.randn(2 * SMALL, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device=CPU)

    def behind(self, node: fx.Node) -> Storage | None:
        """Return the weight that a node is, or is a view or a cast of."""
        storage = self.storages.get(as_made(node))
        if storage is not None and storage.kind == "activation":
            made = storage.node
            return self.behind(made.all_input_nodes[0]) if made is not None and _keeps_dtype(made) else None
        return None if storage is None or storage.kind == "input" else storage

    def is_cast(self, node: fx.Node) -> bool:
        """Whether a call only casts a weight, which in a replay copies nothing."""
        return _keeps_dtype(node) and self.behind(node) is not None

    def narrowed(self, node: fx.Node, name: str) -> fx.Node | None:
        """Return the weight of a product that computes only ``FEATURES`` of its features, if this is one."""
        at, axis, _ = PRODUCTS.get(name, (len(node.args), 0, 0))
        given = node.args[at] if at < len(node.args) else None
        if not isinstance(given, fx.Node) or (name.startswith("conv") and argument(node, 6, "groups", 1) != 1):
            return None
        storage, shape = self.behind(given), shape_of(given) or ()
        if storage is None or storage.kind != "parameter" or len(shape) < 2 or type(shape[axis]) is not int:
            return None
        # Real values may be a mask, and so may those that the model writes.
        least = _WIDE if storage.meta.requires_grad and not _is_written(storage) else SMALL
        return given if int(shape[axis]) > 2 * FEATURES and int(storage.meta.numel()) > least else None

    def part(self, weight: torch.Tensor, axis: int) -> torch.Tensor:
        """Return ``FEATURES`` features of a weight. No kernel has to copy them, as only whole matrices overlap."""
        part = weight.narrow(axis, 0, FEATURES)
        if weight.untyped_storage().nbytes() >= weight.numel() * weight.itemsize:
            return part
        stack = part.shape[:-2] if axis else ()
        strides = [_ROW_STEP] * len(stack) + [int(each) for each in dense_strides(part.shape[len(stack) :])]
        return self._cut(list(part.shape), strides, int(weight.storage_offset()) % SMALL).to(weight.dtype)

    def value(self, storage: Storage) -> torch.Tensor:
        """Return a parameter, a buffer or a constant. It is never the model's own tensor."""
        meta, real, dtype = storage.meta, storage.real, widened(storage.meta.dtype)
        shape = [int(size) for size in meta.shape]
        count = math.prod(shape)
        if real is not None and _is_kept(storage):
            return real.detach().to(CPU, dtype, copy=True)
        if not (dtype.is_floating_point or dtype.is_complex):
            return torch.full((), dtype is torch.bool, dtype=dtype, device=CPU).expand(shape).clone()
        start = zlib.crc32(str(storage.name).encode()) % SMALL
        if count > SMALL:
            return self._large(shape, start // _ROW_STEP * _ROW_STEP).to(dtype, copy=_is_written(storage))
        numbers = self._numbers[start : start + count].view(shape).to(dtype)
        if len(shape) > 1:
            return numbers * math.prod(shape[1:] if count else ()) ** -0.5
        # Biases stay near 0, so as not to drown the signal. Gains and variances stay near 1.
        return numbers * 0.1 + ("bias" not in str(storage.name))

    def own_bytes(self, node: fx.Node) -> int:
        """Return the memory that a weight takes in a replay, beside that which the large ones share."""
        storage = self.storages[node]
        count, dtype = int(storage.meta.numel()), widened(storage.meta.dtype)
        is_shared = count > SMALL and dtype is torch.float32 and not (_is_written(storage) or _is_kept(storage))
        return 0 if is_shared else count * dtype.itemsize

    def is_rescaled(self, node: fx.Node) -> bool:
        """Whether a call multiplies a drawn weight by a number in place, which a replay can leave out."""
        storage = self.storages.get(node)
        return storage is not None and storage.kind == "parameter" and _rescales(node) and not _is_kept(storage)

    def _large(self, shape: list[int], start: int) -> torch.Tensor:
        strides = [int(step) for step in dense_strides(shape)]
        for axis in range(len(shape) - 1):
            if math.prod(shape[axis:]) > DENSE:
                strides[axis] = _ROW_STEP * (axis + 1)
        return self._cut(shape, strides, start)

    def _cut(self, shape: list[int], strides: list[int], start: int) -> torch.Tensor:
        end = start + 1 + sum((size - 1) * step for size, step in zip(shape, strides))
        if end > len(self._shared):
            self._shared = (self._numbers[:_PERIOD] * _SCALE).repeat(end // _PERIOD + 1)
        return self._shared.as_strided(shape, strides, start)


def _is_kept(storage: Storage) -> bool:
    """Whether a weight's real values are used. A frozen parameter may be a mask or a table, as a buffer is."""
    most = 0 if storage.meta.requires_grad else SMALL if storage.kind == "parameter" else DENSE
    return storage.real is not None and int(storage.meta.numel()) <= most


def _rescales(node: fx.Node | None) -> bool:
    return node is not None and node.target in ("mul_", "div_") and len(node.all_input_nodes) == 1


def _is_written(storage: Storage) -> bool:
    return not all(map(_rescales, storage.writers)) if storage.kind == "parameter" else bool(storage.writers)


def _keeps_dtype(node: fx.Node) -> bool:
    """Whether a call is a cast that does nothing in a replay, where narrow floats are float32 and all is on the CPU."""
    if node.op != "call_method" or name_of(node.target) not in _CASTS or node.kwargs.keys() & {"copy", "memory_format"}:
        return False
    before, after = (each.meta.get("tensor_meta") for each in (node.all_input_nodes[0], node))
    return before is not None and after is not None and widened(before.dtype) is widened(after.dtype)
