"""The rarer spellings of common ops, which have rules of their own."""

import pytest
import torch

from shapetrace import DataDependentError, ShapeError, spec, trace
from support.rules import agrees, cases


@cases("""
    aten._native_batch_norm_legit.no_stats(x, y, y, True, 0.1, 1e-5) | a b 3 | b
    aten._native_batch_norm_legit_no_training.default(x, y, y, y, y, 0.1, 1e-5) | a b 3 | b
    aten._convolution.default(x, y, None, [2], [1], [1], False, [0], 1, False, False, True, True) | a 2 b | c 2 3
    aten._embedding_bag_per_sample_weights_backward.default(x, x, y, y[:1], y, 0) | a b | k: long
    torch.dropout(x, 0.5, True), torch.dropout(x, 0.5, False), torch.dropout_(x.clone(), 0.5, True) | a b
    torch.group_norm(x, 2, y, y) | a 4 b | 4
    aten.repeat_interleave.Tensor(x + 2, output_size=2 * x.shape[0]) | a: long
    x.__rmatmul__(y) | a b | c a
    torch.fft.rfftfreq(x.shape[0]), x.split_with_sizes([1, x.shape[0] - 1]) | a
""")
def test_holds_wherever_torch_runs(function, operands):
    agrees(function, *operands, empty=False)


@pytest.mark.parametrize("compare", [torch.allclose, torch.equal])
def test_a_comparison_of_whole_tensors_needs_data(compare):
    def model(x, y):
        return x if compare(x, y) else x[:1]

    x = torch.ones(2, 3)
    for y in (x, x + 1):
        traced = trace(model, (spec("n 3", like=x), spec("n 3", like=y)))
        assert traced.at(n=2).outputs[0].shape == model(x, y).shape and traced.assumptions
    with pytest.raises(DataDependentError):
        trace(model, (spec("n 3"), spec("n 3")))


def test_allclose_needs_shapes_that_broadcast():
    with pytest.raises(ShapeError):
        trace(torch.allclose, (spec("n 3"), spec("n 4")))
