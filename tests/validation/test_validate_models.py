"""Training traces of real models hold on real kernels."""

import pytest
import torch

from shapetrace import trace, validate
from support.training_models import MODELS

CONVOLUTIONS = {"convolution", "convolution_backward", "native_batch_norm", "native_batch_norm_backward"}
LAYER_NORMS = {"native_layer_norm", "native_layer_norm_backward", "gelu_backward"}
THROUGH_EXTENSION = {
    "resnet18": CONVOLUTIONS | {"threshold_backward"},
    "mobilenetv3": CONVOLUTIONS | {"hardswish_backward"},
    "vit": LAYER_NORMS | {"convolution_backward"},
    "bert": LAYER_NORMS | {"embedding_dense_backward", "_softmax_backward_data"},
    "llama": {"embedding_dense_backward", "_log_softmax_backward_data"},
}


def training_trace(name, **options):
    model = MODELS[name]
    with torch.device("meta"):
        network = model.build()
    return trace(network, model.specs(), backward=True, loss=model.loss, **options)


@pytest.mark.parametrize("name", THROUGH_EXTENSION)
def test_a_training_trace_holds(name):
    report = validate(training_trace(name))
    assert report.ok and not report.skipped and not report.notes, report
    assert len(report.sizes) == 3
    assert {each.op.split(".")[1] for each in report.checked if each.route == "extension"} >= THROUGH_EXTENSION[name]
    assert {(each.phase, each.route) for each in report.checked} >= {("forward", "python"), ("backward", "torch.ops")}


@pytest.mark.parametrize("name", ["vit", "llama"])
def test_autocast_holds(name):
    report = validate(training_trace(name, autocast=torch.bfloat16), sizes=MODELS[name].sizes[0])
    assert report.ok and not report.skipped, report
    assert any("bfloat16[" in each.arguments for each in report.checked)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", THROUGH_EXTENSION)
def test_a_cuda_training_trace_holds(name):
    report = validate(training_trace(name, device="cuda"))
    assert report.ok and not report.skipped, report
