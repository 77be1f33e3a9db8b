"""Mistakes with the batch axis: it changes size, it vanishes, or its samples mix."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from operator import mul

from torch import fx

from shapetrace.dims import Expr, free_symbols, product
from shapetrace.lint.graph import RESHAPES, Graph, argument, finding, module_of, operands, shape_of, text
from shapetrace.meta import metas_in
from shapetrace.record.recording import Finding

_MATMULS = frozenset(("linear", "matmul", "mm", "bmm", "addmm", "einsum"))
_ANY_RANK = RESHAPES | {"repeat", "tile", "expand"}
_RECURRENCES = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_BATCH_FIRST = "Pass batch_first=True to the layer, or transpose its input."
# The argument that holds the keys, and their axis of positions.
_ATTENTIONS = {
    "scaled_dot_product_attention": (1, "key", -2),
    "multi_head_attention_forward": (1, "key", 0),
    "native_multi_head_attention": (1, "key", 1),
    "transformer_encoder_layer_fwd": (0, "src", 1),
}


def resized(graph: Graph) -> Iterator[Finding]:
    """``view(-1, 400)`` where a sample has another number of elements."""
    for node in graph.calls(("view", "reshape")):
        sizes = argument(node, 1, "shape", node.kwargs.get("size"))
        before, after = shape_of(argument(node, 0, "input")), shape_of(node)
        if (sizes[0] if isinstance(sizes, (tuple, list)) and sizes else sizes) != -1 or not before or not after:
            continue
        batch, rest = before[0], after[1:]
        if batch not in graph.rows or batch in after or not rest or rest == before[-len(rest) :]:
            continue
        # Frames or tokens become rows on purpose, and then whole named axes join the batch.
        joined = next((count for count, size in enumerate(accumulate(before, mul), 1) if size == after[0]), 0)
        if joined and all(isinstance(dim, Expr) for dim in before[:joined]):
            continue
        if len(after) > 2 and free_symbols(after[0]) != free_symbols(batch):  # a small matrix for each position
            continue
        later = list(graph.onward(node, partial(_has_axis, dim=after[0])))
        is_restored = any(graph.names[user] and _has_axis(user, batch) for user in later)
        ends = ("call_module", "output") if len(after) == 2 else ("call_module",)
        if not is_restored and any(graph.names[user] in _MATMULS or user.op in ends for user in later):
            yield finding(
                "batch-resized",
                node,
                f"{graph.names[node]} turns {text(before)} into {text(after)}, so the rows are no longer the {batch} "
                f"samples: a sample has {product(before[1:])} elements and a row has {product(rest)}. "
                "flatten(1) keeps the batch, and makes a wrong size an error.",
            )


def _has_axis(node: fx.Node, dim: object) -> bool:
    return any(dim in meta.shape for meta in metas_in(node.meta.get("tensor_meta")))


def squeezed(graph: Graph) -> Iterator[Finding]:
    """``squeeze()`` with no axis, on a tensor that has the batch."""
    recording = graph.recording
    for node in graph.calls(("squeeze",)):
        before = shape_of(argument(node, 0, "input"))
        if before is None or argument(node, 1, "dim") is not None:
            continue
        # Traced at a batch of 1, the shapes have the number, and only the guard still has the name.
        guards = (each for each in recording.pinned.values() if each.source == node.meta.get("source"))
        pinned = [row for each in guards for row in graph.rows if free_symbols(row) == each.condition.symbols]
        batch = next((dim for dim in (*before, *pinned) if dim in graph.rows), None)
        users = list(graph.onward(node, lambda user: False))
        if batch is None or all(
            graph.names[user] in _ANY_RANK
            or (user.op != "output" and len(operands(user)) == 1 and shape_of(user) == ())
            for user in users
        ):
            continue
        shown = before if batch in before else (batch, *before[1:])
        axes = [axis for axis, dim in enumerate(shown) if dim == 1]
        mend = (
            f"Name the axis: squeeze({axes[0] if len(axes) == 1 else tuple(axes)})."
            if axes
            else "It has no other effect here."
        )
        yield finding(
            "batch-squeezed", node, f"squeeze() on {text(shown)} also drops the batch axis when {batch} is 1. {mend}"
        )


def mixed(graph: Graph) -> Iterator[Finding]:
    """A softmax, an attention or a recurrence that runs along the batch."""
    for node in graph.calls(("softmax", "log_softmax", "softmin", "gumbel_softmax", *_ATTENTIONS, *_RECURRENCES)):
        name = graph.names[node]
        if name in _ATTENTIONS:
            position, keyword, axis = _ATTENTIONS[name]
            shape, what, mend = shape_of(argument(node, position, keyword)), "attention", _BATCH_FIRST
            if name == "scaled_dot_product_attention" and not _is_in_a_layer(graph, node):
                mend = "It takes [batch, heads, positions, features]."
        elif name in _RECURRENCES:
            shape, what, mend = shape_of(argument(node, 0, "input")), name, _BATCH_FIRST
            if shape_of(argument(node, 1, "batch_sizes")) is not None and len(shape or ()) == 2:
                continue  # a packed sequence
            axis = int(argument(node, 8, "batch_first") is True)
            mend = "With batch_first=True it takes [batch, positions, features]." if axis else mend
        else:
            shape, what = shape_of(argument(node, 0, "input")), name
            axis = argument(node, 4 if name == "gumbel_softmax" else 1, "dim", -1 if name == "gumbel_softmax" else None)
            if not shape:
                continue
            if axis is None:  # torch's old default
                axis = 0 if len(shape) in (1, 3) else 1
            mend = "Another dim was probably meant."
            if type(axis) is int and -len(shape) <= axis < len(shape) and shape.count(shape[axis]) > 1:
                # Scores of each sample against each are a contrastive loss, unless they weigh values.
                later = graph.while_shaped(node)
                if name != "softmax" or not any(graph.names[user] in _MATMULS for user in later):
                    continue
                what, mend = (
                    "attention",
                    _BATCH_FIRST if _is_in_a_layer(graph, node) else "Put the positions where the batch is.",
                )
        if not shape or type(axis) is not int or not -len(shape) <= axis < len(shape):
            continue
        # Sequences that are packed into one axis attend under a mask, but a plain softmax there is a mistake.
        is_merged = what.endswith("softmax") and any(
            free_symbols(each) < free_symbols(shape[axis]) for each in graph.batches
        )
        if shape[axis] in graph.batches or is_merged:
            yield finding(
                "samples-mix",
                node,
                f"{what} runs along {shape[axis]}, axis {axis % len(shape)} of {text(shape)}, so each sample's result "
                f"depends on the other samples. {mend}",
            )


def lost(graph: Graph) -> Iterator[Finding]:
    """``out[-1]`` or ``mean(0)`` on ``[batch, seq, ...]``, so that the model gives a result for each position."""
    outputs = [each for node in graph.recording.graph.find_nodes(op="output") for each in node.all_input_nodes]
    if any(_has_axis(node, batch) for node in outputs for batch in graph.batches):
        return
    pairs = {tuple(meta.shape[:2]) for meta in graph.recording.inputs.values() if graph.batches & {*meta.shape[:1]}}
    for node in outputs:
        is_learnt = False
        while (shape := shape_of(node)) and len(shape) > 1 and graph.names[node] and operands(node):
            (source, before), name = operands(node)[0], graph.names[node]
            if before[:2] in pairs and before[1:] == shape and source in graph.fed:
                is_last = name == "getitem" and node.args[1] == -1
                if is_last or (is_learnt and name in ("getitem", "mean", "sum", "amax")):
                    yield finding(
                        "samples-mix",
                        node,
                        f"{'indexing' if name == 'getitem' else name} turns {text(before)} into {text(shape)}, so the "
                        f"results are no longer one for each sample. It was probably meant for axis 1, {shape[0]}.",
                    )
                break
            node, is_learnt = source, is_learnt or name == "linear"


def coincidences(graph: Graph) -> Iterator[Finding]:
    """An op that works only since the batch happens to equal another size, which leads no input."""
    recording = graph.recording
    leading = {
        meta.shape[0] for meta in recording.inputs.values() if meta.ndim and graph.batches.isdisjoint(meta.shape)
    }
    for guard in recording.checks or recording.guards:
        sides = set(guard.condition.equality or ())
        if len(batches := sides & graph.batches) != 1 or (other := (sides - batches).pop()) in (1, *leading):
            continue
        here = [node for node, name in graph.names.items() if name and module_of(node) == guard.module]
        # A recurrent layer checks its state in torch's Python, so that guard is a branch.
        is_layer = recording.modules.get(guard.module) in ("RNN", "LSTM", "GRU")
        same = [node for node in here if is_layer or node.meta.get("source") == guard.source]
        if node := next((each for each in same if graph.names[each] in _RECURRENCES), None):
            mend = "Its first state is [layers * directions, batch, features], even with batch_first=True."
        elif guard.kind == "op":
            node = next((each for each in same if graph.names[each] == str(guard.op).strip("_")), None)
            mend = "Another axis is lined up with the batch: a transpose, keepdim=True or an unsqueeze is missing."
        else:
            continue
        message = (
            f"{graph.names[node] if node else guard.op} works only because {batches.pop()} happens to equal {other}."
        )
        yield Finding("batch-coincidence", f"{message} {mend}", guard.source, guard.module, node.name if node else None)


def _is_in_a_layer(graph: Graph, node: fx.Node) -> bool:
    kinds = (kind for _, kind in (node.meta.get("nn_module_stack") or {"": ("", graph.recording.name)}).values())
    return any(getattr(kind, "__name__", kind) == "MultiheadAttention" for kind in kinds)
