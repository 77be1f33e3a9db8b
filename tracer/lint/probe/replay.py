"""Run a trace's forward pass on the CPU, node by node, with drawn weights and within limits of work and memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import fx

from shapetrace import dims
from shapetrace.compat import internals
from shapetrace.lint.graph import Graph, name_of
from shapetrace.lint.probe import limits
from shapetrace.lint.probe.blocks import repeats
from shapetrace.lint.probe.weights import FEATURES, PRODUCTS, Weights, widened
from shapetrace.meta import CPU, Real, map_leaves, number_at
from shapetrace.record.program import Definition, Expectation, Program
from shapetrace.record.recheck import is_expected
from shapetrace.record.replay import TRAINING, as_made, assign_data, call_seeded, on_cpu

_GAINS = ("layer_norm", "group_norm")
_MANY = 1024
_CASTS = {"cuda": "cpu", "half": "float", "bfloat16": "float", "pin_memory": "cpu"}


class NotReplayed(Exception):
    """The graph cannot run on these inputs. The message says why."""


class OverLimit(NotReplayed):
    """Other inputs would not help."""


class Batch(NamedTuple):
    """The inputs of one replay, by placeholder."""

    sizes: Mapping[str, int]
    tensors: dict[fx.Node, torch.Tensor]
    seed: int = 0  # of the model's own random draws
    jitter: bool = False  # products are rounded in another way, as a kernel may do for another layout


class Replay:
    """The calls of the forward pass, with those inside leaf modules and without repeated blocks."""

    def __init__(self, graph: Graph, program: Program, work_done: int = 0) -> None:
        self._lineage = lineage = program.lineage
        self._weights, self._guards = Weights(lineage.storages), graph.recording.guards
        self.work_done, self._work = work_done, dict[frozenset[Any], list[int]]()  # of each call, by the sizes
        self._draws: dict[fx.Node, bool] = {}  # whether a call takes random numbers
        self._checked: dict[str, Any] = {}  # for a size that data decides: from where on to predict the memory again
        self.kept: tuple[Batch, dict[fx.Node, Any]] | None = None  # the results that most comparisons start from
        self._gains: dict[fx.Node, float] = {}
        ours = (node for node in lineage.order if lineage.shown(node) in graph.names)
        forward = list(takewhile(lambda node: node.target not in TRAINING, ours))
        leaves = set(lineage.leaves.values())
        calls = [node for node in forward if node.op.startswith("call") and "value" not in node.meta]
        calls = [node for node in calls if node not in leaves and node not in lineage.inside]
        rescaled = {node: node.all_input_nodes[0] for node in calls if self._weights.is_rescaled(node)}
        self._stand_ins = repeats(calls) | lineage.inside | rescaled
        self.calls = [node for node in calls if node not in self._stand_ins]
        self.names = {node: name_of(node.target) for node in self.calls}
        self.operands = {node: [*map(self.resolved, node.all_input_nodes)] for node in self.calls}
        outputs = (each for node in graph.recording.graph.find_nodes(op="output") for each in node.all_input_nodes)
        self.outputs = list(dict.fromkeys(map(self.resolved, outputs)))
        self._narrowed = {node for node, name in self.names.items() if self._weights.narrowed(node, name)}
        self._last_use = {each: node for node in self.calls for each in (node, *self.operands[node])}
        self._defined: dict[fx.Node, list[tuple[str, Definition]]] = defaultdict(list)
        for name, definition in program.definitions.items():
            self._defined[self.resolved(definition.node)].append((name, definition))
        self._expected: dict[fx.Node, list[Expectation]] = defaultdict(list)
        for each in program.expectations:
            subject = each.subject if isinstance(each.subject, fx.Node) else each.after
            if subject not in self._stand_ins or subject in lineage.inside:
                self._expected[self.resolved(subject)].append(each)
        for node in self.calls:
            if "rule" in node.meta and node.meta["rule"].way == "module":
                raise OverLimit(f"{self.names[node]} has a rule that gives shapes alone")

    def resolved(self, node: fx.Node) -> fx.Node:
        """Return the node that holds this one's value in a replay."""
        while (node := as_made(node)) in self._stand_ins:
            node = self._stand_ins[node]
        return node

    def ancestors(self, node: fx.Node) -> set[fx.Node]:
        """Return the node and all that its value may depend on, through writes in place too."""
        found, storages = {node}, self._lineage.storages
        for each in (waiting := [node]):
            writers = storages[each].writers if each in storages else ()
            new = {*self.operands.get(each, ()), *map(self.resolved, filter(None, writers))} - found
            found |= new
            waiting += new
        return found

    @property
    def is_random(self) -> bool:
        """Whether a replay so far has taken random numbers."""
        return any(self._draws.values())

    def is_weight(self, node: fx.Node) -> bool:
        """Whether a node is a weight, or a view or a cast of one."""
        return self._weights.behind(node) is not None

    def made_up_buffer(self, node: fx.Node) -> str | None:
        """Name the buffer without values that a node views, if there is one and it holds no indices."""
        storage = self._weights.behind(node)
        if storage is None or storage.meta.dtype in (torch.int64, torch.int32):
            return None
        return storage.name if storage.kind == "buffer" and storage.real is None else None

    def work_at(self, sizes: Mapping[str, Any]) -> list[int]:
        """Predict the work of each call, and refuse sizes at which it would take too much memory."""
        if (key := frozenset(sizes.items())) in self._work:
            return self._work[key]
        prediction, storages = limits.Prediction(self._weights, self.names, sizes), self._lineage.storages
        # A tensor's memory lasts for as long as any view of it is used.
        ends = {storages.get(each, each): node for node in self.calls for each in (node, *self.operands[node])}
        kept = {storages.get(node, node) for node in self.outputs}
        alive, freed = 0, defaultdict[fx.Node, int](int)
        drawn: set[fx.Node] = set()
        for node in self.calls:
            for weight in {each for each in self.operands[node] if each.op == "get_attr" and each in storages} - drawn:
                drawn.add(weight)
                alive += (new := self._weights.own_bytes(weight))
                freed[ends[storages[weight]]] += new
            new = prediction.result_bytes(node)
            if (storage := storages.get(node, node)) in kept:
                alive += 3 * new // 2  # it stays to the end, and so does that of the first replay
            else:
                alive += new
                freed[ends[storage]] += new
            if alive + prediction.passing_bytes(node) // 2 > limits.MOST_BYTES:  # the other replay waits meanwhile
                at = ", ".join(f"{name}={size}" for name, size in sizes.items())
                raise OverLimit(f"{self._described(node)} would take it past its 2 GiB of memory at {at}")
            alive -= freed[node]
        return self._work.setdefault(key, [*map(prediction.work, self.calls)])

    def run(self, batch: Batch) -> Iterator[tuple[fx.Node, Any]]:
        """Yield each call with its value. A later call may still change that value in place."""
        sizes: dict[str, Any] = dict(batch.sizes)
        values: dict[fx.Node, Any] = {node: each.clone() for node, each in batch.tensors.items()}

        def value(node: fx.Node) -> Any:
            if "value" in node.meta:
                return number_at(node.meta["value"], sizes)
            if (node := self.resolved(node)) not in values:
                values[node] = self._weights.value(self._lineage.storages[node])
                self._check(node, values[node], sizes)
            return values[node]

        self._require_guards(sizes)
        work = self.work_at(batch.sizes)
        if self.work_done + sum(work) > limits.MOST_WORK:
            raise OverLimit("it would take more than its limit of work, which is 10 to 40 seconds of one core")
        for node in batch.tensors:
            self._check(node, values[node], sizes)
        for index, node in enumerate(self.calls):
            self.work_done += work[index]
            try:
                args, kwargs = map_leaves(_in_float32, fx.map_arg((node.args, node.kwargs), value))
                # A mode slows each op, so it is only for the calls that the first replay saw draw.
                watching = internals.DispatchMode(partial(self._run_op, node, 2 * index + batch.seed))
                with internals.only_modes(None, watching) if self._draws.get(node, True) else nullcontext():
                    values[node] = self._call(node, args, kwargs, batch.jitter)
            except NotReplayed:
                raise
            except Exception as error:
                cause = str(error).strip().partition("\n")[0].rstrip(".")
                raise NotReplayed(f"{self._described(node)} fails on random inputs: {cause}") from None
            self._draws.setdefault(node, False)
            self._check(node, values[node], sizes)
            yield node, values[node]
            for each in (node, *self.operands[node]):
                if self._last_use[each] is node:
                    values.pop(each, None)
        self._require_guards(sizes)  # with the sizes that data has decided

    def results(self, batch: Batch, nodes: Collection[fx.Node]) -> dict[fx.Node, Any]:
        """Return the values of these nodes once the whole pass has run."""
        known = self.kept[1] if self.kept and self.kept[0] is batch else {}
        pairs = known.items() if known.keys() >= set(nodes) else self.run(batch)
        return {node: value for node, value in pairs if node in nodes}

    def _require_guards(self, sizes: Mapping[str, int]) -> None:
        for guard in self._guards:
            if dims.substitute(guard.condition, sizes) is False:
                raise NotReplayed(f"its inputs break the guard {guard}")

    def _call(self, node: fx.Node, args: Any, kwargs: dict[str, Any], jitter: bool) -> Any:
        name, target = self.names[node], node.target
        if name == "batch_norm":
            # In training it mixes samples on purpose. A fixed gain keeps the signal at the size that it would have.
            input = args[0] if args else kwargs["input"]
            if node not in self._gains:
                self._gains[node] = 1 / (float(input.square().mean().sqrt()) or 1)
            return input * self._gains[node]
        if name in _GAINS and "weight" in kwargs:
            kwargs["weight"] = None  # gains start at 1, and a mean over the normalized axis is constant then
        if target is assign_data:
            return assign_data(args[0], args[1].clone())
        if isinstance(target, str):
            target = getattr(torch.Tensor, _CASTS.get(target, target))
        kwargs.pop("generator", None)
        if node in self._narrowed:
            at, axis, results_axis = PRODUCTS[name]
            features = args[at].shape[axis]
            args = [*args[:at], self._weights.part(args[at], axis), *args[at + 1 :]]
            if name == "addmm":  # leave the bias out
                target, args, kwargs = torch.mm, args[1:], {}
            elif axis == 0:
                args[2:3] = [None]
                kwargs.pop("bias", None)
        result = target(*args, **kwargs)
        if jitter and name in PRODUCTS and result.is_floating_point():
            result += _rounding(result)
        if node in self._narrowed:
            rest = result.narrow(results_axis, 0, features % FEATURES)
            return torch.cat([result] * (features // FEATURES) + [rest], results_axis)
        return result

    def _run_op(self, node: fx.Node, seed: int, op: Any, args: Any, kwargs: Any) -> Any:
        """Run an ATen op. Dropout keeps everything, inside fused layers too."""
        if torch.Tag.nondeterministic_seeded in op.tags:
            self._draws[node] = True
        if op.overloadpacket is torch.ops.aten.bernoulli_:
            return args[0].fill_(1)
        return call_seeded(seed, op, args, kwargs)

    def _check(self, node: fx.Node, value: Any, sizes: dict[str, Any]) -> None:
        """Learn the sizes that this value decides, and test what the trace assumed of it."""
        for name, definition in self._defined.get(node, ()):
            sizes[name] = definition.take(value)
            if sizes[name] > self._checked.get(name, _MANY):
                self._checked[name] = 2 * sizes[name]
                self.work_at(sizes)
        for each in self._expected.get(node, ()):
            subject = each.subject
            if isinstance(subject, fx.Node):
                holds = is_expected(value, each.value)
            elif isinstance(subject, Real):
                holds = not subject.symbols() <= sizes.keys() or subject.evaluate(sizes) == each.value
            else:
                holds = dims.substitute(subject, sizes) is not False
            if not holds:
                place = f" at {each.place.source}" if each.place.source else ""
                raise NotReplayed(f"its inputs break the assumption{place} that {each.text}")

    def _described(self, node: fx.Node) -> str:
        return self.names[node] + (f" at {source}" if (source := node.meta.get("source")) else "")


def _rounding(tensor: torch.Tensor) -> torch.Tensor:
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0), dtype=tensor.dtype, device=CPU)
    return noise.mul_(tensor).mul_(1e-6)


def _in_float32(leaf: Any) -> Any:
    return widened(leaf) if isinstance(leaf, torch.dtype) else on_cpu(leaf)
