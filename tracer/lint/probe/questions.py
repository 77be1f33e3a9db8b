"""The questions that the probe asks of a model, and the words for what it finds."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import product

import torch
from torch import fx

from shapetrace import dims
from shapetrace.dims import Dim, Expr
from shapetrace.lint.batch import lost
from shapetrace.lint.graph import Graph, axes_of, module_of, shape_of
from shapetrace.lint.probe.advice import REDUCTIONS, SOFTMAXES, call_text, mend_for_constant, mend_for_mixing
from shapetrace.lint.probe.causal import ATTENTIONS, CausalMasks
from shapetrace.lint.probe.comparison import BLOCKED, Comparison, Part, blame, differ, failing, merged_along, whole
from shapetrace.lint.probe.inputs import Inputs, Padding, example_sizes, input_shapes, small_sizes
from shapetrace.lint.probe.replay import Batch, NotReplayed, OverLimit, Replay
from shapetrace.meta import TraceError
from shapetrace.record.program import Program
from shapetrace.record.recording import Finding

_SHUFFLES = ("randperm", "randint", "multinomial")
_PADDING = re.compile(r"mask|attention_mask|\w*pad\w*_mask|lengths")
_CHANGED = 2  # positions that count as the future, and the fewest that count as padding
_TOKENS = 2  # in a padded sample. With few, a zero for the padding shows in a maximum.
_MUCH_WORK = 10**9  # of one replay. Beyond it, two samples have to do.


class Questions:
    """Replays one graph on changed inputs, and judges its results."""

    def __init__(self, graph: Graph, program: Program, work_done: int = 0) -> None:
        self._graph, self._program, self._replay = graph, program, Replay(graph, program, work_done)
        given = {dim for meta in graph.recording.inputs.values() for dim in meta.shape}
        self._batch: Dim | None = min(graph.batches & given, key=str, default=None)
        self._judged, self._shapes = self._results(), input_shapes(graph)
        self._causal: dict[Dim, fx.Node] = {}  # for each axis that is masked so, the first node that shows it
        self._suspects: dict[fx.Node, str] = {}  # the calls that look constant, each with what was probably meant
        self._unpadded = ""  # why the samples cannot be padded
        self._inputs, self._base = self._first_replay()

    def ask_all(self) -> tuple[list[Finding], list[str]]:
        """Return the findings, and a sentence for each question that could not be asked."""
        questions: dict[str, Callable[[], Iterable[Finding]]] = {
            "samples mix": self._samples,
            "padding leaks": self._padding,
            "the future leaks": self._future,
            "a softmax or a norm is constant": self._constants,
        }
        findings: list[Finding] = []
        notes = []
        for subject, ask in questions.items():
            try:
                findings += ask()
            except NotReplayed as reason:
                notes.append(f"The probe could not ask whether {subject}: {reason}.")
        return findings, notes

    # ---- What to judge, and on which inputs

    def _results(self) -> dict[fx.Node, set[fx.Node]]:
        """Return the outputs that have a batch axis, or else the last layer's result, each with its ancestors."""
        replay = self._replay

        def per_sample(nodes: Iterable[fx.Node]) -> list[fx.Node]:
            shapes = ((node, shape_of(node) or ()) for node in nodes if node in replay.names)
            return [node for node, shape in shapes if self._batch is None or shape.count(self._batch) == 1]

        results = per_sample(self._replay.outputs)
        if not results:
            calls = per_sample(replay.calls)
            layers = [
                node for node in calls if any(each.meta.get("kind") == "parameter" for each in node.all_input_nodes)
            ]
            model = next(iter(layers[-1].meta["nn_module_stack"]), None) if layers else None
            results = [node for node in calls if model in node.meta["nn_module_stack"]][-1:] or layers[-1:]
        return {node: replay.ancestors(node) for node in results}

    def _first_replay(self) -> tuple[Inputs, Batch]:
        """Return the first kind of inputs that the graph runs on, from the most telling to the plainest."""
        reasons: list[NotReplayed] = []
        small, example = small_sizes(self._graph, samples=3), example_sizes(self._graph)
        is_cheap = False
        with suppress(OverLimit):
            is_cheap = sum(self._replay.work_at(small)) < _MUCH_WORK
        small = small if is_cheap else small_sizes(self._graph, samples=2)
        choices = [small, example][: 1 + (small != example)]
        for sizes, tame, padded in product(choices, (False, True), (True, False)):
            inputs = Inputs(self._graph, self._program, self._batch, padded, tame)
            if padded and not inputs.paddings:
                continue
            try:
                self._replay.work_at(sizes)
                self._inspect(base := inputs.draw(sizes))
                return inputs, base
            except OverLimit as reason:
                raise (reasons[-1] if reasons else reason) from None
            except NotReplayed as reason:
                reasons.append(reason)
                self._unpadded = str(reason) if padded else self._unpadded
        raise reasons[-1]

    def _inspect(self, batch: Batch) -> None:
        """Replay once, to see that the results are numbers, and to find causal masks and what looks constant."""
        results, masks = {}, CausalMasks(self._graph, self._replay, self._counts_positions)
        for node, value in self._replay.run(batch):
            if not isinstance(value, torch.Tensor):
                continue
            if node in self._judged:
                results[node] = value
            if mend := mend_for_constant(self._replay, node, value):
                self._suspects[node] = mend
            if node in self._judged and value.is_floating_point() and value.numel() and not value.isfinite().any():
                raise NotReplayed("the model's results are not finite on random inputs")
            masks.see(node, value)
        self._replay.kept, self._causal = (batch, results), masks.found()

    def _counts_positions(self, dim: Dim) -> bool:
        """Whether an axis may be a sequence. A fixed size must not be that of the inputs' features too."""
        if isinstance(dim, Expr):
            return dim != self._batch
        shapes = {node: shape for node, shape in self._shapes.items() if dim in shape}
        floats = (shape for node, shape in shapes.items() if node.meta["tensor_meta"].dtype.is_floating_point)
        is_features = any(shape[-1] == dim for shape in floats)
        return bool(shapes) and not is_features and all(shape.count(dim) == 1 for shape in shapes.values())

    def _axes(self, input: fx.Node, dim: Dim) -> list[int]:
        return [axis for axis, size in enumerate(self._shapes[input]) if size == dim]

    def _along(self, batch: Batch, dim: Dim, part: Part) -> dict[fx.Node, torch.Tensor]:
        return {node: reduce(part, self._axes(node, dim), each).contiguous() for node, each in batch.tensors.items()}

    def _served_by(self, mask: fx.Node) -> list[fx.Node]:
        """Return the results that a mask is for: all, if it was forgotten, and none, if only the loss takes it."""
        served = [node for node, earlier in self._judged.items() if mask in earlier]
        return (
            served
            if served or any(mask in self._replay.ancestors(each) for each in self._replay.outputs)
            else [*self._judged]
        )

    def _data(self) -> list[fx.Node]:
        """Return the inputs that are no masks and no lengths."""
        masks = [node for node, padding in self._inputs.paddings.items() if padding.kind != "ids"]
        return [node for node in self._base.tensors if node not in masks]

    def _changed(self, batch: Batch, dim: Dim, part: Part, nodes: Iterable[fx.Node] | None = None) -> Batch:
        """Return these inputs with a part of each, along ``dim``, drawn afresh."""
        fresh, tensors = self._inputs.draw(batch.sizes, turn=1).tensors, dict(batch.tensors)
        for node in tensors if nodes is None else nodes:
            tensors[node] = tensors[node].clone()
            for axis in self._axes(node, dim):
                part(tensors[node], axis).copy_(part(fresh[node], axis))
        return batch._replace(tensors=tensors)

    def _rotated(self, batch: Batch, dim: Dim) -> Batch:
        return batch._replace(tensors=self._along(batch, dim, _rolled))

    def _blame(self, comparison: Comparison, result: fx.Node) -> fx.Node:
        """Return the node at which a result first fails, unless mere rounding would change that result too."""
        first = comparison.first
        if failing(self._replay, Comparison(first, first._replace(jitter=True), 0, whole, whole, True), [result]):
            raise NotReplayed("with random weights, the model's results change with mere rounding")
        return blame(self._replay, comparison, result)

    def _passes(self, comparison: Comparison, judged: list[fx.Node]) -> bool:
        with suppress(NotReplayed):
            return not failing(self._replay, comparison, judged)
        return False

    def _failing_if_it_runs(self, comparison: Comparison, judged: list[fx.Node]) -> list[fx.Node] | None:
        """Compare inputs that were moved or cut. A model's own random draws do not follow them, so it then passes."""
        twice = Comparison(self._base, self._base._replace(seed=1), 0, whole, whole, pooled=True)
        try:
            failed = failing(self._replay, comparison, judged)
        except OverLimit:
            raise
        except NotReplayed:
            return None  # the model needs that order or that length, as a packed sequence does
        return [] if failed and self._replay.is_random and failing(self._replay, twice, failed) else failed

    # ---- The questions

    def _samples(self) -> Iterator[Finding]:
        base, batch, replay = self._base, self._batch, self._replay
        if batch is None:
            raise NotReplayed('no input has an axis that is named as the batch, as in spec("batch 8")')
        if str(batch) in self._graph.recording.pinned or base.sizes[str(batch)] < 2:
            raise NotReplayed(f"the trace holds only at {batch}={base.sizes[str(batch)]}")
        if not self._judged and not any(lost(self._graph)):
            raise NotReplayed(f"no result has the axis {batch}")
        # A table of each sample against each, or a shuffle, mixes them on purpose.
        meant = {node for node, name in replay.names.items() if len(axes_of(node, batch)) > 1}
        meant |= {node for node, name in replay.names.items() if name in _SHUFFLES and shape_of(node) == (batch,)}
        judged = [node for node, earlier in self._judged.items() if meant.isdisjoint(earlier)]
        others = _span(0, -1)
        redrawn = Comparison(base, self._changed(base, batch, _span(-1, None)), batch, others, others)
        # Most models pass both questions, which one replay can show.
        both = Comparison(base, self._rotated(redrawn.second, batch), batch, others, _span(1, None))
        if not judged or self._passes(both, judged):
            return
        if not (failed := failing(replay, redrawn, judged)):  # each may take from the first sample instead
            others = _span(1, None)
            redrawn = Comparison(base, self._changed(base, batch, _span(0, 1)), batch, others, others)
        if failed := failed or failing(replay, redrawn, judged):
            node = self._blame(redrawn, failed[0])
            seen = "when one sample is redrawn, the other samples change too"
            yield self._finding("samples-mix", node, seen, mend_for_mixing(self._graph, replay, node, batch))
        else:
            rotated = Comparison(base, self._rotated(base, batch), batch, _rolled, whole)
            if moved := self._failing_if_it_runs(rotated, judged):
                node = self._blame(rotated, moved[0])
                yield self._finding(
                    "batch-position",
                    node,
                    "a sample's result depends on its place in the batch",
                    f"Something is indexed or broadcast along {batch} that was probably meant for another axis.",
                )

    def _padding(self) -> Iterator[Finding]:
        interface = self._program.interface
        is_unmasked = not self._inputs.paddings and len(next(iter(self._shapes.values()), ())) < 4  # and no image
        optional = interface.signature.parameters if interface.signature and is_unmasked else ()
        if name := next((x for x in optional if _PADDING.fullmatch(x) and interface.arguments.get(x) is None), None):
            raise NotReplayed(f"the model takes {name}, but the trace was given none")
        if self._inputs.paddings and not self._inputs.padded:
            yield from self._padding_of_another_trace()
            return
        for padding in self._inputs.paddings.values():
            if not self._counts_positions(padding.seq) or (isinstance(padding.seq, Expr) and not padding.seq.name):
                raise NotReplayed(f"the positions of {padding.path} are not one named axis")
            judged = self._served_by(padding.node)
            if not judged or dims.evaluate(padding.seq, self._base.sizes) <= _CHANGED:
                continue
            # Which side the model means for padding is not known, nor always which value. It must leak with all.
            is_float = padding.node.meta["tensor_meta"].dtype.is_floating_point  # it may be added to the scores
            meanings = [*([padding.meaning] if padding.meaning else [(1, 0), (0, 1)]), *[(0, 10 * BLOCKED)] * is_float]
            ways = list(product((False, True), meanings if padding.kind == "mask" else meanings[:1]))
            ways = ways[:1] if padding.kind == "lengths" else ways
            leaks = []
            for left, values in ways:
                if not (leak := self._leak(padding, judged, left, values)):
                    break
                leaks.append(leak)
                judged = leak[1]
            else:
                node = self._blame(leaks[0][0], judged[0])
                mask = padding.path if padding.kind == "mask" else f"the mask of {padding.path}"
                mend = f"Apply {mask} here, so that the padded positions do not count."
                is_read = leaks[0][0].second.sizes == self._base.sizes  # and not only counted
                if padding.meaning and is_read and not self._leak(padding, judged, False, padding.meaning[::-1]):
                    mend = f"The mask was probably inverted: by its name it is {padding.meaning[0]} for a token."
                elif self._replay.names[node] in (*SOFTMAXES, *ATTENTIONS):
                    mend = f"The scores of the padded keys must be -inf: apply {mask} along their last axis."
                seen = f"the padding that {padding.path} marks changes the results"
                yield self._finding("padding-leaks", node, seen, mend)

    def _padding_of_another_trace(self) -> Iterator[Finding]:
        """Trace again with padding. A model that finds a mask of ones often leaves it out, as transformers does."""
        if self._program.with_data is None:
            raise NotReplayed(self._unpadded)
        padded = Inputs(self._graph, self._program, self._batch, padded=True, tame=True)
        masks = padded.draw_paddings(example_sizes(self._graph), turn=1)
        try:
            recording, program = self._program.with_data({padded.paths[node]: each for node, each in masks.items()})
        except TraceError:
            raise NotReplayed(self._unpadded) from None
        for found in Questions(Graph(recording), program, self._replay.work_done)._padding():  # noqa: SLF001
            here = (
                node
                for node in self._graph.names
                if (node.meta.get("source"), module_of(node)) == (found.source, found.module)
            )
            yield replace(found, node=next((node.name for node in here), None))

    def _leak(
        self, padding: Padding, judged: list[fx.Node], left: bool, values: tuple[float, float]
    ) -> tuple[Comparison, list[fx.Node]] | None:
        """Redraw the padding, or else cut it off. Return the comparison that fails, and the results that fail it."""
        seq, sizes, inputs = padding.seq, self._base.sizes, self._inputs
        full = dims.evaluate(seq, sizes)
        length = min(full - _CHANGED, _TOKENS)
        lengths = [length] * sizes[str(self._batch)]
        # Every mask along this axis marks the same positions, since all inputs along it are redrawn.
        masks = {
            node: inputs.told(each, sizes, lengths, left, each.meaning or values)
            for node, each in inputs.paddings.items()
            if each.seq == seq
        }
        masks[padding.node] = inputs.told(padding, sizes, lengths, left, values)
        base = self._base._replace(tensors=self._base.tensors | masks)
        real, rest = (_span(-length, None), _span(0, -length)) if left else (_span(0, length), _span(length, None))
        data = [node for node in base.tensors if node not in inputs.paddings]
        along = [node for node in base.tensors if self._axes(node, seq)]
        merged = merged_along(self._replay, seq, along) if isinstance(seq, int) else ()
        redrawn = Comparison(base, self._changed(base, seq, rest, data), seq, real, real, True, merged)
        # Two replays start from these inputs.
        kept, self._replay.kept = self._replay.kept, (base, self._replay.results(base, judged))
        try:
            if padding.kind != "ids" and (failed := failing(self._replay, redrawn, judged)):
                return redrawn, failed
            # A plain "mask" may hide positions that still count, as in masked modelling.
            is_padding = padding.kind != "mask" or padding.meaning or "pad" in padding.path
            judged = [node for node in judged if is_padding or not axes_of(node, seq)]
            return self._shortened(redrawn, judged, length, left) if judged and isinstance(seq, Expr) else None
        finally:
            self._replay.kept = kept

    def _shortened(
        self, padded: Comparison, judged: list[fx.Node], length: int, left: bool
    ) -> tuple[Comparison, list[fx.Node]] | None:
        base, seq, sizes = padded.first, padded.dim, padded.first.sizes
        # Some padding may have to stay, where the trace assumed that there is some or needs a longer sequence.
        for size in sorted({length, length + 1, sizes[str(seq)] - 1}):
            shorter, part = {**sizes, str(seq): size}, _span(-size, None) if left else _span(0, size)
            shortened = padded._replace(second=Batch(shorter, self._along(base, seq, part)))
            if (changed := self._failing_if_it_runs(shortened, judged)) is not None:
                return (shortened, changed) if changed else None
        return None

    def _future(self) -> Iterator[Finding]:
        early, late = _span(0, -_CHANGED), _span(-_CHANGED, None)
        for result in () if self._causal else self._judged:
            self._require_masks(result)
        for seq, mask in self._causal.items():
            judged = [node for node in self._served_by(mask) if axes_of(node, seq)]
            given = [node for node in self._data() if self._axes(node, seq)]
            leaks: dict[fx.Node, Comparison] = {}
            # An encoder's input may share the axis, and is meant to be seen whole. So every input must leak.
            for node in given:
                base = self._base
                redrawn = Comparison(base, self._changed(base, seq, late, [node]), seq, early, early)
                if not differ(base.tensors[node], redrawn.second.tensors[node]):
                    continue
                if reached := [each for each in judged if node in self._judged[each]]:
                    failed = failing(self._replay, redrawn, reached)
                    judged = [each for each in judged if each in failed or each not in reached]
                    leaks |= dict.fromkeys(failed, redrawn)
            for result in [each for each in judged if each in leaks][:1]:
                self._require_masks(result)
                node = self._blame(leaks[result], result)
                mend = f"It must read only the present and the past along {seq}: mask it, or pad it on the left alone."
                if mask not in self._judged[result]:
                    mend = f"The {call_text(self._replay, mask)} at {mask.meta.get('source')} is made, but not used."
                elif self._replay.names[node] in SOFTMAXES:
                    mend = "It must run over the keys, after a mask that blocks all above the diagonal."
                elif self._replay.names[node] in ATTENTIONS:
                    mend = "Its mask must block all above the diagonal, and a float mask does that with -inf."
                seen = "despite a causal mask, later positions change earlier results"
                yield self._finding("future-leaks", node, seen, mend)

    def _require_masks(self, result: fx.Node) -> None:
        """Refuse where a result takes a table of each position against each from a buffer that has no values."""
        for node in self._judged[result] & self._replay.names.keys():
            shape, buffer = shape_of(node) or (), self._replay.made_up_buffer(node)
            if buffer and len(shape) > 1 and shape[-1] == shape[-2] and self._counts_positions(shape[-1]):
                raise NotReplayed(f"the buffer {buffer} may be a causal mask, and has no values")

    def _constants(self) -> Iterator[Finding]:
        replay, scales = self._replay, dict[fx.Node, float]()
        if not self._suspects:
            return
        taken = {replay.operands[node][0] for node in self._suspects}
        fresh = self._inputs.draw(self._base.sizes)
        for (node, first), (_, second) in zip(replay.run(self._base), replay.run(fresh)):
            if node in taken and differ(first, second):
                scales[node] = float((first.float() - second.float()).nan_to_num(0, 0, 0).abs().max())
            source = replay.operands[node][0] if node in self._suspects else None
            if source is None or not (source in scales or source.op == "placeholder"):
                continue
            # A mean of 0 is all rounding, so it is measured against what its input moved by.
            is_mean = replay.names[node] in REDUCTIONS
            if (first - second).abs().max() < 1e-5 * scales.get(source, 1) if is_mean else not differ(first, second):
                seen = "a result stays the same whatever its input is"
                yield self._finding("constant-result", node, seen, self._suspects[node])

    def _finding(self, code: str, node: fx.Node, seen: str, mend: str) -> Finding:
        message = f"{seen}, first at this {call_text(self._replay, node)}. {mend}"
        return Finding(code, message, node.meta.get("source"), module_of(node), self._program.lineage.shown(node).name)


def _span(start: int, stop: int | None) -> Part:
    return lambda tensor, axis: tensor[(slice(None),) * axis + (slice(start, stop),)]


def _rolled(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    return tensor.roll(1, axis)
