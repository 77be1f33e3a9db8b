"""More bugs of each kind that the probe asks about. Each is found on its marked line, and its twin is quiet."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shapetrace import spec, trace

X, IMAGE, ROWS = spec("batch seq 8"), spec("batch 3 h=16 w=16"), spec("batch 8")
IDS, MASK, COUNTS = spec("batch seq", torch.long), spec("batch seq", torch.bool), spec("batch", torch.long)
CASES = []


def case(code, *inputs):
    def add(forward):
        CASES.append(pytest.param(forward, inputs, code, id=forward.__name__))
        return forward

    return add


class Layers(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.bug, self.project, self.score, self.head = bug, nn.Linear(8, 8), nn.Linear(8, 1), nn.Linear(8, 3)
        self.embed, self.norm = nn.Embedding(64, 8, padding_idx=0), nn.LayerNorm(8)
        self.encode = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.rnn, self.both = nn.LSTM(8, 8, batch_first=True), nn.GRU(8, 4, batch_first=True, bidirectional=True)
        self.conv, self.groups = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8)


def later(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)


# Samples mix.


@case("samples-mix", ROWS)
def scaled_by_the_largest_of_all(self, x):
    h = self.project(x)
    return h / (h.abs().max() if self.bug else h.abs().amax(1, keepdim=True))  # here


@case("samples-mix", X)
def rolled_without_a_dim(self, x):
    return self.project(x.roll(1) if self.bug else x.roll(1, 1))  # here


@case("samples-mix", X)
def reversed_along_the_batch(self, x):
    return self.rnn(x.flip(0 if self.bug else 1))[0]  # here


@case("samples-mix", ROWS, ROWS)
def pairs_stacked_and_viewed(self, x, y):
    both = torch.cat([x, y], 0 if self.bug else 1)
    return self.project(both.view(-1, 2, 8))  # here


@case("samples-mix", X)
def last_sample_for_last_step(self, x):
    h = self.rnn(x)[0]
    return self.head(h[-1] if self.bug else h[:, -1])  # here


@case("samples-mix", X)
def pooled_over_the_batch(self, x):
    return self.head(self.project(x).mean(0 if self.bug else 1))  # here


@case("samples-mix", X, COUNTS)
def gathered_from_the_first_sample(self, x, place):
    rows = self.project(x).flatten(0, 1)
    return rows[place if self.bug else place + x.shape[1] * torch.arange(len(x))]  # here


@case("crossed-broadcast", ROWS, COUNTS)
def each_action_of_each_sample(self, state, action):
    worth = self.head(state)
    return (worth[:, action] if self.bug else worth[torch.arange(len(state)), action]).square().mean()  # here


# A sample's place matters.


@case("batch-position", IDS)
def positions_counted_down_the_batch(self, ids):
    return self.embed(ids) + self.embed(torch.ones_like(ids).cumsum(0 if self.bug else 1))  # here


# Padding leaks.


@case("padding-leaks", IDS, IDS)
def mask_inverted(self, ids, attention_mask):
    return self.encode(self.embed(ids), src_key_padding_mask=attention_mask == int(self.bug))  # here


@case("padding-leaks", X, MASK)
def tokens_blocked_for_padding(self, x, valid):
    scores = self.score(x).masked_fill((valid if self.bug else ~valid)[..., None], -1e9)
    return (scores.softmax(1) * x).sum(1)  # here


@case("padding-leaks", IDS)
def mask_from_the_ids_inverted(self, ids):
    return self.encode(self.embed(ids), src_key_padding_mask=ids != 0 if self.bug else ids == 0)  # here


@case("padding-leaks", IDS)
def mask_from_the_ids_left_out_of_the_mean(self, ids):
    kept = ids != 0
    h = self.encode(self.embed(ids), src_key_padding_mask=~kept)
    return h.mean(1) if self.bug else (h * kept[..., None]).sum(1) / kept.sum(1, keepdim=True)  # here


@case("padding-leaks", X, MASK)
def scores_zeroed_for_blocked(self, x, valid):
    x = x * valid[..., None]
    scores = (self.project(x) @ x.mT).masked_fill(~valid[:, None], 0 if self.bug else -1e9)
    return scores.softmax(-1) @ x  # here


@case("padding-leaks", X, MASK)
def padding_zeroed_before_a_maximum(self, x, mask):
    return self.project(x).masked_fill(~mask[..., None], 0 if self.bug else -torch.inf).amax(1)  # here


@case("padding-leaks", X, COUNTS)
def both_directions_without_packing(self, x, lengths):
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return self.both(x if self.bug else packed)[1].transpose(0, 1).flatten(1)  # here


@case("padding-leaks", X, COUNTS)
def lengths_one_too_long(self, x, lengths):
    kept = (torch.arange(x.shape[1]) < lengths[:, None] + self.bug)[..., None]
    return (self.project(x) * kept).sum(1)  # here


# The future leaks.


@case("future-leaks", X)
def masked_scores_thrown_away(self, x):
    scores = self.project(x) @ x.mT
    masked = scores.masked_fill(later(x), -torch.inf)
    return (scores if self.bug else masked).softmax(-1) @ x  # here


@case("future-leaks", X)
def mask_of_ones_added(self, x):
    return self.encode(x, src_mask=later(x).float() if self.bug else later(x))  # here


@case("future-leaks", X)
def mask_after_the_softmax(self, x):
    scores = self.project(x) @ x.mT
    weights = (scores if self.bug else scores.masked_fill(later(x), -torch.inf)).softmax(-1)  # here
    return weights.masked_fill(later(x), 0) @ x


@case("future-leaks", X)
def past_blocked_for_the_future(self, x):
    return F.scaled_dot_product_attention(x, x, x, attn_mask=later(x) if self.bug else ~later(x))  # here


@case("future-leaks", X)
def filled_where_the_mask_keeps(self, x):
    scores = (self.project(x) @ x.mT).masked_fill(~later(x) if self.bug else later(x), -1e9)
    return scores.softmax(-1) @ x  # here


@case("future-leaks", X)
def normed_over_time(self, x):
    h = self.encode(x, src_mask=later(x))
    return self.groups(h.mT).mT if self.bug else self.norm(h)  # here


# A result is constant.


@case("constant-result", X)
def layer_norm_averaged_over_its_features(self, x):
    return self.norm(self.project(x)).mean(-1 if self.bug else 1)  # here


@case("constant-result", IMAGE)
def instance_norm_pooled(self, x):
    h = F.instance_norm(self.conv(x))
    return self.head(F.adaptive_avg_pool2d(h if self.bug else h.relu(), 1).flatten(1))  # here


@case("constant-result", X)
def attention_averaged_over_its_keys(self, x):
    weights = (self.project(x) @ x.mT).softmax(-1)
    return (weights.mean(2 if self.bug else 1)[..., None] * x).sum(1)  # here


@case("constant-result", X)
def written_out_softmax_of_one_score(self, x):
    weights = self.score(x).exp()
    return (weights / weights.sum(2 if self.bug else 1, keepdim=True) * x).sum(1)  # here


@case("constant-result", ROWS, COUNTS)
def cross_entropy_of_one_class(self, x, target):
    return F.cross_entropy((self.score if self.bug else self.head)(x), target * 0)  # here


@case("constant-result", ROWS)
def argmax_of_one_score(self, x):
    return (self.score if self.bug else self.head)(x).argmax(1)  # here


def found_in(forward, inputs, bug=False, training=True):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if bug else "error")  # every question was asked
        model = type("Net", (Layers,), {"forward": forward})(bug).train(training)
        return trace(model, inputs).lint(probe=True)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(("forward", "inputs", "code"), CASES)
def test_a_bug_is_found_on_its_line_and_its_twin_is_quiet(forward, inputs, code, training):
    found = found_in(forward, inputs, True, training)
    assert [(each.code, each.source.text.endswith("# here")) for each in found] == [(code, True)], found
    assert found_in(forward, inputs, False, training) == []


def test_an_inverted_mask_is_called_so_only_where_its_name_tells_its_meaning():
    assert "probably inverted" in found_in(mask_inverted, (IDS, IDS), bug=True)[0].message

    def either(self, ids, padding_mask):
        return mask_inverted(self, ids, padding_mask)

    def torchs(self, ids, src_key_padding_mask):
        return mask_inverted(self, ids, src_key_padding_mask)

    assert [len(found_in(either, (IDS, IDS), bug)) for bug in (False, True)] == [0, 0]
    assert [len(found_in(torchs, (IDS, IDS), bug)) for bug in (False, True)] == [1, 0]


def normed_twice(self, x):
    h = self.norm(x)
    return h / h.square().mean(-1, keepdim=True).sqrt() - h.mean(-1, keepdim=True)


def weights_that_are_normed_again(self, x):
    weights = self.project(x).softmax(-1)
    return weights / weights.sum(-1, keepdim=True)


def one_id_replaced(self, ids):
    return self.embed(ids).masked_fill((ids == 9)[..., None], 0).mean(1)


def positions_that_skip_padding(self, ids):
    return self.encode(self.embed(ids) + self.embed((ids != 0).cumsum(1) * (ids != 0)))


def other_samples_as_negatives(self, x, target):
    return F.cross_entropy(self.head(x)[:, target], torch.arange(len(x)))


def positions_hidden_to_be_predicted(self, x, mask):
    return self.encode(torch.where(mask[..., None], self.embed.weight[1], x))


def scores_of_spans(self, x):
    h = self.encode(x)
    return (self.project(h) @ h.mT).masked_fill(later(x).T, -1e9)


def a_mask_for_each_direction(self, x):
    return self.encode(x, later(x)) + self.encode(x, later(x).T)


def mean_of_each_position(self, x):
    return self.project(x).mean(0)


@pytest.mark.parametrize(
    ("forward", "inputs"),
    [
        (normed_twice, X),
        (weights_that_are_normed_again, X),
        (one_id_replaced, IDS),
        (positions_that_skip_padding, IDS),
        (other_samples_as_negatives, (ROWS, COUNTS)),
        (positions_hidden_to_be_predicted, (X, MASK)),
        (scores_of_spans, X),
        (a_mask_for_each_direction, X),
        (mean_of_each_position, X),
    ],
)
def test_what_only_looks_like_such_a_bug_is_left_alone(forward, inputs):
    assert found_in(forward, inputs, bug=True) == []
