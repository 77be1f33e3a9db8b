"""A refused call says which change would make it work, and real PyTorch agrees."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shapetrace import TraceError, spec, trace

SIZES = {"batch": 3, "seq": 5, "h": 6, "w": 7}


def message(fn, *inputs, **options):
    with pytest.raises(TraceError) as caught:
        trace(fn, tuple(spec(*each) if isinstance(each, tuple) else spec(each) for each in inputs), **options)
    return str(caught.value)


def real(each):
    axes, dtype = each if isinstance(each, tuple) else (each, torch.float32)
    return torch.zeros([SIZES.get(axis) or int(axis) for axis in axes.split()], dtype=dtype)


def fill(input, mask):
    return input.masked_fill(mask, 0)


def attend(query, attn_mask):
    return F.scaled_dot_product_attention(query, query, query, attn_mask=attn_mask)


@pytest.mark.parametrize(
    ("fn", "inputs", "fix"),
    [
        (nn.Conv1d(8, 4, 3), {"input": "batch seq 8"}, "input.transpose(1, 2)"),
        (nn.Conv2d(3, 4, 3), {"input": "batch h w 3"}, "input.permute(0, 3, 1, 2)"),
        (F.cross_entropy, {"input": "batch seq 20", "target": ("batch seq", torch.long)}, "input.transpose(1, 2)"),
        (fill, {"input": "batch 4 seq seq", "mask": ("batch seq seq", torch.bool)}, "mask.unsqueeze(1)"),
        (fill, {"input": "batch 4 seq seq", "mask": ("batch seq", torch.bool)}, "mask[:, None, None]"),
        (attend, {"query": "batch 4 seq 8", "attn_mask": ("batch seq seq", torch.bool)}, "attn_mask.unsqueeze(1)"),
        (torch.matmul, {"input": "batch seq 8", "other": "batch seq 8"}, "other.transpose(1, 2)"),
    ],
)
def test_a_change_of_axes_is_named_and_no_default_is_blamed(fn, inputs, fix):
    text = message(fn, *inputs.values())
    assert f"fix: {fix} would make it work" in text and "default" not in text
    tensors = {name: real(each) for name, each in inputs.items()}
    with pytest.raises(RuntimeError):
        fn(*tensors.values())
    fn(*{**tensors, re.match(r"\w+", fix)[0]: eval(fix, dict(tensors))}.values())


def test_a_layers_width_is_named():
    assert "in_features=5 would make it work" in message(nn.Linear(8, 3), "batch 5", backward=True)
    assert "in_channels=1 would make it work" in message(nn.Conv2d(3, 4, 3), "batch 1 h w")
    cnn = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(10, 2))
    assert "in_features=144 would make it work at h=8, w=8" in message(cnn, "batch 3 h=8 w=8")


def test_a_change_that_works_only_by_chance_is_not_offered():
    assert "fix" not in message(torch.add, "batch=4 5", "5 4")


def test_a_batch_that_meets_an_inner_axis_is_not_blamed():
    assert "default" not in message(torch.add, "batch 4 6", "batch 5")
    assert "batch=2 are defaults" in message(torch.add, "batch 6", "4 6")


def test_a_state_that_was_given_batch_first_is_named():
    lstm = nn.LSTM(8, 6, batch_first=True)
    text = message(lambda x, h: lstm(x, (h, h)), "batch seq 8", "batch 1 6")
    assert "transpose(0, 1) of the first state" in text and "[1, batch, 6]" in text and "default" not in text
    text = message(lambda x: lstm(x, (torch.zeros(len(x), 1, 6),) * 2), "batch seq 8")
    assert "transpose(0, 1) of the first state" in text and "default" not in text
