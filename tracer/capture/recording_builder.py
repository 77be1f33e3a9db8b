"""Build the ``Recording`` and the ``Program`` from a run that has finished or failed."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from torch import fx

from shapetrace import dims
from shapetrace.capture.calls.backward import SavedTensor
from shapetrace.capture.cursor import Origin
from shapetrace.capture.graph.caches import grown_caches, held_in_caches
from shapetrace.capture.graph.passes import adopt_foreign_nodes, inputs_behind
from shapetrace.capture.model.boundary import Boundary
from shapetrace.capture.model.leaves import Leaves
from shapetrace.capture.model.optimizers import Optimizers
from shapetrace.capture.options import Options
from shapetrace.capture.parts import Parts
from shapetrace.capture.rng import RngState
from shapetrace.capture.settings import Depth
from shapetrace.capture.timeline import timeline
from shapetrace.capture.values.guesses import guess_unbounded
from shapetrace.dims import Facts
from shapetrace.meta import TraceError
from shapetrace.meta.notes import note
from shapetrace.record.events import History, Storage
from shapetrace.record.program import Program
from shapetrace.record.recording import Guard, Recording, Saved, StorageKind, Weight
from shapetrace.record.specialise import meta_changer
from shapetrace.record.writes import join_writes


class RunInfo(NamedTuple):
    """What the recording needs from a run, apart from its ``Parts``."""

    name: str
    graph: fx.Graph
    classes: dict[str, str]
    unregistered: set[str]
    options: Options
    rng: RngState
    notes: list[str]


class EndState(NamedTuple):
    """A snapshot taken at the end of the step, while its outputs, gradients and optimizer state are alive."""

    logged: int  # the length of the log
    kinds: dict[Storage, StorageKind]
    names: dict[Storage, str]  # of optimizers' state
    used: set[Storage]  # storages that no module holds, but an optimizer uses


class RecordingBuilder:
    """Reads the parts of a finished run. What it returns holds no reference to them."""

    def __init__(
        self, found: RunInfo, parts: Parts, leaves: Leaves, boundary: Boundary, optimizers: Optimizers
    ) -> None:
        self._found, self._graph, self._parts = found, found.graph, parts
        self._leaves, self._boundary, self._optimizers = leaves, boundary, optimizers
        self._given_caches = held_in_caches(boundary.arguments)
        self._used: set[Storage] = set()

    def ending(self, output: Any) -> EndState:
        parts, engine = self._parts, self._parts.engine
        guess_unbounded(parts.size_env, parts.builder.lineage, parts.evaluator.definitions)
        log = parts.results.log
        kinds: dict[Storage, StorageKind] = {}
        if (gradients := engine.gradient_storages()) is not None:
            kinds.update(dict.fromkeys(gradients, "gradient"))
        else:
            kinds.update(dict.fromkeys(grown_caches(self._graph, parts.builder.lineage, log), "cache"))
            cached = self._given_caches + held_in_caches((self._boundary.arguments, output))
            kinds.update(dict.fromkeys(cached, "cache"))
        names = {each: name for each, name in self._optimizers.state() if each.kind != "parameter"}
        kinds.update(dict.fromkeys(names, "optimizer"))
        return EndState(len(log), kinds, names, {*names, *self._optimizers.weights()})

    def finish(
        self, ending: EndState, earlier: Sequence[fx.Graph], problem: str | None, grad: bool, training: bool
    ) -> tuple[Recording, Program]:
        """``earlier`` has the graphs of the calls before this one, and ``problem`` says why there is no cost."""
        parts, engine, options = self._parts, self._parts.engine, self._found.options
        join_writes(self._graph, parts.builder.lineage, parts.size_env.facts)
        self._leaves.release(self._graph)
        carried = bool(earlier) and adopt_foreign_nodes(self._graph, earlier, parts.builder.lineage)
        self._used = ending.used
        recording = self._recording_so_far()
        recording.accumulate = options.accumulate
        recording.optimizer = self._optimizers.names() or (options.optimizer and _name_of(options.optimizer))
        saved: list[Storage] = []
        if (backward := engine.finish_backward()) is not None:
            recording.backward_graph = backward.graph
            recording.grads = {
                name: backward.gradients[name] for name in recording.weights if name in backward.gradients
            }
            recording.saved = [self._saved(each, backward.forward_nodes) for each in backward.saved]
            saved = [each.storage for each in backward.saved]
            for name in self._optimizers.unstepped() if parts.settings.depth is Depth.STEP else ():
                note(f"{name} takes no step in this call, so its state and its step are left out.")
        for storage, name in ending.names.items():
            storage.name = name
        aliases = parts.weights.aliases()
        resident = [
            each for each in self._parts.weights.counted(self._used) if each.values != "literal" and each not in aliases
        ]
        history = History(
            log=parts.results.log[: ending.logged],
            resident=resident + [each for each in ending.names if each.kind == "optimizer"],
            saved=saved,
            kinds=ending.kinds,
            lowered=engine.uses_autograd,
            device=parts.size_env.device,
            known=parts.size_env.knowledge(),
            rules=parts.opaque.rules.as_now(),
            compiled=recording.compiled,
        )
        recording.timeline = cache(partial(timeline, history, parts.builder.lineage, problem))
        _simplify(recording, parts.size_env.facts)
        program = self._program(grad, training)
        if options.optimizer is None and recording.optimizer is not None:
            program.not_runnable = "the step runs an optimizer, whose calls are no part of the graph"
            program.interface.output = None  # it may hold the optimizer's copy
        elif carried:
            program.not_runnable = "the step uses tensors that the step before it left"
        return recording, program

    def _program(self, grad: bool, training: bool) -> Program:
        parts = self._parts
        return Program(
            interface=self._boundary.interface,
            lineage=parts.builder.lineage,
            symbols=parts.size_env.symbols,
            axes=parts.builder.sizes.axes,
            definitions=parts.evaluator.definitions,
            expectations=parts.evaluator.expectations,
            applied=parts.functions.applied,
            hooked=parts.functions.hooked,
            amended=parts.functions.amended,
            lost=parts.functions.lost,
            named=parts.tensor_table.named,
            grad=grad,
            uses_autograd=parts.engine.used_by_model,
            training=training,
            laid_out=inputs_behind(parts.stand_ins.layouts_seen, parts.builder.lineage),
        )

    def partial(self, error: TraceError, origin: Origin) -> Recording:
        """Return the recording of a failed run: the graph so far, ending in the node that failed."""
        parts = self._parts
        last = next(iter(reversed(self._graph.nodes)), None)
        if last is None or last.op != "output":
            parts.builder.allow_more(1000)
            with suppress(TraceError):
                if origin.call is not None:
                    with parts.cursor.at(stack=origin.stack or {}):
                        last = parts.recorder.record(*origin.call)
                    last.meta["source"], last.meta["callers"] = origin.source, origin.callers
                else:
                    last = parts.builder.add("output", "output", (None,), {}, None, origin.source)
        if last is not None:
            last.meta["error"] = str(error)
        join_writes(self._graph, parts.builder.lineage, parts.size_env.facts)
        with suppress(TraceError):
            self._leaves.release(self._graph)
        return replace(self._recording_so_far(), error=f"{type(error).__name__}: {error}")

    def _recording_so_far(self) -> Recording:
        size_env, evaluator, found = self._parts.size_env, self._parts.evaluator, self._found
        weights = self._parts.weights
        guards = _minimal_guards(size_env.guards)
        conditions = [guard.condition for guard in guards]
        fixed = dims.pinned(conditions)
        return Recording(
            name=found.name,
            graph=self._graph,
            inputs=dict(self._boundary.inputs),
            outputs=list(self._boundary.outputs),
            symbols=size_env.listed_symbols(),
            guards=guards + list(dict.fromkeys(evaluator.guards)),
            checks=[] if conditions == [guard.condition for guard in size_env.guards] else list(size_env.guards),
            assumptions=list(
                dict.fromkeys(evaluator.assumptions + evaluator.arrays.assumptions + found.rng.assumptions())
            ),
            modules={"": found.name, **found.classes},
            weights={
                each.name: Weight(each.meta, each.kind)
                for each in self._parts.weights.counted(self._used)
                if each.name and each.kind in ("parameter", "buffer") and each not in weights.parts
            }
            | {path: weight for path, (weight, _) in weights.wrappers.items()},
            packed=weights.packed,
            device=size_env.device.type,  # type: ignore[arg-type]
            autocast=found.options.autocast,
            notes=found.notes,
            compiled=self._parts.regions.seen,
            gpu=size_env.gpu,
            pinned={name: _guard_pinning(name, guards) for name in size_env.symbols if name in fixed},
            unregistered=frozenset(found.unregistered),
        )

    def _saved(self, kept: SavedTensor, nodes: list[fx.Node]) -> Saved:
        def name(node: fx.Node | None) -> str | None:
            node = node and self._parts.builder.lineage.shown(node)
            return node.name if node is not None and node.graph is self._graph else None

        by = kept.by if isinstance(kept.by, fx.Node) else nodes[kept.by] if nodes else None
        return Saved(kept.meta, name(kept.node or kept.storage.node), name(by), kept.storage.kind)


def _name_of(make: Any) -> str:
    return getattr(getattr(make, "func", make), "__name__", type(make).__name__)


def _minimal_guards(guards: list[Guard]) -> list[Guard]:
    kept = dims.minimal([guard.condition for guard in guards])
    return [
        replace(guards[index], condition=condition)
        for condition, index in sorted(kept.items(), key=lambda each: each[1])
    ]


def _guard_pinning(name: str, guards: list[Guard]) -> Guard:
    about = [guard for guard in guards if name in dims.free_symbols(guard.condition)] or guards
    return max(reversed(about), key=lambda guard: guard.condition.equality is not None)


def _simplify(recording: Recording, facts: Facts) -> None:
    """Simplify the shapes of all nodes with the final guards. The inputs stay as the user wrote them."""
    if not facts.version:
        return
    changed = meta_changer(facts.simplify)
    for graph in filter(None, (recording.graph, recording.backward_graph)):
        for node in graph.nodes:
            meta = node.meta
            if "tensor_meta" in meta and (node.op != "placeholder" or graph is not recording.graph):
                meta["tensor_meta"] = changed(meta["tensor_meta"])
    recording.outputs, recording.grads = changed(recording.outputs), changed(recording.grads)
    recording.saved = [replace(each, meta=changed(each.meta)) for each in recording.saved]
