"""What a user of torch.fx expects: hooks that are called, a module that fx's tools take, and a trace that travels."""

import copy
import gc
import importlib
import inspect
import pickle
import types

import networkx
import pytest
import torch
from torch import fx, nn
from torch.fx.passes.split_module import split_module

from shapetrace import GuardError, ShapeTracer, TraceError, spec, trace
from support.eager import tensors_in


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2)

    def forward(self, x, scale=2, *, shift=None):
        return self.last(self.norm(self.first(x))).view(x.shape[0] * 2) * scale


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("rows", [["00011", "01111"], ["10000", "00011"], ["00000", "00001"]])
def test_the_module_has_zeros_where_the_encoders_fast_path_has(rows, grad):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)).eval(), torch.randn(2, 5, 8)
    padding = torch.tensor([[each == "1" for each in row] for row in rows])
    traced = trace(model, {"src": spec("batch seq 8"), "src_key_padding_mask": spec("batch seq", torch.bool)})
    with torch.set_grad_enabled(grad):
        wanted = model(x, src_key_padding_mask=padding)
        for module in (traced.module, pickle.loads(pickle.dumps(traced.module))):
            torch.testing.assert_close(module(x, src_key_padding_mask=padding), wanted)


def resnet():
    import torchvision

    inputs = {"x": spec("batch=2 3 h=64 w=64")}
    return torchvision.models.resnet18(), inputs, lambda n: {"x": torch.randn(n, 3, 32 * n, 10 + 32 * n)}


def language_model(kind):
    import transformers as hf

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, vocab_size=50, use_cache=False, **sizes))
    return model, {"input_ids": spec("batch seq=6", torch.long)}, lambda n: {"input_ids": torch.randint(50, (n, 3 * n))}


MODELS = {"resnet18": resnet, "bert": lambda: language_model("bert"), "llama": lambda: language_model("llama")}


@pytest.fixture(scope="module", params=MODELS)
def library_model(request):
    torch.manual_seed(0)
    model, specs, make = MODELS[request.param]()
    return model.eval(), trace(model, specs), make


def assert_same(got, wanted):
    torch.testing.assert_close(tensors_in(got), tensors_in(wanted), atol=1e-4, rtol=1e-4)


def test_a_subclass_gets_the_backward_pass_and_the_cost():
    class Tagging(ShapeTracer):
        def create_node(self, *args, **kwargs):
            node = super().create_node(*args, **kwargs)
            node.meta["tag"] = "mine"
            return node

    model = Net()
    tagged, plain = (trace(model, spec("n 4"), backward=True, tracer=each) for each in (Tagging, None))
    assert {node.meta.get("tag") for node in tagged.graph.nodes} == {"mine"}
    assert tagged.to_json() == plain.to_json()


def test_hooks_are_called_as_fx_calls_them():
    def recording(base):
        class Recording(base):
            seen = {"call_module": [], "path_of_module": set(), "getattr": set()}  # noqa: RUF012

            def is_leaf_module(self, m, module_qualified_name):
                return isinstance(m, nn.LayerNorm)

            def call_module(self, m, forward, args, kwargs):
                self.seen["call_module"].append(m)
                return super().call_module(m, forward, args, kwargs)

            def path_of_module(self, mod):
                self.seen["path_of_module"].add(mod)
                return super().path_of_module(mod)

            def getattr(self, attr, attr_val, parameter_proxy_cache):
                self.seen["getattr"].add(attr)
                return super().getattr(attr, attr_val, parameter_proxy_cache)

        return Recording

    model, ours, theirs = Net(), recording(ShapeTracer), recording(fx.Tracer)
    graph = trace(model, spec("n 4"), tracer=ours).graph
    theirs().trace(model)
    assert ours.seen == theirs.seen
    assert [node.target for node in graph.find_nodes(op="call_module")] == ["norm"]


def test_hooks_change_the_graph():
    class Changing(ShapeTracer):
        def call_module(self, m, forward, args, kwargs):
            return args[0] if isinstance(m, nn.LayerNorm) else super().call_module(m, forward, args, kwargs)

        def path_of_module(self, mod):
            return super().path_of_module(mod).upper()

        def create_arg(self, a):
            return 3.0 if type(a) is float else super().create_arg(a)

    model, x = Net(), torch.randn(5, 4)
    traced = trace(model, (spec("n 4"), 0.5), tracer=Changing)
    assert "FIRST.weight" in [node.target for node in traced.graph.nodes]
    assert_same(traced.module(x, 0.5), model.last(model.first(x)).flatten() * 3)


def test_a_tracer_must_be_one_of_ours():
    with pytest.raises(TraceError, match="subclass of ShapeTracer"):
        trace(Net(), spec("n 4"), tracer=fx.Tracer)


def test_the_module_has_the_models_signature():
    model = Net()
    module = trace(model, spec("n 4")).module
    assert inspect.signature(module.forward) == inspect.signature(model.forward)
    with pytest.raises(GuardError, match="scale"):
        module(torch.ones(1, 4), 3)


def test_the_module_prints_the_models_lines():
    assert "self.last(self.norm" in trace(Net(), spec("n 4")).module.print_readable(print_output=False)


def test_the_module_pickles_and_copies(library_model):
    model, traced, make = library_model
    inputs = make(3)
    for twin in (pickle.loads(pickle.dumps(traced.module)), copy.deepcopy(traced.module)):
        assert_same(twin(**inputs), model(**inputs))


def test_the_module_splits(library_model):
    model, traced, make = library_model
    module, inputs = traced.module, make(3)
    order = {node: index for index, node in enumerate(module.graph.nodes)}
    parts = split_module(module, module, lambda node: 2 * order[node] // len(order))
    result, wanted = parts(**inputs), model(**inputs)
    assert type(result) is type(wanted)
    assert_same(result, wanted)


@pytest.mark.filterwarnings("ignore:Was not able to save")
def test_the_module_goes_to_a_folder(library_model, tmp_path, monkeypatch):
    model, traced, make = library_model
    name, inputs = f"saved_{type(model).__name__}", make(3)
    traced.module.to_folder(tmp_path / name, "Saved")
    monkeypatch.syspath_prepend(tmp_path)
    assert_same(importlib.import_module(name).Saved().eval()(**inputs), model(**inputs))


def test_the_module_exports_with_our_symbols(library_model):
    model, traced, make = library_model
    exported = torch.export.export(traced.module, (), make(2), dynamic_shapes=traced.dynamic_shapes())
    inputs = make(3)
    assert_same(exported.module()(**inputs), model(**inputs))


def test_the_module_exports_to_onnx(library_model):
    pytest.importorskip("onnxruntime")
    model, traced, make = library_model
    shapes, inputs = traced.dynamic_shapes(), make(3)
    program = torch.onnx.export(traced.module, (), kwargs=make(2), dynamic_shapes=shapes, verbose=False, optimize=False)
    assert_same(list(program(**inputs)), model(**inputs))


def test_export_is_told_the_bounds():
    table = torch.zeros(16)
    traced = trace(lambda x: x + table[: x.shape[1]], spec("batch seq=8"))
    ((batch, seq),) = (axes.values() for axes in traced.dynamic_shapes().values())
    assert (batch.__name__, seq.__name__, seq.max) == ("batch", "seq", 16)


@pytest.mark.parametrize("travel", [copy.deepcopy, lambda traced: pickle.loads(pickle.dumps(traced))])
def test_a_trace_travels(travel):
    traced = trace(Net(), spec("n 4"), backward=True, optimizer=lambda weights: torch.optim.Adam(weights))
    for each in (traced, traced.at(n=7)):
        twin = travel(each)
        assert twin.graph is not each.graph and twin.to_json() == each.to_json()
    assert travel(traced).at(n=9).cost.peak_bytes == traced.at(n=9).cost.peak_bytes


def test_a_finished_trace_holds_no_part_of_the_capture():
    traced = trace(Net(), spec("n 4"), backward=True, optimizer=torch.optim.Adam)
    assert traced.cost.params and traced.module
    seen, pending = set(), [traced]
    while pending:
        value = pending.pop()
        if id(value) not in seen and not isinstance(value, (type, types.ModuleType, types.FunctionType)):
            seen.add(id(value))
            assert not type(value).__module__.startswith("shapetrace.capture"), type(value)
            pending += gc.get_referents(value)


def test_graphml(tmp_path):
    graph = trace(Net(), spec("n 4"), backward=True).to_networkx()
    networkx.write_graphml(graph, tmp_path / "net.graphml")
    assert set(networkx.read_graphml(tmp_path / "net.graphml").edges) == set(graph.edges)
