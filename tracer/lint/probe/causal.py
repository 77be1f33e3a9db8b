"""Tell from the values of one replay along which axes a model means to be causal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import fx

from shapetrace.dims import Dim
from shapetrace.lint.graph import Graph, argument, shape_of
from shapetrace.lint.probe.comparison import BLOCKED
from shapetrace.lint.probe.replay import Replay

ATTENTIONS = ("scaled_dot_product_attention", "multi_head_attention_forward")
_WEIGHING = frozenset((*ATTENTIONS, "matmul", "bmm", "mm", "baddbmm", "einsum", "linear"))


class CausalMasks:
    """Collects the masks that block a triangle, along the axes that ``counts_positions``."""

    def __init__(self, graph: Graph, replay: Replay, counts_positions: Callable[[Dim], bool]) -> None:
        self._graph, self._replay, self._counts_positions = graph, replay, counts_positions
        self._firsts: dict[Dim, fx.Node] = {}
        self._sides: dict[Dim, set[str]] = defaultdict(set)  # of the masks that are applied

    def see(self, node: fx.Node, value: torch.Tensor) -> None:
        shape, side = shape_of(node) or (), None
        if self._replay.names[node] == ATTENTIONS[0] and argument(node, 5, "is_causal") is True:
            seq, side = (shape_of(argument(node, 1, "key")) or (0, 0))[-2], "above"
        elif len(shape) > 1 and shape[-1] == shape[-2] and value.numel() and self._counts_positions(shape[-1]):
            seq, side = shape[-1], self._blocked_side(node, value)
        if side and self._counts_positions(seq):
            self._firsts.setdefault(seq, node)
            if node in self._graph.fed or self._is_taken_by_attention(node):
                self._sides[seq].add(side)

    def found(self) -> dict[Dim, fx.Node]:
        """Return the first mask along each causal axis. A model with one for each direction is meant to see both."""
        return {seq: node for seq, node in self._firsts.items() if len(self._sides[seq]) < 2 and self._weighs(node)}

    def _weighs(self, mask: fx.Node) -> bool:
        """False for a triangle that is returned without weighing any values: a table of spans, by start and end."""
        later = [mask, *self._graph.onward(mask, lambda user: True)]
        return all(each.op != "output" for each in later) or any(self._replay.names.get(x) in _WEIGHING for x in later)

    def _is_taken_by_attention(self, node: fx.Node) -> bool:
        return any(self._replay.names.get(each) in ATTENTIONS for each in node.users)

    def _blocked_side(self, node: fx.Node, value: torch.Tensor) -> str | None:
        """Say which triangle scores, weights or an attention's mask block. T5's positions are one, but no mask."""
        square = value[(0,) * (value.dim() - 2)]
        ones = torch.ones_like(square, dtype=torch.bool)
        above, is_mask = ones.triu(1), self._is_taken_by_attention(node)
        if len(square) < 4 or not (square.is_floating_point() or (is_mask and square.dtype is torch.bool)):
            return None
        # A mask that is one off or the wrong way round, or has ones for -inf, was still meant to be causal.
        if square.is_floating_point():
            if torch.equal(square == 0, above) or (is_mask and torch.equal(square, above.to(square.dtype))):
                return "above"
            readings = [square <= BLOCKED]
        else:
            readings = [square, ~square]
        for side, triangles in (("above", (above, ones.triu(2))), ("below", (ones.tril(-1), ones.tril()))):
            if any(torch.equal(blocked, each) for blocked in readings for each in triangles):
                return side
        return None
