"""Building ``Trace.module``: the graph, with checks of all that it rests on, called as the model is."""

from __future__ import annotations

import keyword
import operator
from collections.abc import Mapping
from typing import Any

from torch import fx, nn

from shapetrace import dims
from shapetrace.compat import modules
from shapetrace.compat.graphs import importable_name
from shapetrace.meta import Real, TraceError, map_leaves, target_name
from shapetrace.record.arithmetic import SizeNodes
from shapetrace.record.copying import is_atom, walk
from shapetrace.record.program import Applied, Expectation, Hooked, Program, Slot
from shapetrace.record.recording import Modes, Recording
from shapetrace.record.replay import Lineage, after_writes, as_made
from shapetrace.record.specialise import meta_changer
from shapetrace.runnable.boundary import InputCheck, Outputs
from shapetrace.runnable.gradients import Refusal, add_hook, custom_functions, refuse_backward
from shapetrace.runnable.graph_module import INPUTS, ModelSignature, TracedModule
from shapetrace.runnable.wrappers import Constant, Expect, Function, Keep, output_of, plain_tensor


def build_module(recording: Recording, program: Program, sizes: Mapping[str, int]) -> fx.GraphModule:
    """``recording`` has every symbol, and ``sizes`` are those that ``at`` gave."""
    if program.not_runnable is not None:
        raise TraceError(f"this trace has no module: {program.not_runnable}")
    copy = _Copy(recording, program, sizes)
    copy.add_inputs()
    copy.add_calls()
    copy.add_output()
    named = program.named
    root = {node.target: named[node.target] for node in recording.graph.nodes if node.op in ("get_attr", "call_module")}
    leaves = tuple(f"{path}." for path, value in root.items() if isinstance(value, nn.Module))
    root.update({path: named[path] for path in recording.weights if "_model" not in root})
    module = TracedModule(nn.Module(), fx.Graph(), recording.name if recording.name.isidentifier() else "Function")
    for path, value in (*sorted(root.items(), key=lambda each: each[0].count(".")), *copy.helpers.items()):
        if not path.startswith(leaves):
            modules.attach(module, path, value)
    module.graph, module.training = copy.graph, program.training
    return module


class _Copy:
    """A copy of the traced graph that uses only what ordinary generated code can name, and ``helpers``."""

    def __init__(self, recording: Recording, program: Program, sizes: Mapping[str, int]) -> None:
        self._recording, self._program, self._given = recording, program, sizes
        self._changed = meta_changer(lambda dim: dims.substitute(dim, sizes))
        self._nodes: dict[fx.Node, fx.Node] = {}
        self._applies: dict[fx.Node, fx.Node] = {}  # for a node inside a custom Function, the call that replaces it
        self._functions: dict[Any, str] = {}
        self._objects: list[fx.Node] = []
        self._sizes = SizeNodes(self._add, program.symbols)
        self._defined: dict[fx.Node, list[tuple[dims.Expr, int | None]]] = {}
        for dim, (node, axis) in program.axes.items():
            self._defined.setdefault(node, []).append((dim, axis))
        interface = program.interface
        returned = [each for _, each in walk((interface.output, interface.changed_inputs)) if type(each) is Slot]
        self._object_paths = list({*interface.changed_inputs, *(each.path for each in returned if each.path)})
        self._hooked: dict[fx.Node, list[Hooked]] = {}
        for hooked in program.hooked:
            self._hooked.setdefault(hooked.node, []).append(hooked)
        self.graph = fx.Graph()
        self.helpers: dict[str, nn.Module] = {}

    def _add(self, op: str, target: Any, args: tuple[Any, ...], name: str) -> fx.Node:
        """The traced nodes keep their names, so those added here take others."""
        if op == "call_function" and importable_name(target) is None:
            op, target = "call_module", self._function(target)
        return self.graph.create_node(op, target, args, {}, f"_{name}")

    def _helper(self, name: str, module: nn.Module) -> str:
        self.helpers[path := f"_{name}_{len(self.helpers)}"] = module
        return path

    def _function(self, target: Any, modes: Modes | None = None, follows_grad: bool = True) -> str:
        key = (target, modes, follows_grad)
        if key not in self._functions:
            name = "".join(each if each.isalnum() else "_" for each in target_name(target))
            self._functions[key] = self._helper(name, Function(*key))
        return self._functions[key]

    def _adopt(self, node: fx.Node, copy: fx.Node) -> None:
        self._nodes[node] = copy
        copy.meta.update(node.meta)
        copy.meta.update({key: self._changed(node.meta[key]) for key in ("tensor_meta", "value") if key in node.meta})
        self._sizes.axes.update({dim: (copy, axis) for dim, axis in self._defined.get(node, ())})

    def add_inputs(self) -> None:
        """A placeholder for each traced argument, the check of them all, and a node for each tensor within one."""
        recording, interface = self._recording, self._program.interface
        traced = dict(zip(recording.inputs, recording.graph.find_nodes(op="placeholder")))
        placeholders = {}
        for name in interface.arguments:
            direct = name in traced and name not in interface.subclassed
            node = placeholders[name] = self.graph.placeholder(traced[name].name if direct else f"_{name}_")
            taken = any(each.name == name for each in placeholders.values())
            usable = name.isidentifier() and not keyword.iskeyword(name) and name not in ("self", "torch")
            node.target = name if usable and not taken else node.name
        inputs = self.helpers[INPUTS] = InputCheck(recording, self._program, self._given, self._object_paths)
        self.graph.set_codegen(ModelSignature(inputs, [str(node.target) for node in placeholders.values()]))
        given = self._add("call_module", INPUTS, tuple(placeholders.values()), "given")
        for index, (path, node) in enumerate(traced.items()):
            if path in interface.subclassed:
                part = self._add("call_function", operator.getitem, (given, index), "part")
                copy = self.graph.create_node("call_module", self._function(plain_tensor), (part,), {}, node.name)
            elif path in placeholders:
                copy = placeholders[path]
            else:
                copy = self.graph.create_node("call_function", operator.getitem, (given, index), {}, node.name)
            self._adopt(node, copy)
        indices = range(len(traced), len(traced) + len(self._object_paths))
        self._objects = [self._add("call_function", operator.getitem, (given, at), "object") for at in indices]

    def add_calls(self) -> None:
        program, lineage = self._program, self._program.lineage
        replaced, recomputed, refused = custom_functions(self._recording.graph, program)
        due: dict[fx.Node, list[Expectation]] = {}
        for expectation in program.expectations:
            due.setdefault(lineage.shown(expectation.after), []).append(expectation)
        amended = {each.node: each for each in program.amended}
        kept, inside = _lasting_writes(lineage), []
        for node in self._recording.graph.nodes:
            if node in replaced:
                inside.append(node)
                if replaced[node].end == lineage.order[node] + 1:
                    self._apply(replaced[node], inside, not kept.isdisjoint(inside))
                    self._add_hooks(inside)
                    inside = []
                continue
            if node.target is after_writes:
                self._add_join(node)
            elif node.op not in ("placeholder", "output"):
                self._add_call(node, node in recomputed)
                if node in kept:
                    self._keep(self._nodes[node])
                if node in refused:
                    self._refuse_backward(node, refused[node])
                if node in amended:
                    args = fx.node.map_aggregate((node, *amended[node].args), self._argument)
                    self._nodes[node] = self._add("call_function", amended[node].function, args, "amended")
            self._add_hooks([node])
            for expectation in due.get(node, ()):
                self._add_check(expectation)

    def _add_call(self, node: fx.Node, recomputed: bool) -> None:
        op, target, program = node.op, node.target, self._program
        modes = node.meta["call"].modes if "call" in node.meta and op != "call_module" else None
        follows_grad = modes is None or ((modes.grad == program.grad or recomputed) and not program.uses_autograd)
        if modes is not None and (not follows_grad or any(modes[1:])):
            op, target = "call_module", self._function(target, modes, follows_grad)
        elif op == "call_function" and importable_name(target) is None:
            op, target = "call_module", self._function(target)
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), self._argument)
        self._adopt(node, self.graph.create_node(op, target, args, kwargs, node.name))

    def _add_join(self, node: fx.Node) -> None:
        """Within a custom Function, the nodes that it names may be gone."""
        if as_made(node) in self._nodes:
            copies = (self._nodes.get(each) or self._applies.get(each) for each in node.all_input_nodes)
            args = tuple(filter(None, copies))
            self._adopt(node, self.graph.create_node("call_module", self._function(after_writes), args, {}, node.name))

    def _keep(self, write: fx.Node) -> None:
        self.helpers.setdefault("_keep", Keep())
        self._add("call_module", "_keep", (write,), "kept")

    def _argument(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return self._nodes[value]
        if _is_written(value):
            return value
        return self._add("call_module", self._helper("constant", Constant(value)), (), "constant")

    def _apply(self, applied: Applied, inside: list[fx.Node], writes: bool) -> None:
        assert applied.function is not None
        args = fx.node.map_aggregate(applied.args, self._argument)
        target = self._function(applied.function.apply, applied.modes if any(applied.modes[1:]) else None)
        call = self._add("call_module", target, args, applied.function.__name__)  # type: ignore[arg-type]
        self._applies.update(dict.fromkeys(inside, call))
        if writes:
            self._keep(call)
        for node, index in applied.outputs.items():
            self._nodes[node] = self._add("call_function", output_of, (call, index), "output_of")

    def _refuse_backward(self, node: fx.Node, applied: Applied) -> None:
        name = getattr(applied.function, "__name__", "a Function or a module's hook")
        refusal = self._argument(Refusal(f"the backward of {name}", applied.source))
        inputs = [self._nodes[each] for each in applied.inputs if each in self._nodes]
        self._nodes[node] = self._add(
            "call_function", refuse_backward, (refusal, self._nodes[node], *inputs), "refused"
        )

    def _add_hooks(self, nodes: list[fx.Node]) -> None:
        for hooked in (each for node in nodes if node in self._nodes for each in self._hooked.get(node, ())):
            hook = self._argument(hooked.hook or Refusal("the hook that is registered", hooked.source))
            self._keep(self._add("call_function", add_hook, (self._nodes[hooked.node], hook), "hook"))

    def _add_check(self, expectation: Expectation) -> None:
        subject, symbols = expectation.subject, self._program.symbols
        names: list[str] = []
        if isinstance(subject, fx.Node):
            if subject not in self._nodes:
                return  # inside a leaf module, which runs its own Python
            operands = [self._nodes[subject]]
        else:
            names = sorted(subject.symbols() if isinstance(subject, Real) else dims.free_symbols(subject))
            if not all(symbols[name].origin == "input" or symbols[name].formula in self._sizes.axes for name in names):
                return
            operands = [self._sizes.number(symbols[name].formula) for name in names]
        node = self._add("call_module", self._helper("expect", Expect(expectation, names)), tuple(operands), "expect")
        if expectation.place.source is not None:
            node.stack_trace = expectation.place.source.as_stack_trace()

    def add_output(self) -> None:
        interface = self._program.interface
        (last,) = self._recording.graph.find_nodes(op="output")
        joins = {as_made(each): each for each in last.all_input_nodes}
        results = list(fx.map_arg(interface.results, lambda each: self._nodes[joins.get(each, each)]))
        for lost in self._program.lost:
            refusal = self._argument(Refusal(*lost))
            results = [
                self._add("call_function", refuse_backward, (refusal, each, each), "refused")
                if isinstance(each, fx.Node) and "value" not in each.meta
                else each
                for each in results
            ]
        if not (self._objects or interface.changed_buffers) and _is_plain(interface.output):
            output = map_leaves(lambda each: results[each.index or 0] if type(each) is Slot else each, interface.output)
        else:
            paths = [".".join(filter(None, (each.path, modules.BUFFERS))) for each in interface.changed_buffers]
            tables = [self._add("get_attr", path, (), "buffers") for path in paths]
            models = [vars(each.owner)[modules.BUFFERS] for each in interface.changed_buffers]
            self.helpers["_outputs"] = Outputs(interface, self._object_paths, models)
            output = self._add("call_module", "_outputs", (results, self._objects, tables), "result")
        self.graph.output(output)


def _is_written(value: Any) -> bool:
    """Whether generated code can spell this argument."""
    return value is ... or (is_atom(value) and not callable(value))


def _is_plain(template: Any) -> bool:
    """Whether an output node can hold this structure as it is."""
    if type(template) in (tuple, list, dict):
        items = (*template, *template.values()) if type(template) is dict else template
        return all(map(_is_plain, items))
    return template.cls is None if type(template) is Slot else _is_written(template)


def _lasting_writes(lineage: Lineage) -> set[fx.Node]:
    """Find the writes that matter though no edge may show it: into an input or a buffer, or for a check to read."""
    return {
        lineage.shown(writer)
        for storage in set(lineage.storages.values())
        for writer in storage.writers
        if writer is not None and (storage.kind != "activation" or not lineage.shown(writer).users)
    }
