"""Results that are easy to get wrong, written out."""

import pytest
import torch

from shapetrace import trace
from support.rules import tensors_in

ones = torch.ones
LONG, BOOL, HALF = ({"dtype": dtype} for dtype in (torch.int64, torch.bool, torch.float16))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda: (torch.arange(5), torch.arange(0, 5, 2), torch.arange(0, 1, 0.25)), "int64[5] int64[3] float32[4]"),
        (lambda: torch.cat([ones(0), ones(2, 3)], 1), "float32[2,3]"),
        (lambda: torch.cat([ones(2, **LONG), ones(2, **HALF)]), "float16[4]"),
        (lambda: torch.where(ones(2, 3, **BOOL), ones(3), ones(())), "float32[2,3]"),
        (lambda: torch.where(ones(2, **BOOL), ones(2), 0.0), "float32[2]"),
        (lambda: ones(2, dtype=torch.complex128).abs(), "float64[2]"),
        (lambda: ones(3).repeat(2, 2), "float32[2,6]"),
        (lambda: ones(3, 4).index_select(0, torch.zeros((), **LONG)), "float32[1,4]"),
        (lambda: ones(3, 4)[ones(2, dtype=torch.int32)], "float32[2,4]"),
        (lambda: (ones(1, 3, 1).squeeze((0, 2)), ones(()).squeeze(0)), "float32[3] float32[]"),
        (lambda: torch.var_mean(ones(2, 3), 1, keepdim=True), "float32[2,1] float32[2,1]"),
        (lambda: torch.var_mean(ones(2, 3, dtype=torch.complex64), 1), "float32[2] complex64[2]"),
        (lambda: torch.ops.aten.hardswish_backward(ones(2, 3), ones(3)), "float32[2,3]"),
    ],
)
def test_result(function, expected):
    real = [f"{tensor.dtype}{list(tensor.shape)}".removeprefix("torch.") for tensor in tensors_in(function())]
    for results in (real, map(repr, trace(function, ()).outputs)):
        assert [text.replace(" ", "") for text in results] == expected.split()


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool])
def test_data_decides_under_a_mask(dtype):
    count, columns = trace(lambda x, mask: x[mask], (ones(3, 4), ones(3, dtype=dtype))).outputs[0].shape
    assert not isinstance(count, int)
    assert columns == 4


def test_roll_gives_new_memory():
    # Writing to a view of an expanded tensor would be refused.
    traced = trace(lambda x: x.expand(3).roll(1).add_(1), ones(1))
    assert traced.outputs[0].stride == (1,)
