"""Say what the probe's findings probably meant to be."""

from __future__ import annotations

import torch
from torch import fx

from shapetrace import dims
from shapetrace.dims import Dim
from shapetrace.lint.graph import RESHAPES, Graph, argument, axes_of, shape_of, text
from shapetrace.lint.probe.replay import Replay

SOFTMAXES = ("softmax", "log_softmax", "softmin")
REDUCTIONS = ("mean", "sum", *(f"{kind}avg_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3)))
_NORMS = ("layer_norm", "group_norm", "instance_norm")
_TOTALS = ("sum", "norm", "vector_norm", "linalg_vector_norm", "linalg_norm")
_TILES = ("repeat", "tile")
_MOVES = RESHAPES | {"transpose", "permute", "mT", "contiguous", "dropout", "to", "float"}


def mend_for_mixing(graph: Graph, replay: Replay, node: fx.Node, batch: Dim) -> str:
    """Say what was probably meant, where samples first mix at this node."""
    # The call at which the samples lost their own axis, if this one takes them in that form.
    losses, waiting = [], [node]
    for each in waiting:
        for operand in replay.operands.get(each, ()):
            if operand in replay.names and not axes_of(operand, batch) and operand not in waiting:
                waiting.append(operand)
                fed = (one for one in replay.operands[operand] if axes_of(one, batch) and one in graph.fed)
                losses += [operand] if any(fed) and shape_of(operand) is not None else []
    lost = min(losses, key=lambda each: replay.names[each] not in _TILES, default=None)
    cause = lost or node
    name, source = replay.names[cause], cause.meta.get("source")
    where = f" at {source}" if source != node.meta.get("source") else ""
    if name in _TILES:
        return f"The {name}{where} tiles the whole batch; repeat_interleave keeps a sample's copies together."
    if name in RESHAPES:
        return f"The {name}{where} moves no data, so a transpose that puts {batch} first was probably meant before it."
    if lost and not any(dims.free_symbols(dim) & dims.free_symbols(batch) for dim in shape_of(lost) or ()):
        return f"The {name}{where} runs over {batch} too; a dim= that leaves it out was probably meant."
    return f"It was probably meant to work along another axis than {batch}."


def mend_for_constant(replay: Replay, node: fx.Node, value: torch.Tensor) -> str | None:
    """Say what was probably meant, if a call looks constant in one replay, and not just at the probe's sizes."""
    shape, name = shape_of(node) or (), replay.names[node]
    if name in _NORMS:
        is_single = name == "layer_norm" and shape[-1] == 1
        is_single |= name == "group_norm" and dims.product(shape[1:]) == argument(node, 1, "num_groups")
        return "It normalizes single numbers; more features were probably meant." if is_single else None
    if name in REDUCTIONS:
        norm = _norm_before(replay, node)
        if norm and value.dim() and value.numel() and (value - value.roll(1, 0)).abs().max() < 1e-4:
            return f"It runs along the axis that the {norm} before it has normalized; another was probably meant."
        return None
    if name in ("argmax", "argmin", "cross_entropy"):
        scores, axis = shape_of(replay.operands[node][0]) or (), argument(node, 1, "dim") if name[0] == "a" else 1
        is_single = len(scores) > 1 and type(axis) is int and scores[axis] == 1
        return (
            "It chooses among 1 class; a sigmoid, or a score for each class, was probably meant." if is_single else None
        )
    if name in ("div", "truediv", "normalize") and 1 in shape and value.is_floating_point():
        is_reduced = name == "normalize" or any(replay.names.get(each) in _TOTALS for each in _divisor(replay, node))
        is_one = is_reduced and ((value.abs() - 1).abs() < 1e-4).all()
        return "It normalizes along an axis of 1; another dim was probably meant." if is_one else None
    if name not in SOFTMAXES:
        return None
    axis = argument(node, 1, "dim")
    axis = axis if type(axis) is int else int(len(shape) not in (0, 1, 3))
    if not shape or shape[axis] == 1:
        return "It runs along an axis of 1; another dim, or a sigmoid, was probably meant."
    if value.shape[axis] > 1 and torch.equal(value, value.roll(1, axis)):
        return "Its scores are equal along that axis; another dim was probably meant."
    return None


def _divisor(replay: Replay, node: fx.Node) -> list[fx.Node]:
    """Return the last few calls that made a divisor, such as a norm, its ``clamp`` and its ``expand``."""
    found = replay.operands[node][1:2]
    while 0 < len(found) < 3 and replay.operands.get(found[-1]):
        found.append(replay.operands[found[-1]][0])
    return found


def _norm_before(replay: Replay, node: fx.Node) -> str | None:
    """Name the softmax or the norm whose result only this call takes, if there is one."""
    while replay.operands.get(node) and sum("value" not in each.meta for each in replay.operands[node][0].users) == 1:
        name = replay.names.get(node := replay.operands[node][0], "")
        if name in (*_NORMS, "softmax", "div", "truediv"):  # a norm that is written out ends in a division
            return "division" if "div" in name else name
        if name not in _MOVES:
            break
    return None


def call_text(replay: Replay, node: fx.Node) -> str:
    """Name a call and its result: "mean to [batch, 8]"."""
    name = replay.names[node]
    if name == "getitem" and shape_of(node.args[0]) is None:  # one of several results
        name = replay.names.get(replay.operands[node][0], name)
    return f"{'indexing' if name == 'getitem' else name} to {text(shape_of(node) or ())}"
