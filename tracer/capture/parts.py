"""Construct the objects that make up one run, and give each only the others that it needs."""

from __future__ import annotations

from typing import Any, NamedTuple

from shapetrace.capture.calls.aten import AtenLevel
from shapetrace.capture.calls.autograd_engine import AutogradEngine
from shapetrace.capture.calls.backward import BackwardGraph, Tape
from shapetrace.capture.calls.cache import CallCache
from shapetrace.capture.calls.engine import Engine
from shapetrace.capture.calls.forward_engine import ForwardEngine
from shapetrace.capture.calls.functions import CustomFunctions
from shapetrace.capture.calls.held import Repeatable
from shapetrace.capture.calls.isolated import IsolatedCalls
from shapetrace.capture.calls.lowering import Lowering
from shapetrace.capture.calls.patched import PatchedCalls
from shapetrace.capture.calls.results import Results
from shapetrace.capture.calls.router import Router
from shapetrace.capture.calls.specials import Specials
from shapetrace.capture.calls.specials.attributes import Attributes
from shapetrace.capture.calls.specials.literals import Literals
from shapetrace.capture.calls.specials.queries import TensorQueries
from shapetrace.capture.calls.substitutes import RunForSubstitutes
from shapetrace.capture.cursor import Cursor
from shapetrace.capture.graph.aliases import Receivers
from shapetrace.capture.graph.builder import Builder
from shapetrace.capture.graph.inputs import Inputs
from shapetrace.capture.graph.recorder import Recorder
from shapetrace.capture.graph.shared_modules import SharedModules
from shapetrace.capture.graph.tensor_table import TensorTable
from shapetrace.capture.graph.weights import Weights
from shapetrace.capture.objects.saved import SavedObjects
from shapetrace.capture.regions import CompiledRegions
from shapetrace.capture.settings import Depth, RunSettings
from shapetrace.capture.sizes.env import SizeEnv
from shapetrace.capture.tensors.escaped import EscapedStandIns
from shapetrace.capture.tensors.standin import StandIns
from shapetrace.capture.values.checkpoints import CheckpointValues
from shapetrace.capture.values.evaluator import ValueEvaluator
from shapetrace.record.events import Event


class Parts(NamedTuple):
    """All the objects of one run. Only the code that starts and ends a run sees all of them."""

    settings: RunSettings
    cursor: Cursor
    regions: CompiledRegions
    size_env: SizeEnv
    stand_ins: StandIns
    builder: Builder
    tensor_table: TensorTable
    inputs: Inputs
    weights: Weights
    recorder: Recorder
    evaluator: ValueEvaluator
    results: Results
    call_cache: CallCache
    lowering: Lowering
    isolated: IsolatedCalls
    functions: CustomFunctions
    engine: Engine
    router: Router
    opaque: PatchedCalls

    def close(self) -> None:
        """End the run and drop every stand-in. A reference cycle through C++ would never be collected."""
        escaped = EscapedStandIns(self.builder.lineage, self.evaluator.sizes_known(), self.evaluator.definitions)
        self.size_env.close(escaped)
        self.stand_ins.close(escaped)
        self.tensor_table.restore(self.engine.uses_autograd)
        self.tensor_table.shared_modules.copies.clear()
        self.inputs.release()
        self.weights.release()
        self.lowering.forget()
        self.evaluator.forget()
        self.cursor.set_fatal(None)


def assemble(settings: RunSettings, saved: SavedObjects) -> Parts:
    """Build the parts. Where one needs a part that is built after it, it gets a ``lambda`` that returns that part."""
    log: list[Event] = []
    rules, uses_autograd, on_mesh = settings.rules, settings.depth is not Depth.FORWARD, settings.on_mesh
    cursor = Cursor(settings.tracers_code, settings.has_loop)
    regions = CompiledRegions(cursor, log, settings.compile)
    size_env: SizeEnv = SizeEnv(settings.device, settings.gpu, cursor, lambda: evaluator)
    builder = Builder(settings.create_node, cursor, size_env.symbols, settings.max_nodes)
    seen, resizes = Receivers(builder.aliases), log if on_mesh else None
    stand_ins: StandIns = StandIns(size_env, builder.lineage, seen, lambda: router, uses_autograd, resizes)
    tensor_table: TensorTable = TensorTable(
        builder, stand_ins, SharedModules(saved), log, lambda *args: weights.add(*args)
    )
    inputs, weights = Inputs(tensor_table, log), Weights(tensor_table)
    recorder = Recorder(cursor, builder, stand_ins, tensor_table, settings.create_arg)
    checkpoint_values = CheckpointValues(cursor)
    evaluator = ValueEvaluator(cursor, size_env, builder, tensor_table, checkpoint_values, settings)
    results = Results(builder, stand_ins, evaluator, log, regions)
    call_cache = CallCache(rules, stand_ins, tensor_table)
    lowering: Lowering = Lowering(cursor, size_env, tensor_table, evaluator, rules, lambda: router)
    isolated = IsolatedCalls(stand_ins, tensor_table, results, lowering)
    functions = CustomFunctions(
        cursor, builder, recorder, lambda: Repeatable(tensor_table, opaque.originals), not on_mesh
    )
    engine: Engine
    if uses_autograd:
        tape = Tape(cursor, stand_ins, tensor_table, settings)
        backward = BackwardGraph(cursor, size_env, tensor_table, weights, results, tape, settings.max_nodes)
        engine = AutogradEngine(cursor, size_env, builder, recorder, results, lowering, tape, backward, settings)
    else:
        engine = ForwardEngine(cursor, recorder, results, lowering, isolated)
    opaque: PatchedCalls = PatchedCalls(cursor, call_cache, recorder, results, functions, engine, regions)
    aten = AtenLevel(cursor, call_cache, checkpoint_values, engine, RunForSubstitutes(opaque))
    between_ranks = (lambda *call: collectives(*call)) if on_mesh else None
    router: Router = Router(
        cursor,
        regions,
        call_cache,
        evaluator,
        lowering,
        functions,
        aten,
        opaque,
        engine,
        lambda: specials,
        between_ranks,
    )
    attributes = Attributes(cursor, tensor_table, weights, recorder, results, lowering, engine, functions, router.route)
    specials = Specials(
        TensorQueries(cursor, tensor_table, evaluator, lowering, router.route),
        attributes,
        Literals(cursor, call_cache, recorder, results, attributes, router.route),
    )
    parts = Parts(
        *(
            settings,
            cursor,
            regions,
            size_env,
            stand_ins,
            builder,
            tensor_table,
            inputs,
            weights,
            recorder,
            evaluator,
            results,
            call_cache,
        ),
        *(lowering, isolated, functions, engine, router, opaque),
    )
    collectives: Any = settings.collectives and settings.collectives(parts)
    return parts
