"""Choose small sizes for the probe, and draw inputs at them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import torch
from torch import fx

from shapetrace import dims
from shapetrace.dims import Dim, Expr
from shapetrace.lint.graph import LENGTHS_NAME, MASK_NAME, Graph, Shape, argument, shape_of
from shapetrace.lint.probe.replay import Batch
from shapetrace.lint.probe.weights import widened
from shapetrace.meta import CPU, metas_in
from shapetrace.record.program import Program

_LEAST_SIZE, _MOST_TRIES = 7, 2048
# The names that say which value marks a token, and which padding. Others, such as padding_mask, are used both ways.
_MEANINGS = {r"attention_mask|(?<![a-z])(valid|keep)": (1, 0), "key_padding_mask": (0, 1)}
_MASKING = (
    "masked_fill",
    "where",
    "mul",
    "scaled_dot_product_attention",
    "multi_head_attention_forward",
    "transformer_encoder_layer_fwd",
    "native_multi_head_attention",
)
_SPECIAL_IDS, _MOST_IDS = 4, 100  # a vocabulary starts with its padding and its marks


def example_sizes(graph: Graph) -> dict[str, int]:
    return {name: each.example or 1 for name, each in graph.recording.symbols.items() if each.origin == "input"}


def input_shapes(graph: Graph) -> dict[fx.Node, Shape]:
    """Return the shape of each input. A pinned size is a number in all other nodes, and so it is here."""
    pinned = {name: size for name, size in example_sizes(graph).items() if name in graph.recording.pinned}
    return {
        node: tuple(dim if dim in graph.batches else dims.substitute(dim, pinned) for dim in shape_of(node) or ())
        for node in graph.recording.graph.find_nodes(op="placeholder")
    }


def small_sizes(graph: Graph, samples: int) -> dict[str, int]:
    """Return small and distinct sizes that keep the guards, and at which no axis has shrunk to 1."""
    sizes = example_sizes(graph)
    axes = {dim for node in graph.names for meta in metas_in(node.meta.get("tensor_meta")) for dim in meta.shape}
    wanted = [guard.condition for guard in graph.recording.guards] + [dims.ge(dim, 2) for dim in axes]
    known = [each for each in wanted if dims.free_symbols(each) <= sizes.keys() and dims.evaluate(each, sizes)]
    batches = set(map(str, graph.batches))

    def shrink(names: list[str]) -> bool:
        least = samples if names[0] in batches else _LEAST_SIZE
        taken = {size for name, size in sizes.items() if name not in names}
        about = [each for each in known if not dims.free_symbols(each).isdisjoint(names)]
        for value in range(least, min(max(sizes[names[0]], least + len(sizes)), _MOST_TRIES)):
            trial = sizes | dict.fromkeys(names, value)
            if value not in taken and all(dims.evaluate(each, trial) for each in about):
                sizes.update(trial)
                return True
        return False

    for name in sorted(sizes, key=lambda name: name not in batches):
        if not shrink([name]):  # it may be tied to others, as the sides of a square image are
            shrink([other for other in sizes if sizes[other] == sizes[name]])
    return sizes


class Padding(NamedTuple):
    """An input that tells which positions along ``seq`` are padding."""

    node: fx.Node
    path: str
    seq: Dim
    kind: Literal["mask", "lengths", "ids"]
    meaning: tuple[int, int] | None = None  # a mask's values for a token and for padding, if its name tells them
    pad_id: int = 0


class Inputs:
    """Draws values for a trace's inputs.

    With ``padded``, the samples differ in length. With ``tame``, floats lie between 0 and 1, and integers are those
    that the trace itself would take.
    """

    def __init__(self, graph: Graph, program: Program, batch: Dim | None, padded: bool, tame: bool) -> None:
        self._graph, self._storages, self._batch, self._tame = graph, program.lineage.storages, batch, tame
        self.padded, self._generator = padded, torch.Generator().manual_seed(0)
        self._shapes = input_shapes(graph)
        self.paths = dict(zip(graph.recording.graph.find_nodes(op="placeholder"), graph.recording.inputs))
        self.paddings = {node: padding for node in self.paths if (padding := self._padding(node))}
        if not self.paddings:
            self.paddings = {node: padding for node in self.paths if (padding := self._padded_ids(node))}

    def _padding(self, node: fx.Node) -> Padding | None:
        shape, path = self._shapes[node], self.paths[node]
        others = [dim for dim in shape if dim not in (self._batch, 1)]
        if self._batch not in shape:
            return None
        if MASK_NAME.search(path) and len(others) == 1:
            meaning = next((values for name, values in _MEANINGS.items() if re.search(name, path)), None)
            return Padding(node, path, others[0], "mask", meaning)
        if LENGTHS_NAME.search(path) and not others and not node.meta["tensor_meta"].dtype.is_floating_point:
            shapes = (shape_of(each) or () for each in self.paths)
            named = {dim for each in shapes if self._batch in each for dim in each if isinstance(dim, Expr)}
            if len(axes := named - {self._batch}) == 1:
                return Padding(node, path, self._fixed(axes.pop()), "lengths")
        return None

    def _fixed(self, dim: Expr) -> Dim:
        return example_sizes(self._graph)[str(dim)] if dim.name in self._graph.recording.pinned else dim

    def _padded_ids(self, node: fx.Node) -> Padding | None:
        """Find ids that the model compares with its id for padding, to mask with the result."""
        graph, shape = self._graph, self._shapes[node]
        others = [dim for dim in shape if dim != self._batch]
        if len(shape) != 2 or len(others) != 1 or node.meta["tensor_meta"].dtype not in (torch.int64, torch.int32):
            return None
        tables = [user for user in node.users if graph.names[user] == "embedding"]
        for user in node.users if tables else ():
            value, source = argument(user, 1, "other"), user.meta.get("source")
            if graph.names[user] not in ("eq", "ne", "gt") or type(value) is not int:
                continue
            is_padding = value == argument(tables[0], 2, "padding_idx") or (source and "pad" in source.text.lower())
            later = graph.onward(user, lambda each: graph.names[each] not in ("cumsum", "sum", "argmax", "embedding"))
            if (is_padding or value == 0) and any(_masks(graph, each) for each in later):
                return Padding(node, self.paths[node], others[0], "ids", pad_id=value)
        return None

    def draw(self, sizes: Mapping[str, int], turn: int = 0) -> Batch:
        """Draw every input afresh."""
        return Batch(sizes, {node: self._drawn(node, sizes) for node in self.paths} | self.draw_paddings(sizes, turn))

    def draw_paddings(self, sizes: Mapping[str, int], turn: int) -> dict[fx.Node, torch.Tensor]:
        """Return the masks and the lengths. On an odd ``turn``, the last sample is shorter."""
        tensors = {}
        for node, padding in self.paddings.items():
            full, samples = dims.evaluate(padding.seq, sizes), dims.evaluate(self._batch or 1, sizes)
            # Longest first, as a packed sequence wants them. The last sample is the one that gets redrawn.
            lengths = [max(full - sample - turn % 2 * (sample == samples - 1), 1) for sample in range(samples)]
            lengths = lengths if self.padded else [full] * samples
            tensors[node] = self.told(padding, sizes, lengths, values=padding.meaning or (1, 0))
        return tensors

    def told(
        self,
        padding: Padding,
        sizes: Mapping[str, int],
        lengths: list[int],
        left: bool = False,
        values: tuple[float, float] = (1, 0),
    ) -> torch.Tensor:
        """Return the input for samples of these lengths. A mask has these ``values`` for a token and for padding."""
        meta, shape = padding.node.meta["tensor_meta"], self._shapes[padding.node]
        told = torch.tensor(lengths, device=CPU)
        if padding.kind != "lengths":
            real = torch.arange(dims.evaluate(padding.seq, sizes), device=CPU) < told[:, None]
            real = real.flip(1) if left else real
            real = real.T if shape.index(padding.seq) < shape.index(self._batch) else real
            if padding.kind == "ids":
                ids, pad = self._drawn(padding.node, sizes), padding.pad_id
                return torch.where(real, ids.masked_fill(ids == pad, int(not pad)), pad).contiguous()
            told = torch.where(real, *values)
        return told.reshape(_shape(meta.shape, sizes)).to(widened(meta.dtype)).contiguous()

    def _drawn(self, node: fx.Node, sizes: Mapping[str, int]) -> torch.Tensor:
        meta, storage = node.meta["tensor_meta"], self._storages[node]
        shape, dtype = _shape(meta.shape, sizes), widened(meta.dtype)
        value = torch.empty_strided(shape, _shape(meta.stride, sizes), dtype=dtype, device=CPU)
        is_float = dtype.is_floating_point or dtype.is_complex
        if self._tame and storage.real is not None and storage.real.shape == value.shape and not is_float:
            return value.copy_(storage.real.detach())
        if storage.values == "padded" and self._tame and value.numel():
            value.fill_(1)[(-1,) * len(shape)] = 0
            return value
        if storage.values == "arange" and shape:
            return value.copy_(torch.arange(shape[-1], device=CPU))
        if storage.values == "zeros" or (storage.values == "ones" and (self._tame or is_float)):
            return value.fill_(storage.values == "ones")
        if is_float:
            return (value.uniform_ if self._tame else value.normal_)(generator=self._generator)
        ids = self._count_of_ids(node)
        return value.random_(_SPECIAL_IDS * (ids > 4 * _SPECIAL_IDS), ids, generator=self._generator)

    def _count_of_ids(self, node: fx.Node) -> int:
        """Return the rows of the smallest table that these integers index, or the fewest classes, or else 2."""
        graph = self._graph

        def holds_ids(user: fx.Node) -> bool:
            return any(meta.dtype in (torch.int64, torch.int32) for meta in metas_in(user.meta.get("tensor_meta")))

        counts: list[Dim] = []
        for user in graph.onward(node, holds_ids):
            if graph.names[user] == "embedding":
                counts += (shape_of(argument(user, 1, "weight")) or ())[:1]
            elif graph.names[user] in ("cross_entropy", "nll_loss"):
                counts += (shape_of(argument(user, 0, "input")) or ())[:2][-1:]
        return min([*(each for each in counts if isinstance(each, int)), _MOST_IDS if counts else 2])


def _masks(graph: Graph, node: fx.Node) -> bool:
    metas = metas_in(node.meta.get("tensor_meta"))
    return graph.names[node] in _MASKING and any(meta.dtype.is_floating_point for meta in metas)


def _shape(shape: Iterable[Dim], sizes: Mapping[str, int]) -> list[int]:
    return [dims.evaluate(size, sizes) for size in shape]
