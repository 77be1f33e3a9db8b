"""Rules that are wrong on purpose are caught, and the pytest helper says so."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from shapetrace import TensorMeta, patch, spec, trace, validate
from shapetrace.meta import data_size
from shapetrace.testing import check_patch

aten = torch.ops.aten
X = spec("n=4 m=6")


def found(function, rule, inputs=X, target=None, **options):
    t = trace(lambda *args: function(*args), inputs, patches={target or function: rule})
    report = validate(t, **options)
    assert report.ok == (not report.mismatches)
    return [each for each in report.mismatches if each.rule == rule.__name__]


def test_a_shape():
    def swapped(input):
        return TensorMeta(input.shape[::-1], input.dtype)

    def model(x):
        return torch.sin(x)

    first = found(model, swapped, target=torch.sin)[0]
    assert (first.node, first.op, first.rule, first.route) == ("sin", "sin", "swapped", "python")
    assert (first.field, first.predicted, first.real) == ("shape", "[m, n] = [6, 4]", "[4, 6]")
    assert first.source.text == "return torch.sin(x)" and first.sizes == {"n": 4, "m": 6}


def test_a_dtype():
    first = found(torch.sin, lambda input: TensorMeta(input.shape, input.dtype), spec("n", torch.long))[0]
    assert (first.field, first.predicted, first.real) == ("dtype", "int64", "float32")


def test_a_stride():
    first = found(torch.t, lambda input: TensorMeta(input.shape[::-1], input.dtype))[0]
    assert (first.field, first.predicted, first.real) == ("stride", "[n, 1] = [4, 1]", "[1, 6]")


def test_a_stride_at_an_example_of_one():
    assert found(torch.t, lambda input: TensorMeta(input.shape[::-1], input.dtype), spec("n=1 6"))


def test_a_gradient_that_does_not_flow():
    x = spec("n", requires_grad=True)
    first = found(torch.zeros_like, lambda input: TensorMeta(input.shape, input.dtype), x)[0]
    assert (first.field, first.predicted, first.real) == ("requires_grad", "True", "False")


@pytest.mark.parametrize("formula", [lambda n: 2, lambda n: n // 2, lambda n: (n + 2) // 3])
def test_a_formula_that_is_right_at_the_example_alone(formula):
    def rule(input, *window):
        return TensorMeta((1, formula(input.shape[1])), input.dtype)

    options = {"function": lambda x: F.avg_pool1d(x, 1, 2), "rule": rule, "target": F.avg_pool1d}
    options["inputs"] = spec("1 n=4")
    assert not found(**options, sizes={"n": 4})
    wrong = found(**options)
    assert wrong and all(each.field == "shape" and each.sizes != {"n": 4} for each in wrong)


def test_two_sizes_that_are_equal_in_the_example():
    square = spec("n=4 m=4")
    assert found(torch.sin, lambda input: TensorMeta(input.shape[::-1], input.dtype), square)[0].field == "shape"


def test_an_ignored_output_mask():
    def every_gradient(gradient, input, weight, bias_sizes, *rest):
        return tuple(TensorMeta(shape, input.dtype) for shape in (input.shape, weight.shape, bias_sizes))

    patches = {aten.convolution_backward.default: every_gradient}
    report = validate(trace(nn.Sequential(nn.Conv2d(3, 4, 3)), spec("batch 3 8 8"), backward=True, patches=patches))
    first = report.mismatches[0]
    assert (first.phase, first.module, first.route, first.rule) == ("backward", "0", "extension", "every_gradient")
    assert (first.output, first.field, first.real) == ("[0]", "presence", "None") and not report.ok


def test_a_missing_output():
    first = found(torch.frexp, lambda input: (TensorMeta(input.shape, input.dtype),))[0]
    assert (first.output, first.field, first.predicted, first.real) == ("[1]", "presence", "None", "int32[4, 6]")


def test_a_rule_that_accepts_what_the_kernel_refuses():
    first = found(torch.mm, lambda a, b: TensorMeta((a.shape[0], b.shape[1]), a.dtype), (X, X))[0]
    assert first.field == "error" and "cannot be multiplied" in first.real


@pytest.mark.parametrize(("bounds", "claim"), [(lambda n: (n // 2, 0), "<="), (lambda n: (n, 1), ">= 1")])
def test_a_bound_on_a_size_that_data_decides(bounds, claim):
    def rule(input):
        return TensorMeta((data_size(*bounds(TensorMeta(input.shape, input.dtype).numel())), 1), torch.long)

    assert claim in found(torch.nonzero, rule, spec("n=8", torch.bool))[0].predicted


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm1d(6, affine=True), []

    def forward(self, x):
        self.calls.append(x.shape)
        return {"pairs": self.norm(x.repeat(2, 1)), "none": None}


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.cat([x, x])

    @staticmethod
    def backward(ctx, gradient):
        return sum(gradient.chunk(2))


@patch(Double)
def double(x):
    return TensorMeta((2 * x.shape[0], *x.shape[1:]), x.dtype)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_helper_runs_a_copy_of_a_patched_module(device):
    with torch.device(device):
        module = Pairs()
    weight = module.norm.weight
    report = check_patch(module, spec("n 6"), patches={Pairs: lambda *args: {"pairs": double(args[-1]), "none": None}})
    assert len(report.checked) >= 3
    assert module.calls == [] and module.norm.weight is weight and weight.device.type == device
    assert device == "meta" or (module.norm.num_batches_tracked == 0 and not module.norm.running_mean.any())


def test_the_helper_takes_an_autograd_function():
    assert check_patch(Double, X, sizes={"n": 9}).checked[0].arguments == "float32[9, 6]"


def test_the_helper_takes_a_custom_op():
    @torch.library.custom_op("validation_test::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x[::2].clone()

    check_patch(halve, X, patches={halve: lambda x: TensorMeta(((x.shape[0] + 1) // 2, x.shape[1]), x.dtype)})
    with pytest.raises(AssertionError, match=r"shape: predicted \[n//2, m\] = \[2, 9\], real \[3, 9\]"):
        check_patch(halve, X, patches={halve: lambda x: TensorMeta((x.shape[0] // 2, x.shape[1]), x.dtype)})


def test_the_helper_fails_where_it_would_prove_nothing():
    with pytest.raises(AssertionError, match="no rule of yours answered"):
        check_patch(torch.sin, X)
    with pytest.raises(AssertionError, match="no rule of yours answered"):
        check_patch(torch.sin, X, patches={torch.sin: lambda input: NotImplemented})
    with pytest.raises(AssertionError, match="too large"):
        check_patch(Double, X, sizes=[{"n": 2}, {"n": 10**12}])
