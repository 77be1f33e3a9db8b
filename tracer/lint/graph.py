"""The questions that the passes ask of a graph. Ops are known by name, so a loaded trace answers as a live one does."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

from torch import fx

from shapetrace.dims import Dim, Expr
from shapetrace.meta import TensorMeta, target_name
from shapetrace.record.recording import Finding, Recording, Source
from shapetrace.record.specs import BATCH_NAME

_T = TypeVar("_T")
Shape = tuple[Dim, ...]

# The names of the inputs that tell which positions are padding.
MASK_NAME = re.compile(r"mask|(?<![a-z])(pad|padding|valid|keep)(?![a-z])", re.IGNORECASE)
LENGTHS_NAME = re.compile(r"(?<![a-z])(seq)?len(gth)?s?$", re.IGNORECASE)

RESHAPES = frozenset(("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten"))


class Graph:
    """A recording's forward graph, with its calls listed by name."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.named: dict[str, fx.Node] = {node.name: node for node in recording.graph.nodes}
        self.names: dict[fx.Node, str] = dict.fromkeys(self.named.values(), "")
        self._calls: dict[str, list[tuple[int, fx.Node]]] = defaultdict(list)
        known: dict[int, str] = {}
        for index, node in enumerate(self.named.values()):
            if node.op in ("call_function", "call_method") and "tensor_meta" in node.meta:
                name = known.get(id(node.target)) or known.setdefault(id(node.target), name_of(node.target))
                if name != "after_writes":  # no call of the model's
                    self._calls[name].append((index, node))
                    self.names[node] = name

    def calls(self, names: Iterable[str]) -> list[fx.Node]:
        """The calls of these ops that yield tensors. In-place and reflected forms go by the plain name."""
        return [node for _, node in sorted(each for name in names for each in self._calls.get(name, ()))]

    def distinct(self, names: Iterable[str], judge: Callable[[fx.Node], _T]) -> Iterator[tuple[fx.Node, _T]]:
        """The calls that ``judge`` has something on. It may read only shapes, so it is asked once for all repeats."""
        verdicts: dict[int, _T] = {}
        for node in self.calls(names):
            if (key := id(node.meta.get("call", node))) not in verdicts:
                verdicts[key] = judge(node)
            if verdicts[key]:
                yield node, verdicts[key]

    @cached_property
    def batches(self) -> set[Dim]:
        """The symbols that count samples: those named so (torch writes N), or else the first axis of images."""
        symbols = [each for each in self.recording.symbols.values() if each.origin == "input"]
        named: set[Dim] = {each.formula for each in symbols if BATCH_NAME.fullmatch(str(each.formula))}
        return named or {dim for dim in self._leading(2) if str(dim) == "N"} or self._leading(4)

    @cached_property
    def rows(self) -> set[Dim]:
        """The batch, or where nothing says which that is, the first axis of each input."""
        return self.batches or self._leading(2)

    def _leading(self, rank: int) -> set[Dim]:
        firsts = (meta.shape[0] for meta in self.recording.inputs.values() if meta.ndim >= rank)
        return {dim for dim in firsts if isinstance(dim, Expr) and dim.name is not None}

    @cached_property
    def fed(self) -> set[fx.Node]:
        """The tensors that are computed from an input's values."""
        fed: set[fx.Node] = set()
        for node in self.names:
            if node.op == "placeholder" or ("tensor_meta" in node.meta and not fed.isdisjoint(node.all_input_nodes)):
                fed.add(node)
        return fed

    def while_shaped(self, start: fx.Node) -> list[fx.Node]:
        """The users of a tensor, followed for as long as they keep its shape."""
        shape = shape_of(start)
        return list(self.onward(start, lambda user: shape_of(user) == shape))

    def onward(self, start: fx.Node, passes: Callable[[fx.Node], bool]) -> Iterator[fx.Node]:
        """The users of a tensor, and theirs in turn for each that ``passes``. Reading a size is no use."""
        seen, waiting = {start}, [start]
        for node in waiting:
            for user in node.users:
                if user not in seen and "value" not in user.meta:
                    seen.add(user)
                    yield user
                    if passes(user):
                        waiting.append(user)


def name_of(target: Any) -> str:
    """Return the plain name of an op, which is the same for all its spellings."""
    text = getattr(target, "text", None) or target_name(target)  # a loaded target is its text
    name = (text.split(".")[1] if text.startswith("aten.") else text.rpartition(".")[2]).strip("_")
    return name[1:] if re.fullmatch("[ir](add|sub|mul|truediv|matmul)", name) else name


def shape_of(value: Any) -> Shape | None:
    """The shape of a node that yields one tensor."""
    meta = value.meta.get("tensor_meta") if isinstance(value, fx.Node) else None
    return tuple(meta.shape) if isinstance(meta, TensorMeta) else None


def axes_of(node: fx.Node, dim: Dim) -> list[int]:
    return [axis for axis, size in enumerate(shape_of(node) or ()) if size == dim]


def operands(node: fx.Node) -> list[tuple[fx.Node, Shape]]:
    return [(each, shape) for each in node.all_input_nodes if (shape := shape_of(each)) is not None]


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    if position < len(node.args):
        return node.args[position]
    return node.kwargs.get(name, node.kwargs.get("axis", default) if name == "dim" else default)


def text(shape: Sequence[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def trail_of(node: fx.Node) -> tuple[Source, ...]:
    """The user's lines that were running when a node was made, outermost first."""
    source = node.meta.get("source")
    return (*node.meta.get("callers", ()), source) if source else ()


def module_of(node: fx.Node) -> str:
    return next(reversed(node.meta.get("nn_module_stack") or [""]))


def finding(code: str, node: fx.Node, message: str) -> Finding:
    return Finding(code, message, node.meta.get("source"), module_of(node), node.name)
