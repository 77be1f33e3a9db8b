"""A broadcast that pairs every element of an axis with every other: ``[batch, 1] - [batch]``."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from torch import fx

from shapetrace.dims import Dim
from shapetrace.lint.graph import RESHAPES, Graph, Shape, finding, operands, shape_of, text
from shapetrace.record.recording import Finding

_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss", "margin_ranking_loss")
_BROADCASTS = (
    *("add", "sub", "subtract", "mul", "multiply", "div", "divide", "truediv", "true_divide", "pow", "xlogy"),
    *("eq", "ne", "lt", "le", "gt", "ge", "isclose", "and", "or", "xor", "logical_and", "logical_or"),
    *("min", "max", "minimum", "maximum", "where", "lerp", "addcmul", "addcdiv", "broadcast_tensors"),
    *_LOSSES,
)
_READS_PAIRS = ("diag", "diagonal", "trace", "getitem", "gather", "softmax", "log_softmax", "cross_entropy")


class _Crossing(NamedTuple):
    """A call whose operands each have ``dim`` where the other has 1. ``long`` has at least the axes of ``short``."""

    node: fx.Node
    long: fx.Node
    short: fx.Node
    dim: Dim
    result: Shape


def crossed(graph: Graph) -> Iterator[Finding]:
    crossings = list(_crossings(graph))
    tables = {each for crossing in crossings for each in (crossing.node, *graph.while_shaped(crossing.node))}
    for crossing in crossings:
        if _is_accident(graph, crossing, tables):
            node, long, short, dim, result = crossing
            name = next((graph.names[user] for user in _losses(graph, node)), graph.names[node])
            first, second = (text(shape) for each, shape in operands(node) if each in (long, short))
            many, few = shape_of(long) or (), shape_of(short) or ()
            is_squeezed = tuple(size for size in many if size != 1) == few
            mend = (
                f"squeeze {text(many)} to {text(few)}" if is_squeezed else f"give {text(few)} the axes of {text(many)}"
            )
            yield finding(
                "crossed-broadcast",
                node,
                f"{name} broadcasts {first} with {second} to {text(result)}, which pairs each of "
                f"the {dim} elements with every other. To pair them one to one, {mend}.",
            )


def indexed(graph: Graph) -> Iterator[Finding]:
    """``worth[:, action]``, which gives each sample the choice of every other."""

    def doubled(node: fx.Node) -> Dim | None:
        index, before, after = _index(node), shape_of(node.args[0]) or (), shape_of(node) or ()
        is_choice = len(index) > 1 and index[0] == slice(None)
        if is_choice and before[:1] == shape_of(index[1]) and before[0] in graph.batches:
            return before[0] if before.count(before[0]) == 1 and after.count(before[0]) == 2 else None
        return None

    for node, batch in graph.distinct(("getitem",), doubled):
        # Such a table is meant where its diagonal is taken, or where the other samples serve as negatives.
        if _index(node)[1] in graph.fed and not any(
            graph.names[each] in _READS_PAIRS for each in graph.while_shaped(node)
        ):
            yield finding(
                "crossed-broadcast",
                node,
                f"indexing {text(shape_of(node.args[0]) or ())} with a colon and [{batch}] gives "
                f"{text(shape_of(node) or ())}, which pairs each sample with the index of every other. "
                f"To pair them one to one, write arange({batch}) for the colon.",
            )


def _crossings(graph: Graph) -> Iterator[_Crossing]:
    for node, _ in graph.distinct(_BROADCASTS, _may_cross):
        for pair in combinations(operands(node), 2):
            (short, few), (long, many) = sorted(pair, key=lambda each: len(each[1]))
            padded = (1,) * (len(many) - len(few)) + few
            dim = _crossing(many, padded)
            # Operands of one rank were lined up by hand, which no loss function asks for.
            if dim is None or (len(few) == len(many) and not _losses(graph, node)):
                continue
            if not isinstance(dim, int) or {short, long} <= graph.fed:
                yield _Crossing(node, long, short, dim, tuple(a if b == 1 else b for a, b in zip(many, padded)))


def _may_cross(node: fx.Node) -> bool:
    """Each of two crossing operands is smaller than the result."""
    return sum(shape != shape_of(node) for _, shape in operands(node)) > 1


def _crossing(long: Shape, short: Shape) -> Dim | None:
    """A size that each shape has where the other has 1."""
    own = [a for a, b in zip(long, short) if b == 1 and a != 1]
    return next((b for a, b in zip(long, short) if a == 1 and b in own), None)


def _losses(graph: Graph, node: fx.Node) -> list[fx.Node]:
    users = (
        graph.onward(node, lambda user: graph.names[user] == "getitem")
        if graph.names[node] == "broadcast_tensors"
        else ()
    )
    return [each for each in (node, *users) if graph.names[each] in _LOSSES]


def _is_accident(graph: Graph, crossing: _Crossing, tables: set[fx.Node]) -> bool:
    """``tables`` are the results of every crossing, and what is made of them."""
    node, long, short, dim, result = crossing
    if _losses(graph, node):
        return True
    later = graph.while_shaped(node)
    made = _where_the_axis_was_added(graph, long)
    if made is not None:
        # An axis that is added by hand asks for a table of pairs, unless it all ends in the mean error of two tensors.
        names = {graph.names[user] for user in later}
        is_error = (
            graph.names[node] == "sub"
            and names & {"mean", "sum"}
            and names <= {"pow", "square", "abs", "mul", "mean", "sum"}
        )
        ends = all(shape_of(user) in (result, ()) for user in later)
        is_idiom = graph.names[made] == "getitem" and made.meta.get("source") == node.meta.get("source")
        return bool(is_error and ends) and dim in graph.rows and not is_idiom and short not in made.all_input_nodes
    # As in |x|^2 + |y|^2 - 2xy, a table that meets another table of pairs was meant.
    return not any(other not in tables and shape.count(dim) > 1 for user in later for other, shape in operands(user))


def _where_the_axis_was_added(graph: Graph, node: fx.Node) -> fx.Node | None:
    """The ``unsqueeze``, ``[:, None]`` or reshape that gave this tensor an axis of 1, if one did."""
    shape = shape_of(node) or ()
    while (name := graph.names[node]) and (sources := operands(node)):
        # The index of a gather has the shape of its result, and says nothing of what is meant by that.
        same = [] if name in ("gather", "take_along_dim") else [source for source, before in sources if before == shape]
        if not same:
            is_added = name in ("unsqueeze", "getitem", "expand", "t", "T", *RESHAPES)
            return (
                node
                if is_added and (name != "getitem" or len(sources[0][1]) < len(shape) or None in _index(node))
                else None
            )
        node = same[0]
    return None


def _index(node: fx.Node) -> tuple[object, ...]:
    index = node.args[1]
    return index if isinstance(index, tuple) else (index,)
