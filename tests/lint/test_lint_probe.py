"""The probe finds each bug on its line, which is marked, and is quiet on its mended twin."""

import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shapetrace import load, spec, trace
from shapetrace.lint.graph import Graph
from shapetrace.lint.probe import limits, replay

X, IDS = spec("batch seq 8"), spec("batch seq", torch.long)
MASK = spec("batch seq", torch.bool)


class Net(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.bug, self.project, self.score, self.embed = bug, nn.Linear(8, 8), nn.Linear(8, 1), nn.Embedding(64, 8)
        self.attend, self.rnn = nn.MultiheadAttention(8, 2, 0.5, batch_first=True), nn.GRU(8, 6, 2, batch_first=True)
        self.conv = nn.Conv1d(8, 8, 3)


class MeanOfTheBatch(Net):
    def forward(self, x):
        h = self.project(x)
        return h - (h.mean() if self.bug else h.mean(2, keepdim=True))  # here


class MaskTiledOverHeads(Net):
    def forward(self, x, mask):
        blocked = ~mask[:, None, :].expand(-1, x.shape[1], -1)
        blocked = blocked.repeat(2, 1, 1) if self.bug else blocked.repeat_interleave(2, 0)
        return self.attend(x, x, x, attn_mask=blocked)[0]  # here


class PositionsBySample(Net):
    def forward(self, x):
        table = self.embed.weight
        return x + (table[: x.shape[0], None] if self.bug else table[: x.shape[1]])  # here


class PaddingInTheMean(Net):
    def forward(self, ids, attention_mask):
        h, kept = self.embed(ids), attention_mask[..., None]
        return h.mean(1) if self.bug else (h * kept).sum(1) / kept.sum(1)  # here


class DividedByThePaddedLength(Net):
    def forward(self, x, padding_mask):
        kept = ~padding_mask[..., None]
        return (x * kept).mean(1) if self.bug else (x * kept).sum(1) / kept.sum(1)  # here


class MaskLeftOutIfFull(Net):
    """As transformers does, so the trace on a mask of ones cannot take padding."""

    def forward(self, x, mask):
        h = self.attend(x, x, x, key_padding_mask=None if mask.all() else ~mask)[0]
        return h.mean(1) if self.bug else (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)  # here


class LastStateAfterThePadding(Net):
    def forward(self, x, lengths):
        h, last = self.rnn(x)[0], (lengths - 1) * (not self.bug) + (x.shape[1] - 1) * self.bug
        return h[torch.arange(x.shape[0]), last]  # here


class MaskOnTheQueries(Net):
    def forward(self, x, mask):
        scores = (self.project(x) @ x.mT).masked_fill(~(mask[:, :, None] if self.bug else mask[:, None]), -1e4)
        return scores.softmax(-1) @ x  # here


class CausalSoftmaxOverTheQueries(Net):
    def forward(self, x):
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return (self.project(x) @ x.mT).masked_fill(later, -torch.inf).softmax(1 if self.bug else 2) @ x  # here


class CentredConvolutionInACausalModel(Net):
    def forward(self, x):
        h = self.conv(F.pad(x.mT, (1, 1) if self.bug else (2, 0))).mT  # here
        return F.scaled_dot_product_attention(h, h, h, is_causal=True)


class SoftmaxOverOneScore(Net):
    def forward(self, x):
        weights = self.score(x).softmax(-1 if self.bug else 1)  # here
        return (weights * x).sum(1)


class StateGivenBatchFirst(Net):
    def forward(self, x):
        return self.rnn(x, x.new_zeros((x.shape[0], 2, 6) if self.bug else (2, x.shape[0], 6)))[0]  # here


class NormWithoutKeepdim(Net):
    def forward(self, x):
        return x / x.norm(dim=(1, 2), keepdim=not self.bug)  # here


CASES = [
    (MeanOfTheBatch, (X,), "samples-mix"),
    (MaskTiledOverHeads, (X, MASK), "samples-mix"),
    (PositionsBySample, (X,), "batch-position"),
    (PaddingInTheMean, (IDS, IDS), "padding-leaks"),
    (DividedByThePaddedLength, (X, MASK), "padding-leaks"),
    (MaskLeftOutIfFull, (X, MASK), "padding-leaks"),
    (LastStateAfterThePadding, (X, spec("batch", torch.long)), "padding-leaks"),
    (MaskOnTheQueries, (X, MASK), "padding-leaks"),
    (CausalSoftmaxOverTheQueries, (X,), "future-leaks"),
    (CausalSoftmaxOverTheQueries, (spec("batch 10 8"),), "future-leaks"),
    (PaddingInTheMean, (spec("batch 10", torch.long),) * 2, "padding-leaks"),
    (CentredConvolutionInACausalModel, (X,), "future-leaks"),
    (SoftmaxOverOneScore, (X,), "constant-result"),
    (StateGivenBatchFirst, (X,), "batch-coincidence"),
    (NormWithoutKeepdim, (spec("batch=4 rows=3 columns=4"),), "batch-coincidence"),
]


def codes(model, inputs, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # every question was asked
        return [each.code for each in trace(model, inputs, **options).lint(probe=True)]


@pytest.mark.filterwarnings("ignore:The probe could not ask whether samples mix")
@pytest.mark.parametrize(("cls", "inputs", "code"), CASES, ids=[case[0].__name__ for case in CASES])
def test_a_bug_is_found_on_its_line_and_its_twin_is_quiet(cls, inputs, code):
    found = trace(cls(True), inputs).lint(probe=True)
    assert [(each.code, each.source.text.endswith("# here")) for each in found] == [(code, True)]
    assert codes(cls(False), inputs) == []


@pytest.mark.parametrize("options", [{}, {"backward": True}, {"device": "cuda"}, {"leaves": [nn.Linear]}], ids=str)
def test_a_weightless_model_in_bfloat16_is_probed(options):
    for bug in (True, False):
        model = MeanOfTheBatch(bug).to("meta", torch.bfloat16)
        found = codes(model, spec("batch seq 8", torch.bfloat16), **options)
        assert [each for each in found if each != "no-gradient"] == ["samples-mix"] * bug  # Net has idle layers


def test_nothing_changes_and_training_is_allowed_for():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.RReLU(), nn.Linear(8, 2))
    state, random = {name: each.clone() for name, each in model.state_dict().items()}, torch.get_rng_state()
    assert codes(model, spec("batch 8")) == []
    assert all(torch.equal(each, state[name]) for name, each in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random) and model.training and torch.is_grad_enabled()


def test_mixing_on_purpose_is_left_alone():
    assert codes(lambda x: (x @ x.T).logsumexp(1), spec("batch 8")) == []
    assert codes(lambda x: x + x[torch.randperm(x.shape[0])], spec("batch 8")) == []


def test_a_mask_may_be_one_that_is_added_to_the_scores():
    assert codes(lambda x, mask: (x @ x.mT + mask).softmax(-1) @ x, (X, spec("batch 1 seq"))) == []


@pytest.mark.parametrize(
    "model",
    [
        lambda x, mask: (x * (1 + mask[..., None]))[:, :-1],
        lambda x, mask: F.pad(x * (1 + mask[..., None]), (0, 0, 1, 0)).relu(),
        lambda x, mask: (x * (1 + mask[..., None])).flatten(1),
    ],
)
def test_a_fixed_length_that_is_cut_or_merged_is_not_taken_for_pooled(model):
    assert codes(model, (spec("batch 10 8"), spec("batch 10", torch.bool))) == []


def test_two_inputs_of_one_length_are_padded_together():
    def both(x, y, x_mask, y_mask):
        return (x * x_mask[..., None]).sum(1) + (y * y_mask[..., None]).sum(1)

    assert codes(both, (X, X, MASK, MASK)) == []


def test_a_model_that_returns_its_loss_is_judged_by_its_last_layer():
    for bug in (True, False):
        model = MeanOfTheBatch(bug)
        assert codes(lambda x: model(x).square().mean(), X) == ["samples-mix"] * bug  # noqa: B023


class Block(nn.Module):
    def __init__(self, width, bug=False):
        super().__init__()
        self.bug, self.up, self.down = bug, nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        h = x + self.down(self.up(x).relu())
        return h - h.mean(0) if self.bug else h


def test_repeated_blocks_run_once_and_an_odd_one_is_not_passed_over():
    with torch.device("meta"):
        model = nn.Sequential(*(Block(8192, bug=index == 20) for index in range(30)))  # 8B parameters
    t = trace(model, spec("batch 8192"))
    assert calls_of(t, "linear") == 4
    assert [(each.code, each.module) for each in t.lint(probe=True)] == [("samples-mix", "20")]


def calls_of(t, name):
    return list(replay.Replay(Graph(t._recording), t._program).names.values()).count(name)


@pytest.mark.parametrize("bug", [False, True])
def test_a_block_that_is_used_again_is_a_repeat(bug):
    t = trace(nn.Sequential(*[Block(8)] * 6, Block(8, bug), *[Block(8)] * 3), spec("batch 8"))
    assert calls_of(t, "linear") == 2 + 2 * bug
    assert [each.code for each in t.lint(probe=True)] == ["samples-mix"] * bug


def test_the_turns_of_a_recurrence_are_no_repeats():
    class Unrolled(nn.Module):
        def __init__(self):
            super().__init__()
            self.cells = nn.ModuleList([nn.GRUCell(8, 6)])

        def forward(self, x, mask):
            h = x.new_zeros(len(x), 6)
            for step in x.unbind(1):
                h = self.cells[0](step, h)
            return h

    assert codes(Unrolled(), (spec("batch 5 8"), spec("batch 5", torch.bool))) == ["padding-leaks"]


def test_a_block_that_ends_with_a_write_is_a_repeat():
    class Written(Block):
        def forward(self, x):
            h = super().forward(x)
            h[:, 1:] += 1
            return h

    assert calls_of(trace(nn.Sequential(*(Written(8) for _ in range(5))), spec("batch 8")), "linear") == 2


def test_large_weights_are_neither_made_nor_cast_whole():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.empty(64, 32768, 16384, dtype=torch.bfloat16, device="meta"))  # 34B

        def forward(self, x):
            h = torch.bmm(x.expand(64, -1, -1), self.weight.float().mT).mean(0)
            return F.linear(h - h.mean(0), self.weight[3].float().T)

    assert codes(Experts(), spec("batch 16384")) == ["samples-mix"]


def test_weights_that_the_model_writes_count_as_memory_unless_it_only_rescales_them():
    class Rewritten(nn.Sequential):
        def forward(self, x, write):
            with torch.no_grad():
                for block in self:
                    write(block.up.weight)
            return super().forward(x)

    with torch.device("meta"):
        model = Rewritten(*(Block(8192, bug=index == 3) for index in range(8)))
    assert codes(model, (spec("batch 8192"), lambda weight: weight.div_(2))) == ["samples-mix"]
    with pytest.warns(UserWarning, match="did not run: clamp at .* 2 GiB"):
        trace(model, (spec("batch 8192"), lambda weight: weight.clamp_(-1, 1))).lint(probe=True)


def test_a_quiet_model_takes_two_replays(monkeypatch):
    runs, run = [], replay.Replay.run
    monkeypatch.setattr(replay.Replay, "run", lambda self, batch: runs.append(batch) or run(self, batch))
    assert codes(SoftmaxOverOneScore(False), X) == [] and len(runs) == 2


@pytest.mark.parametrize("bug", [False, True])
def test_a_loop_that_pins_the_length_is_probed(bug):
    def summed(x, mask):
        steps = (x if bug else x * mask[..., None]).unbind(1)
        return torch.stack([sum(steps[: at + 1]) for at in range(x.shape[1])], 1), sum(steps)

    assert codes(summed, (spec("batch seq=6 8"), spec("batch seq=6", torch.bool))) == ["padding-leaks"] * bug


def test_a_mask_without_values_is_not_taken_for_a_leak():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("past", torch.ones(64, 64).tril())

        def forward(self, x):
            h = (x @ x.mT * self.past[: x.shape[1], : x.shape[1]]) @ x
            return F.scaled_dot_product_attention(h, h, h, is_causal=True)

    assert codes(Masked(), X) == []
    with pytest.warns(UserWarning, match="the buffer past may be a causal mask, and has no values"):
        assert trace(Masked().to("meta"), X).lint(probe=True) == []


def test_a_model_that_magnifies_rounding_gets_no_finding():
    layer = nn.Linear(8, 8)
    with pytest.warns(UserWarning, match="change with mere rounding"):
        assert trace(lambda x: (1e7 * (layer(x) + 1e-6 * x.mean())).sin(), X).lint(probe=True) == []


def test_findings_show_everywhere_once_probed(tmp_path):
    t = trace(MeanOfTheBatch(True), X)
    small = t.at(batch=4, seq=5)
    assert "samples-mix" not in str(small)
    (found,) = t.lint(probe=True)
    assert t.lint() == []
    assert all("samples-mix" in str(view) for view in (t, small, t.listing(), t.to_html()))
    assert json.loads(t.to_json())["findings"][0]["message"] == found.message
    t.to_json(tmp_path / "t.json")
    with pytest.warns(UserWarning, match="The probe did not run: a loaded trace"):
        assert [each.code for each in load(tmp_path / "t.json").lint(probe=True)] == ["samples-mix"]


def test_a_comment_silences_a_finding():
    def centred(x):
        return x - x.mean(0)  # shapetrace: ignore[samples-mix]

    assert codes(centred, X) == []


def test_it_says_what_did_not_run(monkeypatch):
    with pytest.warns(UserWarning, match="could not ask whether samples mix: no input has an axis that is named"):
        assert trace(lambda x: x - x.mean(), spec("n 8")).lint(probe=True) == []
    with pytest.warns(UserWarning, match="did not run: mul at .* 2 GiB"):
        trace(lambda x: x * torch.ones(1).expand(1 << 30), spec("batch 1")).lint(probe=True)
    with pytest.warns(UserWarning, match="did not run: ones at .* 2 GiB"):  # data decides this size
        trace(lambda x: x + torch.ones(((x > -9).sum() * 10**8).item()).sum(), spec("batch 1")).lint(probe=True)
    with pytest.warns(UserWarning, match="padding leaks: the model takes mask, but the trace was given none"):
        trace(lambda x, mask=None: x.mean(1), X).lint(probe=True)
    monkeypatch.setattr(limits, "MOST_WORK", 0)
    with pytest.warns(UserWarning, match="did not run: it would take more than"):
        trace(MeanOfTheBatch(True), X).lint(probe=True)
