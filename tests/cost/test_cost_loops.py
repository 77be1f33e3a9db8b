"""Steps whose calls differ from each other, or that have hooks on their weights, against real runs."""

import collections
import gc
import itertools
import math
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils

from shapetrace import TraceError, load, spec, trace
from support.ranks import Meter

X = spec("batch=8 64")


def mlp():
    return nn.Sequential(*(each for _ in range(2) for each in (nn.Linear(64, 64), nn.GELU())))


def real_peak(build, batch, calls):
    """The highest peak of all calls but the first."""
    step, models = build()
    meter, peaks = Meter(), []
    meter.follow([[*each.parameters(), *each.buffers()] for each in models])
    gc.collect(0)
    with meter:
        for _ in range(calls):
            meter.peak = 0
            step(torch.randn(batch, 64))
            peaks.append(meter.peak)
    return max(peaks[1:])


def assert_real(build, calls, batches=(4, 256)):
    t = trace(build()[0], X)
    for batch in batches:
        assert t.at(batch=batch).cost.peak_bytes == pytest.approx(real_peak(build, batch, calls), rel=0.02)
    assert not [each for each in t.lint() if each.code == "growth"]
    return t


def by_remainder(period):
    count = 0

    def is_due():
        nonlocal count
        count += 1
        return count % period == 0

    return is_due


def by_reset(period):
    state = types.SimpleNamespace(left=period)

    def is_due():
        state.left -= 1
        if state.left:
            return False
        state.left = period
        return True

    return is_due


def by_new_key(period):
    state = collections.Counter()

    def is_due():
        state["calls"] += 1
        return state["calls"] % period == period - 1

    return is_due


def by_length(period):
    seen = []
    return lambda: seen.append(0) or len(seen) % period == 0


def by_iterator(period):
    counter = itertools.count(1)
    return lambda: next(counter) % period == 0


def by_membership(period):
    state = {"calls": 0}
    return lambda: state.update(calls=state["calls"] + 1) or state["calls"] in {period, 2 * period}


def by_turns(period):
    state = {"turn": True}
    return lambda: state.update(turn=not state["turn"]) or state["turn"]


def accumulating(is_due):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        model(x).square().mean().backward()
        if is_due():
            optimizer.step()
            optimizer.zero_grad()

    return step, [model]


@pytest.mark.parametrize(
    ("counter", "period"),
    [
        (by_remainder, 2),
        (by_remainder, 12),
        (by_reset, 5),
        (by_new_key, 4),
        (by_length, 7),
        (by_iterator, 3),
        (by_membership, 3),
        (by_turns, 2),
    ],
)
def test_accumulation_has_the_peak_of_its_cycle(counter, period):
    assert_real(lambda: accumulating(counter(period)), 2 * period + 1)


def test_a_long_cycle_takes_few_calls_and_leaves_the_counter_as_it_was(capsys, tmp_path):
    is_due = by_remainder(200)
    t = trace(accumulating(lambda: print("call") or is_due())[0], X)
    assert capsys.readouterr().out.count("call") <= 6
    assert any(node.name == "optimizer_step" for node in t.graph.nodes)
    assert any("whole cycle" in each for each in t.cost.notes)
    assert [is_due() for _ in range(200)].index(True) == 199
    assert (
        load(t.to_json(path := tmp_path / "t.json") or path).at(batch=3).cost.peak_bytes
        == t.at(batch=3).cost.peak_bytes
    )


class Trainer:
    """It accumulates, and counts the optimizer's steps apart, for a penalty and an average."""

    def __init__(self):
        self.model, self.calls, self.updates, self.average = mlp(), 0, 0, None
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def step(self, x):
        loss = self.model(x).mean() * min(1, self.calls / 10)
        if self.calls > 20:
            real = x.detach().requires_grad_()
            loss = loss + torch.autograd.grad(self.model(real).sum(), real, create_graph=True)[0].square().mean()
        loss.backward()
        self.calls += 1
        if self.calls % 3 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.updates += 1
            if self.updates % 5 == 0:
                now = [each.detach().repeat(4, *[1] * each.ndim) for each in self.model.parameters()]
                self.average = [torch.lerp(old, new, 0.1) for old, new in zip(self.average or now, now)]


def test_counters_within_each_other_are_followed():
    assert_real(lambda: ((trainer := Trainer()).step, [trainer.model]), 31)


def warming_up(is_late):
    model, state = mlp(), types.SimpleNamespace(step=0, seen=0.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        state.step += 1
        state.seen += state.step / 2
        optimizer.param_groups[0]["lr"] = 0.1 * 0.99**state.step
        loss = model(x).square().mean() * (state.step / 100)
        if is_late(state.step):
            loss = loss + model(x.repeat(4, 1)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, [model]


@pytest.mark.parametrize(
    "is_late",
    [
        lambda step: step / 40 > 0.5,
        lambda step: step * 0.05 >= 1,
        lambda step: step**0.5 > 4.5,
        lambda step: max(0.0, step / 40 - 0.5) > 0,
        lambda step: round(abs(-step / 40)) == 1,
    ],
)
def test_a_float_that_follows_from_a_counter_is_followed(is_late):
    assert_real(lambda: warming_up(is_late), 25, batches=[256])


@pytest.mark.parametrize(
    ("is_late", "words"),
    [
        (lambda step: step * 1e-4 > 0.5, "only after more than 256 calls"),
        (lambda step: math.cos(step / 40) < 0.5, "cannot be followed"),
        (lambda step: 0.9**step < 0.1, "cannot be followed"),
        (lambda step: float(step) / 40 > 0.5, "cannot be followed"),
    ],
)
def test_a_test_of_a_float_that_is_not_followed_is_named(is_late, words):
    (said,) = trace(warming_up(is_late)[0], X).cost.notes
    assert words in said and "test_cost_loops.py" in said


@pytest.mark.parametrize("holder", [types.SimpleNamespace, dict])
def test_a_float_that_is_itself_the_counter_is_followed(holder):
    def make():
        model, state = mlp(), holder(progress=0.0, best=math.inf)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x):
            if holder is dict:
                state["progress"] += 0.025
            else:
                state.progress += 0.025
                state.best = min(state.best, 3.0)
            loss = model(x).square().mean()
            if (state["progress"] if holder is dict else state.progress) > 0.5:
                loss = loss + model(x.repeat(4, 1)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step, [model]

    assert_real(make, 25, batches=[256])


def test_a_counter_in_an_argument_counts_on():
    def step(state, x):
        state.model(x).square().mean().backward()
        state.calls += 1
        if state.calls % 4 == 0:
            state.optimizer.step()
            state.optimizer.zero_grad()

    state = types.SimpleNamespace(model=(model := mlp()), optimizer=torch.optim.AdamW(model.parameters()), calls=0)
    want = trace(accumulating(by_remainder(4))[0], X).cost.peak_bytes
    assert (trace(step, (state, X)).cost.peak_bytes, state.calls) == (want, 0)


def test_a_branch_that_fails_or_comes_late_is_named():
    model, count = mlp(), 0

    def step(x):
        nonlocal count
        model(x).sum().backward()
        count += 1
        if count % 10 == 0:
            raise OSError("no validation data")
        if count % 5000 == 0:
            pytest.fail("this would upload a checkpoint")

    notes = " ".join(trace(step, X).cost.notes)
    assert "tracing it failed: OSError: no validation data" in notes
    assert "only after more than 256 calls" in notes


def keeping(keep):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(x):
        optimizer.zero_grad()
        output = model(x)
        F.l1_loss(output, x).backward()
        optimizer.step()
        keep(output, x)

    return step, [model]


def running_total():
    state = {"total": 0.0}

    def keep(output, x):
        loss = F.mse_loss(output, x)
        state["total"] += loss

    return keep


def in_a_list(kept):
    return lambda output, x: kept.append(output.detach())


def joined():
    state = {"all": torch.zeros(0, 64)}
    return lambda output, x: state.update(all=torch.cat([state["all"], output.detach()]))


@pytest.mark.parametrize(
    ("keep", "line", "tensors"),
    [(running_total, "+= loss", 2), (lambda: in_a_list([]), "kept.append", 1), (joined, "torch.cat", 1)],
)
def test_memory_that_grows_is_a_finding(keep, line, tensors):
    t = trace(keeping(keep())[0], X)
    (found,) = t.lint()
    assert found.code == "growth"
    assert line in found.source.text
    assert f"by {tensors * 8 * 64 * 4:,} bytes" in found.message


def test_a_list_of_losses_is_no_finding():
    losses = []
    assert not trace(keeping(lambda output, x: losses.append(output.detach().sum()))[0], X).lint()


def test_memory_that_stops_growing_has_its_last_peak():
    assert_real(lambda: keeping(in_a_list(collections.deque(maxlen=6))), 9)


def test_hooks_on_weights_run():
    def build():
        model, kept = mlp(), {}

        def update(weight):
            weight.data.add_(weight.grad, alpha=-0.01)
            weight.grad = None

        for name, weight in model.named_parameters():
            weight.register_hook(lambda grad, name=name: kept.update({name: grad.repeat(2, *[1] * grad.ndim)}))
            weight.register_post_accumulate_grad_hook(update)
        build.kept = kept
        return lambda x: model(x).square().mean().backward(), [model]

    assert_real(build, 3)
    trace(build()[0], X)
    assert not build.kept


def test_a_hook_that_checks_its_gradient_takes_the_healthy_side():
    def check(grad):
        if grad.isnan().any():
            raise FloatingPointError

    model = mlp()
    model[0].weight.register_hook(check)
    assert len(trace(model, X, backward=True).grads) == 4


def test_an_averaged_model_is_past_its_first_update():
    def build():
        step, (model,) = keeping(lambda output, x: average.update_parameters(model))
        average = swa_utils.AveragedModel(model)
        return step, [model, average]

    assert_real(build, 3, batches=(1, 4))


class Branching(torch.optim.SGD):
    def __init__(self, weights, keeps):
        super().__init__(weights, lr=0.1)
        self.defaults["keeps"] = keeps

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight.grad.norm() > 1:
                weight.grad.mul_(0.5)
            if self.defaults["keeps"] and weight.grad.norm() < 1:
                self.state[weight]["small"] = weight.grad.clone()


def test_an_optimizer_is_refused_only_where_a_value_decides_its_state():
    model = mlp()

    def stepping(optimizer):
        return lambda x: (model(x).sum().backward(), optimizer.step())

    assert trace(stepping(Branching(model.parameters(), False)), X).cost.peak_bytes != 0
    with pytest.raises(TraceError, match="Branching"):
        trace(stepping(Branching(model.parameters(), True)), X)
