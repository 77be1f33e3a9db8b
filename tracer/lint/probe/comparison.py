"""Compare two replays, and find the call at which they first part."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import fx

from shapetrace.dims import Dim, free_symbols
from shapetrace.lint.graph import axes_of, shape_of
from shapetrace.lint.probe.limits import MOST_BYTES
from shapetrace.lint.probe.replay import Batch, Replay

_TOLERANCE = 1e-3  # of the scale of a tensor
BLOCKED = -1e3  # a score at or below this is masked out

Part = Callable[[torch.Tensor, int], torch.Tensor]  # given a tensor and one of its axes


def whole(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    return tensor


def differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors differ by more than rounding. Masked scores are all alike, and so are NaNs."""
    if first.shape != second.shape:
        return True
    if torch.equal(first, second):
        return False
    if first.is_complex():
        first, second = first.abs(), second.abs()
    if not first.is_floating_point():
        return True
    lowest, scale = torch.minimum(first.min(), second.min()), first.max()
    if lowest > BLOCKED and (gap := torch.linalg.vector_norm(first - second, torch.inf)).isfinite():
        return bool(gap > _TOLERANCE * torch.maximum(scale, -first.min()))
    if not torch.equal(first.isnan(), second.isnan()):
        return True
    if any(((one <= BLOCKED) & (other > BLOCKED / 2)).any() for one, other in ((first, second), (second, first))):
        return True
    is_number = first.isfinite() & second.isfinite()
    seen = is_number & ((first > BLOCKED) | (second > BLOCKED))
    unseen = ~(seen if seen.any() else is_number)
    gap = (first - second).abs_().masked_fill_(unseen, 0).max()  # indexing would take several times the memory
    return bool(gap > _TOLERANCE * first.abs().masked_fill_(unseen, 0).max())


class Comparison(NamedTuple):
    """Two sets of inputs, and the part of each tensor along ``dim`` that must be equal in their replays."""

    first: Batch
    second: Batch
    dim: Dim
    of_first: Part
    of_second: Part
    pooled: bool = False  # a tensor without ``dim`` must be equal as a whole
    merged: Collection[fx.Node] = ()  # the nodes that hold a fixed ``dim`` in an axis of another size

    def fails(self, node: fx.Node, first: Any, second: Any) -> bool | None:
        """Whether a node's two values differ, or None where its shape does not say which parts to compare."""
        shape = shape_of(node)
        if shape is None or not isinstance(first, torch.Tensor) or first.dim() != len(shape):
            return None
        axes = axes_of(node, self.dim)
        is_merged = any(dim != self.dim and free_symbols(dim) & free_symbols(self.dim) for dim in shape)
        if is_merged or node in self.merged or not (axes or self.pooled) or first.layout != torch.strided:
            return None
        if first.numel() * first.itemsize > MOST_BYTES:  # it is expanded, and a comparison would copy it
            return None
        for axis in axes:
            first, second = self.of_first(first, axis), self.of_second(second, axis)
        return differ(first, second)


def merged_along(replay: Replay, size: int, inputs: Collection[fx.Node]) -> set[fx.Node]:
    """Find the nodes in which an axis of a fixed size is cut, extended or merged. Only a formula would show that."""
    holding, merged = set(inputs), set[fx.Node]()
    for node in replay.calls:
        operands, shape = replay.operands[node], shape_of(node)
        if shape is not None and size in shape:
            holding.add(node)
        elif not merged.isdisjoint(operands):
            merged.add(node)
        elif not holding.isdisjoint(operands) and not replay.names[node].startswith("new_"):
            known = {1, *(dim for each in operands for dim in shape_of(each) or ())}
            is_split = shape is None and replay.names[node] in ("split", "chunk", "tensor_split")
            merged.update([node] if is_split or not known.issuperset(shape or ()) else ())
    return merged


def failing(replay: Replay, comparison: Comparison, judged: Collection[fx.Node]) -> list[fx.Node]:
    """Return those of these nodes that fail the comparison, once the whole pass has run."""
    first, second = replay.results(comparison.first, judged), replay.results(comparison.second, judged)
    return [node for node in first if comparison.fails(node, first[node], second[node])]


def blame(replay: Replay, comparison: Comparison, result: fx.Node) -> fx.Node:
    """Return the first node that fails on the way to a result. What fails and is put right again is passed over."""
    pairs = zip(replay.run(comparison.first), replay.run(comparison.second))
    # A view of a weight may be vast, and only one that is cut to the compared axis can differ.
    compared = {node for node in replay.calls if axes_of(node, comparison.dim) or not replay.is_weight(node)}
    verdicts = {
        node: comparison.fails(node, first, second) if node in compared else False
        for (node, first), (_, second) in pairs
    }
    reached = {result}
    for node in reversed(replay.calls):
        if node in reached:
            reached.update(each for each in replay.operands[node] if verdicts.get(each) is not False)
    found = next((node for node in replay.calls if node in reached and verdicts[node]), None)
    # Otherwise the result changed after it was made, by a write through a view.
    earlier = replay.ancestors(result)
    return found or next((node for node in replay.calls if node in earlier and verdicts[node]), result)
