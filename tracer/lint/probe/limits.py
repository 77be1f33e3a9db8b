"""Predict the memory and the work of a replay from its shapes, so that no result depends on the machine or its load."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

from torch import fx

from shapetrace import dims
from shapetrace.lint.graph import argument, shape_of
from shapetrace.lint.probe.weights import DENSE, FEATURES, Weights, widened
from shapetrace.meta import TensorMeta, metas_in

# Work is counted in elements that are read or written. One core does one to three billion in a second.
MOST_WORK = 40 * 10**9  # of all replays
_CALL, _PRODUCTS_PER_ELEMENT = 50_000, 25
# Alive in one replay. Two may run side by side, beside kept results, a comparison's copies and the weights.
MOST_BYTES = 384 << 20

_MATMULS = frozenset(("matmul", "mm", "bmm", "addmm", "baddbmm", "grouped_mm"))
_SPLITS = frozenset(("unbind", "split", "chunk", "split_with_sizes", "tensor_split"))
# For a fused attention: the places of its keys and of its number of heads, and the keys' axis of positions.
_ATTENTIONS = {
    "scaled_dot_product_attention": (1, None, -2),
    "multi_head_attention_forward": (1, 4, 0),
    "native_multi_head_attention": (1, 4, 1),
    "transformer_encoder_layer_fwd": (0, 2, 1),
}


class Prediction:
    """What each call takes at some sizes. A size that data has yet to decide counts as 1."""

    def __init__(self, weights: Weights, names: Mapping[fx.Node, str], sizes: Mapping[str, Any]) -> None:
        self._weights, self._names = weights, names
        self._size = cache(lambda dim: size if isinstance(size := dims.substitute(dim, sizes), int) else 1)

    def result_bytes(self, node: fx.Node) -> int:
        """Return the bytes that a call's result adds."""
        storage = self._weights.storages.get(node)
        return 0 if self._is_view(node) or (storage and node in storage.writers) else self._bytes(node)

    def passing_bytes(self, node: fx.Node) -> int:
        """Return the bytes that live only during a call: its scores, and its copies of weights whose rows overlap."""
        if self._is_view(node):
            return 0
        weights = (each for each in self._read_whole(node) if self._weights.behind(each))
        copies = sum(self._bytes(each) for each in weights if self._elements(each) > DENSE)
        if self._names[node] == "scaled_dot_product_attention" and _is_fused(node):
            return copies + 4 * sum(map(self._elements, node.all_input_nodes))  # a mask becomes floats
        return copies + 3 * 4 * self._scores(node)

    def work(self, node: fx.Node) -> int:
        """Return the work of a call."""
        if self._is_view(node):
            return _CALL
        moved = sum(map(self._elements, (node, *self._read_whole(node)))) + 4 * self._scores(node)
        return _CALL + moved + self._products(node) // _PRODUCTS_PER_ELEMENT

    def _is_view(self, node: fx.Node) -> bool:
        storage = self._weights.storages.get(node)
        is_old = storage is not None and storage.node is not node and node not in storage.writers
        return is_old or self._names[node] in _SPLITS or self._weights.is_cast(node)

    def _read_whole(self, node: fx.Node) -> list[fx.Node]:
        is_lookup = self._names[node] in ("embedding", "getitem", "index_select", "gather")
        narrowed = self._weights.narrowed(node, self._names[node])
        return [] if is_lookup else [each for each in node.all_input_nodes if each is not narrowed]

    def _products(self, node: fx.Node) -> int:
        """Return about how many multiplications a call makes."""
        name, metas = self._names[node], list(metas_in(node.meta.get("tensor_meta")))
        given = [each for each in node.all_input_nodes if shape_of(each)]
        if not (given and metas and (shape := self._shape(metas[0]))):
            return 0
        count = math.prod(shape)
        features = shape[1 - 2 * (len(shape) < 2) if name.startswith("conv") else -1] or 1
        if name == "einsum":
            return math.isqrt(count * math.prod(sorted(map(self._elements, given))[-2:]))
        if name in _MATMULS:
            products = count * self._size((shape_of(given[name in ("addmm", "baddbmm")]) or (1,))[-1])
        elif name in ("embedding", "getitem") or len(given) < 2 or shape_of(given[1]) == shape_of(node):
            products = 0
        else:  # each row of the result meets each matrix of weights
            matrices = [each for each in given[1:] if self._weights.behind(each) and len(shape_of(each) or ()) > 1]
            products = count // features * sum(map(self._elements, matrices)) * (name not in ("add", "mul", "cat"))
        share = FEATURES / features if self._weights.narrowed(node, name) else 1
        return int(products * share) + 128 * self._scores(node)

    def _scores(self, node: fx.Node) -> int:
        if (name := self._names[node]) not in _ATTENTIONS:
            return 0
        keys, heads, axis = _ATTENTIONS[name]
        query, key = (shape_of(argument(node, *each)) or (1, 1) for each in ((0, "query"), (keys, "key")))
        rows = math.prod(map(self._size, query[:-1])) * (argument(node, heads, "num_heads", 1) if heads else 1)
        return rows * self._size(key[axis])

    def _shape(self, meta: TensorMeta) -> list[int]:
        return [self._size(dim) for dim in meta.shape]

    def _elements(self, node: fx.Node) -> int:
        return sum(math.prod(self._shape(meta)) for meta in metas_in(node.meta.get("tensor_meta")))

    def _bytes(self, node: fx.Node) -> int:
        metas = metas_in(node.meta.get("tensor_meta"))
        return sum(math.prod(self._shape(meta)) * widened(meta.dtype).itemsize for meta in metas)


def _is_fused(attention: fx.Node) -> bool:
    """Whether the CPU has a kernel for this attention that keeps no scores."""
    metas = [argument(attention, *each).meta["tensor_meta"] for each in enumerate(("query", "key", "value"))]
    is_alike = all(each.ndim == 4 and each.stride[-1] == 1 and each.shape[::3] == metas[0].shape[::3] for each in metas)
    return is_alike and metas[0].shape[1] == metas[1].shape[1] and not argument(attention, 4, "dropout_p")
