"""What is public is a promise: a program written against it must keep working."""

import inspect
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import shapetrace
from shapetrace.compat import versions

SIGNATURES = {
    "trace": "model, inputs=(), kwargs=None, *, backward=False, loss=None, optimizer=None, device=None, autocast=None, "
    "leaves=None, patches=None, assume=None, max_nodes=200000, tracer=None, gpu=None, "
    "axes=None, accumulate=1, mesh=None, parallelize=None, compile=None, "
    "explore=False",
    "spec": "shape, dtype=None, *, like=None, values=None, requires_grad=False",
    "patch": "*targets, flops=None, backward_flops=None, saves=None, scratch=None, backward_scratch=None, "
    "override=False",
    "job": "model, *, quantize=None, lora=None, checkpoint=False, decode=False, dtype=None, backward=False, loss=None",
    "plan": "model, *, gpu, gpus=1, inputs=None, **sizes",
    "trace_script": "path, args=(), *, gpu=None, ranks=1",
    "load": "path",
    "validate": "t, *, device=None, sizes=None, memory='2GiB'",
    "TensorMeta": "shape, dtype, stride=None, *, requires_grad=False, device=None, offset=0",
    "TensorMeta.view": "self, shape, stride, offset=None, dtype=None",
    "ShapeTracer": "*, leaves=None, patches=None, assume=None, max_nodes=200000",
    "ShapeTracer.trace": "self, root, inputs=(), kwargs=None",
    "Trace.at": "self, mapping=None, /, **sizes",
    "Trace.largest": "self, symbol, mapping=None, /, *, memory=None, **sizes",
    "Trace.legal": "self, symbol, mapping=None, /, **sizes",
    "Trace.dynamic_shapes": "self",
    "Trace.lint": "self, *, probe=False",
    "Trace.listing": "self, module=None",
    "Trace.table": "self, depth=None",
    "Trace.to_json": "self, path=None",
    "Trace.to_html": "self, path=None",
    "Trace.to_networkx": "self",
}
PROPERTIES = (
    "graph backward_graph module inputs outputs symbols guards assumptions grads saved cost collectives paths error"
)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    owner, _, method = name.partition(".")
    function = getattr(getattr(shapetrace, owner), method) if method else getattr(shapetrace, owner)
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    assert str(inspect.Signature(parameters)) == f"({SIGNATURES[name]})"


def test_the_public_names_are_the_documented_ones():
    reference = (Path(__file__).parents[1] / "docs/api.md").read_text()
    assert set(re.findall(r"^\| \[`(\w+)`\]", reference, re.M)) == set(shapetrace.__all__)
    assert set(re.findall(r"^::: shapetrace\.(\w+)$", reference, re.M)) == set(shapetrace.__all__)
    for name in shapetrace.__all__:
        assert ">>>" in getattr(shapetrace, name).__doc__, name
    members = {name for name in vars(shapetrace.Trace) if not name.startswith("_")}
    assert members == {*PROPERTIES.split(), *(name[6:] for name in SIGNATURES if name.startswith("Trace."))}


def test_errors_share_a_base():
    for error in (shapetrace.ShapeError, shapetrace.GuardError, shapetrace.DataDependentError):
        assert issubclass(error, shapetrace.TraceError)


def test_tracing_imports_no_more_than_it_needs():
    program = """
import sys, shapetrace
assert "torch" not in sys.modules
import torch
before = set(sys.modules)
shapetrace.trace(torch.nn.Linear(2, 2), shapetrace.spec("n 2")).at(n=1)
shapetrace.trace(torch.nn.Linear(2, 2), shapetrace.spec("n 2"), backward=True).cost
print([name for name in ("sympy", "torch._dynamo", "rich", "networkx") if name in sys.modules.keys() - before])
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"


def test_releases_of_torch_outside_the_range(monkeypatch):
    check = partial(versions.require_supported_torch.__wrapped__, shapetrace._try_a_trace)
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    monkeypatch.setattr(versions, "RELEASE", (2, 9))
    with pytest.raises(ImportError, match=r"2\.9\.1\+cpu is too old"):
        check()
    monkeypatch.setattr(versions, "RELEASE", (3, 0))
    with pytest.warns(UserWarning, match="untested"):
        check()
    monkeypatch.delattr("shapetrace.capture.sizes.symnode.SymNode.is_int")
    with pytest.raises(ImportError, match="has changed"):
        check()
