"""Traces for CUDA against torch's own autocast and choice of ops, which it applies to tensors that claim CUDA."""

import copy
import json
import os
import subprocess
import sys

import pytest
import torch

from shapetrace import ShapeError
from support import layers_cuda
from support.layers import Layer, traced_calls
from support.layers_table import LAYERS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def claimed():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-W", "ignore", layers_cuda.__file__]
    return json.loads(subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout)


@pytest.mark.parametrize("autocast", layers_cuda.MODES)
@pytest.mark.parametrize("name", layers_cuda.CASES)
def test_ops_and_dtypes_are_torchs_own(claimed, name, autocast):
    layer, expected = layers_cuda.CASES[name], claimed[f"{name} {autocast}"]
    if isinstance(layer.call, torch.nn.Module):
        layer = Layer(copy.deepcopy(layer.call).requires_grad_(False), *layer.operands)
    with torch.no_grad():
        traced = layer.trace(device="cuda", autocast=autocast)
    assert [str(meta.dtype) for meta in traced.outputs] == expected["outputs"]
    # A plain trace leaves out the insides of a call that has a cuDNN reserve.
    if autocast or not any("cudnn_batch_norm" in call for call in expected["calls"]):
        assert layers_cuda.summary(traced_calls(traced)) == expected["calls"]


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "binary_cross_entropy" and "mixed" not in name])
def test_training_on_cuda_adds_no_guard(name, autocast):
    forward = LAYERS[name].trace(device="cuda")
    training = LAYERS[name].trace(backward=True, device="cuda", autocast=autocast)
    # Autocast lets attention choose among other kernels, which test its sizes.
    choosing = {str(each) for each in training.guards if autocast and "attention" in name and each.kind == "branch"}
    assert set(map(str, training.guards)) - choosing <= set(map(str, forward.guards))
    assert choosing or set(map(str, training.guards)) == set(map(str, forward.guards))
    assert [meta.shape for meta in training.outputs] == [meta.shape for meta in forward.outputs]


def test_autocast_refuses_what_torch_calls_unsafe():
    with pytest.raises(ShapeError, match="with_logits"):
        LAYERS["binary_cross_entropy"].trace(device="cuda", autocast=torch.float16)


def test_autocast_leaves_float64_and_cpu_tensors_alone():
    layer = Layer(lambda x, y: (x @ x.T, y.cpu() @ y.cpu().T, y @ y.T), "s t: float64", "s t")
    dtypes = [meta.dtype for meta in layer.trace(device="cuda", autocast=torch.float16).outputs]
    assert dtypes == [torch.float64, torch.float32, torch.float16]
