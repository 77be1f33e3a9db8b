"""Weights that ``.cuda()``, the optimizer or the gradient never reach."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import fx

from shapetrace.lint.classes import assignment, classes_around, is_read_elsewhere
from shapetrace.lint.graph import Graph, finding, operands, text, trail_of
from shapetrace.meta import metas_in
from shapetrace.record.recording import Finding, Source

CODES = _UNREGISTERED, _NO_GRADIENT = "unregistered", "no-gradient"
_MISSED = ".cuda(), state_dict() and the optimizer miss it"
_READS_NO_VALUE = re.compile(r"new_\w+|\w+_(like|as)")
_NAMELESS = re.compile(r"_parameter[0-9]+")


def _lineage(path: str) -> list[str]:
    """``a``, ``a.b`` and ``a.b.c``."""
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def _alike(path: str) -> tuple[str, ...]:
    """The same for the members of a list, which share a mistake."""
    return tuple("" if part.isdigit() else part for part in path.split("."))


def _reads(graph: Graph, under: tuple[str, ...] = ("",)) -> Iterator[tuple[str, fx.Node, fx.Node]]:
    """Each path with such a start that the graph reads, with its node and the first call that uses it."""
    for node in graph.names:
        if node.op in ("get_attr", "call_module") and str(node.target).startswith(under):
            users = [node] if node.op == "call_module" else [user for user in node.users if "value" not in user.meta]
            if users:
                yield str(node.target), node, users[0]


def _more(paths: list[str]) -> str:
    return paths[0] + (f" (and {len(paths) - 1} more like it)" if len(paths) > 1 else "")


def unregistered(graph: Graph) -> Iterator[Finding]:
    recording = graph.recording
    groups: dict[tuple[str, ...], dict[str, tuple[fx.Node, fx.Node]]] = defaultdict(dict)
    for path, node, user in _reads(graph, tuple(recording.unregistered)) if recording.unregistered else ():
        held = next((each for each in _lineage(path) if each in recording.unregistered), None)
        if held is not None and (held != path or node.op == "call_module" or _must_move(graph, node)):
            groups[_alike(held)].setdefault(held, (node, user))
    for group in groups.values():
        path, (node, user) = next(iter(group.items()))
        meta = node.meta.get("tensor_meta")
        if node.target != path or node.op == "call_module":
            what, mend = (
                f"the layer {_more(list(group))}",
                "Assign it to self, or use an nn.ModuleList or nn.ModuleDict.",
            )
        else:
            what = f"the tensor {_more(list(group))}, {text(meta.shape)}," if meta else _more(list(group))
            mend = "Make it an nn.Parameter, or keep it in an nn.ParameterList."
            if not (meta and meta.requires_grad):
                mend = "Use register_buffer, or nn.Parameter if it should learn."
        message = f"{what} is used but not registered, so {_MISSED}. {mend}"
        yield finding(_UNREGISTERED, user, message)


def from_outside(graph: Graph) -> Iterator[Finding]:
    """A ``forward`` that uses a global layer, whose weights the tracer can only number."""
    for path, node, user in _reads(graph) if any(map(_NAMELESS.fullmatch, graph.recording.weights)) else ():
        if _NAMELESS.fullmatch(path) and _learns(node) and _functions(user)[:1] == ["forward"]:
            message = f"this {graph.names[user] or 'call'} uses a parameter from outside the model, so {_MISSED}."
            yield finding(_UNREGISTERED, user, f"{message} Assign it, or its layer, to self in __init__.")


def made_anew(graph: Graph) -> Iterator[Finding]:
    """A layer or an ``nn.Parameter`` that is made inside ``forward``: a new tensor, detached, that requires grad."""
    for node in graph.calls(("requires_grad",)):
        # FSDP makes a parameter of each weight that it gathers.
        if graph.recording.mesh or "forward" not in _functions(node) or node in graph.fed:
            continue
        origin = detached = node.all_input_nodes[0]
        while graph.names[origin] and operands(origin):
            origin = operands(origin)[0][0]
        if graph.names[detached] == "detach" and graph.names[origin] and _learns(node) and _is_applied(graph, node):
            message = "a layer or parameter is made here on every call, so it starts afresh each time and never learns."
            yield finding(_UNREGISTERED, node, f"{message} Make it in __init__.")


def _is_applied(graph: Graph, weight: fx.Node) -> bool:
    return any(user in graph.fed for user in graph.onward(weight, lambda user: user not in graph.fed))


def _functions(node: fx.Node) -> list[str]:
    return [line.function for line in trail_of(node)]


def _learns(node: fx.Node) -> bool:
    return any(meta.requires_grad for meta in metas_in(node.meta.get("tensor_meta")))


def _moves(graph: Graph, node: fx.Node) -> bool:
    """Whether a call puts a tensor on some device, and does not merely cast it."""
    if graph.names[node] == "to":
        return "device" in node.kwargs or any(not isinstance(each, (torch.dtype, bool)) for each in node.args[1:])
    return graph.names[node] in ("type_as", "cuda")


def _must_move(graph: Graph, node: fx.Node) -> bool:
    """False for a constant that works where it is: a scalar, an index, or one that the model moves itself."""
    meta = node.meta.get("tensor_meta")
    if meta is None or meta.requires_grad:
        return meta is not None
    if any(_moves(graph, user) and user.args[0] is node for user in node.users):
        return False  # the model may keep the result in its place, and on the CPU that is the same tensor

    def stays(user: fx.Node) -> bool:
        return user not in graph.fed and not _moves(graph, user)

    def is_index(user: fx.Node) -> bool:
        return graph.names[user] == "getitem" and user.args[0] in graph.fed

    def meets_data(user: fx.Node) -> bool:
        ours = [each for each in user.all_input_nodes if each in reached]
        is_scalar = all(each.ndim == 0 for source in ours for each in metas_in(source.meta.get("tensor_meta")))
        return (
            user in graph.fed
            and user.op != "output"
            and not _moves(graph, user)
            and not is_index(user)
            and not is_scalar
        )

    later = list(graph.onward(node, stays))
    reached = {node, *filter(stays, later)}
    return any(map(meets_data, later))


def without_gradient(graph: Graph) -> Iterator[Finding]:
    """One finding for the largest module whose trainable parameters all go without."""
    recording = graph.recording
    if recording.backward_graph is None or recording.error is not None:
        return
    trainable = [path for path, (meta, kind) in recording.weights.items() if kind == "parameter" and meta.requires_grad]
    idle = [path for path in trainable if path not in recording.grads]
    if not idle:
        return
    learning = {owner for path in recording.grads for owner in _lineage(path)}
    reads = {path: (node, user) for path, node, user in reversed(list(_reads(graph)))}
    groups: dict[tuple[str, ...], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    # A step that calls backward itself leaves whole models out on purpose: a teacher, a critic, an average.
    is_written = any(node.op == "call_method" and node.target == "backward" for node in graph.names)
    for path in idle:
        owner = next((each for each in _lineage(path) if each not in learning), path)
        if is_written and "." not in owner:
            continue
        groups[_alike(owner)][owner].append(path)
    for group in groups.values():
        owner, paths = next(iter(group.items()))
        what = _more(list(group))
        if paths == [owner]:
            what += f", {text(recording.weights[owner].meta.shape)},"
        freeze = "If that is meant, freeze it with requires_grad_(False)."
        read = next((reads[each] for path in paths for each in reversed(_lineage(path)) if each in reads), None)
        if read is None:
            source, is_optional = _definition(graph, owner)
            if not is_optional:
                message = f"{what} gets no gradient, as the step never uses it. {freeze}"
                yield Finding(_NO_GRADIENT, message, source, owner.rpartition(".")[0])
        elif cut := _cut(graph, read[0]):
            is_off = "call" in cut.meta and not cut.meta["call"].modes.grad
            why = "it runs under no_grad" if is_off else f"none flows back through this {graph.names[cut]}"
            yield finding(_NO_GRADIENT, cut, f"{what} gets no gradient, as {why}. {freeze}")
        else:
            yield finding(
                _NO_GRADIENT, read[1], f"{what} gets no gradient, as the loss does not depend on it. {freeze}"
            )


def _cut(graph: Graph, weight: fx.Node) -> fx.Node | None:
    """The first call whose result has no gradient, on the way from a weight."""
    cuts = [user for user in graph.onward(weight, _learns) if graph.names[user] and not _learns(user)]
    return min(cuts, key=lambda cut: bool(_READS_NO_VALUE.fullmatch(graph.names[cut])), default=None)


def _definition(graph: Graph, path: str) -> tuple[Source | None, bool]:
    """The line that assigns a module or parameter, in the class of the nearest owner whose code ran.

    With it, whether that class uses it on a path that the step did not take, as for an optional input.
    """
    parts = path.split(".")
    for depth in reversed(range(len(parts))):
        for source in _lines_of(graph, ".".join(parts[:depth])):
            for kind in classes_around(source):
                if found := assignment(kind, source.file, parts[depth]):
                    return found, depth == len(parts) - 1 and is_read_elsewhere(kind, source.line, parts[depth])
    return next(_lines_of(graph, ""), None), False


def _lines_of(graph: Graph, module: str) -> Iterator[Source]:
    """The lines that were running at the first call inside a module, outermost first."""
    for node, name in graph.names.items():
        if name and (not module or module in (node.meta.get("nn_module_stack") or ())):
            yield from trail_of(node)
            return
