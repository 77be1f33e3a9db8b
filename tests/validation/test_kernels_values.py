"""The extension computes what autograd computes, and bad arguments raise."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from shapetrace import kernels
from support.kernel_calls import ALL, valid_calls

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(scope="module")
def ops():
    return kernels.load()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def rand(request):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.double).to(request.param).requires_grad_()


def autograd(output, *inputs):
    gradient = torch.linspace(-1, 2, output.numel()).view(output.shape).to(output)
    return gradient, torch.autograd.grad(output, inputs, gradient)


def test_every_op_has_the_arguments_of_its_aten_namesake(ops):
    assert len(kernels.op_names()) == 18
    for name in kernels.op_names():
        ours, theirs = getattr(ops, name).default._schema, getattr(torch.ops.aten, name).default._schema
        assert [(a.name, a.default_value) for a in ours.arguments] == [
            (a.name, a.default_value) for a in theirs.arguments
        ]


def test_valid_calls_equal_torch_ops(ops):
    for name, args in valid_calls():
        results = []
        for namespace in (ops, torch.ops.aten):
            with torch.random.fork_rng(devices=[]):
                results.append(getattr(namespace, name)(*args))
        assert_close(*results, msg=name)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_convolution(ops, rand, rank, transposed):
    x, bias = rand(2, 4, *[7] * rank), rand(6)
    weight = rand(*((4, 3) if transposed else (6, 2)), *[3] * rank)
    window = [2] * rank, [1] * rank, [2] * rank, transposed, [int(transposed)] * rank, 2
    y = torch.convolution(x, weight, bias, *window)
    gradient, expected = autograd(y, x, weight, bias)
    assert_close(ops.convolution(x, weight, bias, *window), y)
    assert_close(ops.convolution_backward(gradient, x, weight, [6], *window, ALL), expected)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(ops, rand, training):
    x, weight, bias = rand(3, 4, 5), rand(4), rand(4)
    running = rand(4).detach(), rand(4).detach().abs()
    y = F.batch_norm(x, *(each.clone() for each in running), weight, bias, training)
    gradient, expected = autograd(y, x, weight, bias)
    output, *saved = ops.native_batch_norm(x, weight, bias, *running, training, 0.1, 1e-5)
    assert_close(output, y)
    assert_close(ops.native_batch_norm_backward(gradient, x, weight, *running, *saved, training, 1e-5, ALL), expected)


def test_cudnn_batch_norm(ops, rand):
    x, weight, bias = rand(3, 4, 5, 5), rand(4), rand(4)
    if not x.is_cuda:
        with pytest.raises(NotImplementedError, match="cuDNN has no kernel for the CPU"):
            ops.cudnn_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)
        return
    gradient, expected = autograd(F.batch_norm(x, None, None, weight, bias, True), x, weight, bias)
    _, mean, variance, reserve = ops.cudnn_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)
    assert_close(
        ops.cudnn_batch_norm_backward(x, gradient, weight, None, None, mean, variance, 1e-5, reserve), expected
    )


def test_layer_norm(ops, rand):
    x, weight, bias = rand(2, 3, 4), rand(3, 4), rand(3, 4)
    gradient, expected = autograd(F.layer_norm(x, (3, 4), weight, bias), x, weight, bias)
    _, *statistics = ops.native_layer_norm(x, [3, 4], weight, bias, 1e-5)
    assert_close(ops.native_layer_norm_backward(gradient, x, [3, 4], *statistics, weight, bias, ALL), expected)
    masked = ops.native_layer_norm_backward(gradient, x, [3, 4], *statistics, weight, None, [False, True, False])
    assert_close(masked, (None, expected[1], None))


ONE_INPUT = {
    "gelu": (F.gelu, lambda ops, g, x, y: ops.gelu_backward(g, x)),
    "gelu tanh": (torch.nn.GELU("tanh"), lambda ops, g, x, y: ops.gelu_backward(g, x, approximate="tanh")),
    "relu": (F.relu, lambda ops, g, x, y: ops.threshold_backward(g, y, 0)),
    "hardswish": (F.hardswish, lambda ops, g, x, y: ops.hardswish_backward(g, x)),
    "hardtanh": (lambda x: F.hardtanh(x, -0.5, 1), lambda ops, g, x, y: ops.hardtanh_backward(g, x, -0.5, 1)),
    "softmax": (lambda x: x.softmax(1), lambda ops, g, x, y: ops._softmax_backward_data(g, y, 1, x.dtype)),
    "log_softmax": (lambda x: x.log_softmax(1), lambda ops, g, x, y: ops._log_softmax_backward_data(g, y, 1, x.dtype)),
    "pool": (lambda x: F.adaptive_avg_pool2d(x, (2, 3)), lambda ops, g, x, y: ops._adaptive_avg_pool2d_backward(g, x)),
    "dropout": (lambda x: F.dropout(x, 0.5), lambda ops, g, x, y: ops.native_dropout_backward(g, y != 0, 2.0)),
}  # fmt: skip


@pytest.mark.parametrize("name", ONE_INPUT)
def test_gradient(ops, rand, name):
    forward, backward = ONE_INPUT[name]
    x = rand(2, 3, 5, 7)
    y = forward(x)
    gradient, (expected,) = autograd(y, x)
    assert_close(backward(ops, gradient, x, y), expected)


def test_embedding(ops, rand):
    weight = rand(5, 3)
    ids = torch.tensor([[0, 4, 1], [1, 1, 2]], device=weight.device)
    gradient, (expected,) = autograd(F.embedding(ids, weight, padding_idx=2, scale_grad_by_freq=True), weight)
    assert_close(ops.embedding_dense_backward(gradient, ids, 5, 2, True), expected)


@pytest.mark.parametrize(
    ("name", "position", "value", "message"),
    [
        ("convolution", 8, 0, "groups must divide 6, got 0"),
        ("convolution", 3, [0, 1], "stride must be from 1"),
        ("convolution_backward", 0, torch.ones(2, 6, 9, 9), r"gradient must have shape \[2, 6, 4, 4\]"),
        ("native_batch_norm", 1, torch.ones(1), r"weight must have shape \[4\], got \[1\]"),
        ("native_batch_norm", 0, torch.ones(2, 4, device="meta"), "input must be on cpu or cuda"),
        ("native_batch_norm_backward", 5, None, "training needs save_mean"),
        ("native_layer_norm_backward", 3, torch.ones(2), "mean must have shape"),
        ("native_layer_norm_backward", 6, None, "gradient of an absent bias"),
        ("gelu_backward", 1, torch.ones(4, 1, 6), "gradient must have shape"),
        ("_adaptive_avg_pool2d_backward", 0, torch.ones(1, 1, 2, 3), "gradient must have shape"),
        ("embedding_dense_backward", 2, 3, "indices must be from 0 to 2, got 0 to 4"),
    ],
)
def test_bad_arguments_are_named(ops, name, position, value, message):
    args = next(args for op, args in valid_calls() if op == name)
    args[position] = value
    with pytest.raises(RuntimeError, match=message):
        getattr(ops, name)(*args)


def test_spoilt_arguments_never_crash(ops):
    script = Path(__file__).parents[1] / "support" / "kernel_calls.py"
    done = subprocess.run([sys.executable, script, "3000", "1"], capture_output=True, text=True)
    last = done.stdout.strip().rpartition("\n")[2]
    assert done.returncode == 0, f"{last}\n{done.stderr}"
    assert all(int(count) > 1000 for count in last.split())
