"""``trace(model)`` takes its inputs from annotations, or from what the first layers demand."""

# ruff: noqa: F722

import pytest
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from shapetrace import ShapeError, TraceError, trace
from shapetrace.cli import main


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 20)  # registered first, and called last
        self.embed, self.rnn = nn.Embedding(20, 8), nn.GRU(8, 8, batch_first=True)

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids))[0])


class Tagger(Words):
    def forward(self, ids: Int[Tensor, "b words"], extra: Float[Tensor, "b d"], *, mask: Bool[Tensor, "b words"]):
        return self.head(self.embed(ids) + extra[:, None]) * mask[..., None]


class Scaled(Words):
    def forward(self, ids, gain):
        return self.embed(ids) * gain[..., None]


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 4, 5), nn.Linear(2304, 10)

    def forward(self, x):
        return self.head(self.conv(x).view(-1, 2304))


class Captions(Words):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)

    def forward(self, image, ids):
        return self.conv(image).mean((2, 3)) + self.embed(ids).mean(1)


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (nn.Sequential(nn.Linear(12, 8), nn.ReLU()).bfloat16(), "[bfloat16[batch, 12]]"),
        (nn.Sequential(nn.BatchNorm2d(5), nn.Conv2d(5, 4, 3)), "[float32[batch, 5, h, w]]"),
        (nn.Conv1d(3, 4, 3), "[float32[batch, 3, length]]"),
        (nn.LSTM(8, 4), "[float32[seq, batch, 8]]"),
        (nn.MultiheadAttention(8, 2, batch_first=True), f"[{', '.join(['float32[batch, seq, 8]'] * 3)}]"),
        (LeNet(), "[float32[batch, 1, 28, 28]]"),
        (Words(), "[int64[batch, seq]]"),
        (Captions(), "[float32[batch, 3, h, w], int64[batch, seq]]"),
        (Tagger(), "[int64[b, words], float32[b, 8], bool[b, words]]"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_the_inputs_are_chosen_and_listed(model, inputs):
    t = trace(model)
    assert str(t.inputs) == inputs and t.lint() == []
    assert t.assumptions[0].basis == "guessed" and "no inputs were given" in str(t)


class Layers(Words):
    def __init__(self):
        super().__init__()
        self.encode, self.conv = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Conv2d(4, 4, 1)


def attended(self, x, mask):
    heads = self.head(x).unflatten(-1, (2, 10)).transpose(1, 2)
    return (heads @ heads.mT).masked_fill(mask == 0, -1e9).softmax(-1)


@pytest.mark.parametrize(
    ("forward", "inputs"),
    [
        (lambda self, ids, mask: self.embed(ids) * mask[..., None], "[int64[batch, seq], bool[batch, seq]]"),
        (lambda self, x, mask: self.head(x) + (1 - mask)[..., None], "[float32[batch, seq, 8], int64[batch, seq]]"),
        (lambda self, x, src_mask: self.encode(x, src_mask), "[float32[batch, seq, 8], bool[seq, seq]]"),
        (attended, "[float32[batch, seq, 8], bool[batch, 1, 1, seq]]"),
        (lambda self, x, mask: self.conv(torch.cat([x, mask], 1)), "[float32[batch, 3, h, w], bool[batch, 1, h, w]]"),
        (
            lambda self, x, lengths: self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))[1],
            "[float32[batch, seq, 8], int64[batch]]",
        ),
    ],
)
def test_a_mask_or_lengths_follow_the_first_input(forward, inputs):
    assert str(trace(type("Net", (Layers,), {"forward": forward})()).inputs) == inputs


def test_the_trace_runs_as_the_model_does():
    model, ids = Words(), torch.randint(20, (3, 7))
    assert torch.allclose(trace(model).module(ids), model(ids))


def test_a_mistake_behind_the_first_layer_is_the_models_own():
    with pytest.raises(ShapeError, match=r"(?s)needs 5 input features, got 4.*input is float32\[batch, 9\]"):
        trace(nn.Sequential(nn.Linear(9, 4), nn.Linear(5, 2)))


def test_inputs_that_nothing_tells_are_asked_for():
    with pytest.raises(TraceError, match=r'(?s)the shape of gain.*"ids": spec\("batch seq", torch.int64\)'):
        trace(Scaled())


def test_a_function_without_arguments_is_traced_as_it_is():
    t = trace(lambda: torch.ones(3))
    assert t.inputs == [] and t.assumptions == []


def test_the_command_says_what_it_chose_and_probes(capsys):
    assert main([f"{__file__}:Words", "--quiet", "--lint"]) == 0
    printed = capsys.readouterr()
    assert "ids is int64[batch, seq]" in printed.err and "No findings" in printed.out
    assert main([f"{__file__}:Scaled"]) == 2
    assert "--input 'ids: int64[batch seq]' --input 'gain: batch seq'" in capsys.readouterr().err
    assert main(["torch.nn:LayerNorm(1)", "--input", "batch 1", "--quiet", "--lint"]) == 1
    assert "constant-result" in capsys.readouterr().out
