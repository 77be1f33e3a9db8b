"""Two oracles for a graph's edges: the values that real PyTorch computes, and the edges that ``torch.fx`` gives."""

import re
from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from shapetrace.record.replay import as_made


def ancestors(nodes):
    found, pending = set(nodes), list(nodes)
    while pending:
        new = set(pending.pop().all_input_nodes) - found
        found |= new
        pending += new
    return found


def output_nodes(graph):
    nodes = tree_leaves(graph.find_nodes(op="output")[0].args[0])
    return [each for each in nodes if isinstance(each, fx.Node) and "tensor_meta" in each.meta]


def from_paths_alone(traced, nodes, inputs):
    """Compute these nodes on real inputs, and leave out every node from which no path leads to them.

    If the values are not the model's, a node matters to them that has no path there.
    """
    needed, interpreter = ancestors(nodes), fx.Interpreter(traced.module, graph=traced.graph)
    interpreter.env = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs))
    with torch.no_grad():
        for node in traced.graph.nodes:
            if node in needed and node not in interpreter.env:
                interpreter.env[node] = interpreter.run_node(node)
            for done in set(interpreter.user_to_last_uses.get(node, ())).difference(nodes):
                interpreter.env.pop(done, None)
    return [interpreter.env[node] for node in nodes]


class Inside(fx.Tracer):
    """``symbolic_trace``, into torch's own layers too."""

    proxy_buffer_attributes = True

    def is_leaf_module(self, m, module_qualified_name):
        return False


def module_edges(graph, model):
    """The pairs of modules of which the first hands a tensor to a call of the second. Writes in place are left out."""

    def owner(node):
        stack = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path in paths]
        return "<input>" if node.op == "placeholder" else stack[-1] if stack else ""

    paths = dict(model.named_modules())
    is_ours = any("tensor_meta" in node.meta for node in graph.nodes)
    tensors = {node for node in graph.nodes if node.op != "get_attr" and ("tensor_meta" in node.meta or not is_ours)}
    calls = [node for node in tensors if node.op != "output" and as_made(node) is node]
    pairs = {
        (owner(each), owner(node)) for node in calls for each in map(as_made, node.all_input_nodes) if each in tensors
    }
    return {(first, second) for first, second in pairs if first != second}


class AsProxies(TorchFunctionMode):
    """Finds the edges between modules in a real run, for the models that fx cannot trace.

    As with fx's proxies, each call gives a new Python object, and that knows which module made it.
    """

    def __init__(self, model, inputs):
        self.model, self.stack, self.edges = model, [""], set()
        self.writes = False  # whether any call has written in place
        self.makers = WeakIdKeyDictionary(dict.fromkeys(inputs, "<input>"))

    def edges_of(self, *args, **kwargs):
        with ExitStack() as stack:
            for path, module in self.model.named_modules():
                stack.enter_context(mock.patch.object(module, "forward", partial(self.within, path, module.forward)))
            with self:
                self.model(*args, **kwargs)
        return self.edges

    def within(self, path, forward, /, *args, **kwargs):
        """A hook would miss a direct call of ``forward``."""
        self.stack.append(path)
        try:
            return forward(*args, **kwargs)
        finally:
            self.stack.pop()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        versions = {id(each): each._version for each in given}
        here = self.stack[-1]

        def named(tensor):
            if versions.get(id(tensor)) == tensor._version and not re.fullmatch(r".*[^_]_", func.__name__):
                tensor = nn.Parameter(tensor, tensor.requires_grad) if type(tensor) is nn.Parameter else tensor.detach()
            self.edges |= {(maker, here) for maker in makers if maker != here}
            self.makers[tensor] = here
            return tensor

        makers = [self.makers[each] for each in given if each in self.makers]
        result = func(*args, **(kwargs or {}))
        self.writes |= any(versions[id(each)] != each._version for each in given)
        has_tensors = any(isinstance(each, torch.Tensor) for each in tree_leaves(result))
        return tree_map_only(torch.Tensor, named, result) if has_tensors else result
