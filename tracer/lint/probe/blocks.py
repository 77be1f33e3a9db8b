"""Find the blocks that only repeat an earlier one, so that a replay can pass over them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import fx

from shapetrace.lint.graph import module_of, shape_of
from shapetrace.meta import map_leaves
from shapetrace.record.replay import after_writes, as_made


def repeats(calls: list[fx.Node]) -> dict[fx.Node, fx.Node]:
    """Map each call of a repeated block to the node whose value stands in for it.

    A repeat takes the result of the member before it in a list, and makes the calls of an earlier member. It then
    passes its input on unchanged, and its other results, such as a cache, are those of that earlier member.
    """
    order = {node: index for index, node in enumerate(calls)}
    stand_ins: dict[fx.Node, fx.Node] = {}
    firsts: dict[Any, list[fx.Node]] = {}
    shared: dict[str, set[fx.Node]] = {}  # what each module took at its first turn, besides the stream
    for path, block in _blocks(calls):
        inside = {node: index for index, node in enumerate(block)}
        if block[0] in stand_ins:
            continue
        leaving = [node for node in block if shape_of(node) and not all(each in inside for each in _readers(node))]
        taken = {as_made(each) for node in block for each in node.all_input_nodes} - inside.keys()
        alike = [
            each for each in taken if leaving and shape_of(each) == shape_of(leaving[-1]) and each.op != "get_attr"
        ]
        if not alike:
            continue
        stream = max(alike, key=lambda each: order.get(each, -1))
        parent = path.rpartition(".")[0]
        first = firsts.setdefault((parent, *(_call_text(node, inside, stream) for node in block)), block)
        follows = any(each.rpartition(".")[0] == parent for each in stream.meta.get("nn_module_stack") or ())
        # A cell that takes another input at each turn is a recurrence, in which each turn counts.
        others = {each for each in taken if each.op != "get_attr" and shape_of(each)} - {stream}
        is_recurrence = shared.setdefault(path, others) != others
        if first is not block and follows and not is_recurrence:
            stand_ins.update(zip(block, first))
            stand_ins[leaving[-1]] = stream
    return stand_ins


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the nodes that take this one's values, and not only its size or its place in the order."""
    for user in node.users:
        if user.target is after_writes:
            yield from _readers(user) if user.args[0] is node else ()
        elif "value" not in user.meta:
            yield user


def _blocks(calls: list[fx.Node]) -> list[tuple[str, list[fx.Node]]]:
    """List each run of calls inside a numbered module, outer ones first. A module that is used again has several."""
    blocks: list[tuple[str, list[fx.Node]]] = []
    running: dict[str, list[fx.Node]] = {}
    for node in calls:
        running = {
            path: running.get(path, []) for path in node.meta.get("nn_module_stack") or () if path[-1:].isdigit()
        }
        for path, block in running.items():
            blocks += [] if block else [(path, block)]
            block.append(node)
    return [(path, turn) for path, block in blocks for turn in _turns(block)]


def _turns(block: list[fx.Node]) -> list[list[fx.Node]]:
    """Split the calls of a module that runs several times in a row."""

    def place(node: fx.Node) -> tuple[Any, ...]:
        return node.meta.get("source"), node.target, module_of(node)

    start = place(block[0])
    period = next((at for at in range(1, len(block) // 2 + 1) if place(block[at]) == start), len(block))
    if len(block) % period or any(place(first) != place(second) for first, second in zip(block, block[period:])):
        return [block]
    return [block[at : at + period] for at in range(0, len(block), period)]


def _call_text(node: fx.Node, inside: dict[fx.Node, int], stream: fx.Node) -> str:
    """Describe a call without what differs between equal blocks: their weights, and numbers such as a drop rate."""

    def described(value: Any) -> Any:
        if not isinstance(value, fx.Node):
            return float if type(value) is float else value
        value = as_made(value)
        if "value" in value.meta:
            return "size"
        if value is stream or value in inside:
            return inside.get(value, "stream")
        return shape_of(value), None if value.op == "get_attr" else value.meta.get("source")

    return f"{node.target} {node.meta.get('source')} {map_leaves(described, (node.args, node.kwargs))}"
