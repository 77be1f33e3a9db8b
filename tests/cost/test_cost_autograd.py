"""The ways in which a model steers autograd, each against a real step."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from shapetrace import spec, trace
from support.real_costs import measure


class SignOnly(torch.autograd.Function):
    """Keeps less than the ops that it runs would."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x > 0)
        return x.relu() * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * 2


def frozen_first(net, x):
    with torch.no_grad():
        x = net.a(x).tanh()
    return net.b(x).tanh()


def nested_checkpoints(net, x):
    def inner(x):
        return net.b(checkpoint(lambda x: net.a(x).sin(), x, use_reentrant=False)).cos()

    return checkpoint(inner, net.c(x), use_reentrant=False)


def drops_a_branch(net, x):
    net.c(x).exp().sin()
    return net.a(x).tanh()


def penalises_its_gradient(net, x):
    hidden = net.a(x)
    (slope,) = torch.autograd.grad(net.b(hidden.tanh()).sum(), hidden, create_graph=True)
    return slope * slope


FORWARDS = {
    "unused": lambda net, x: net.a(x).tanh(),
    "no_grad": frozen_first,
    "detached": lambda net, x: net.b(net.a(x).detach()).tanh(),
    "shared": lambda net, x: net.a(net.a(x).tanh()),
    "tied": lambda net, x: F.linear(net.a(x).relu_(), net.a.weight.T),
    "function": lambda net, x: net.b(SignOnly.apply(net.a(x))),
    "views": lambda net, x: net.a(x)[:, :3].sin() + net.b(x).chunk(2, -1)[1][:, :3].cos(),
    "dropout": lambda net, x: net.b(F.dropout(net.a(x), 0.5)),
    "nested": nested_checkpoints,
    "sequential": lambda net, x: checkpoint_sequential([net.a, torch.sin, net.b, net.c], 2, x, use_reentrant=False),
    "dropped": drops_a_branch,
    "second_order": penalises_its_gradient,
}


class Net(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(16, 16) for _ in range(3))
        self.b.weight.requires_grad_(False)
        self.run = run

    def forward(self, x):
        return self.run(self, x)


@pytest.mark.parametrize("name", FORWARDS)
def test_gradients_and_costs_follow_autograd(name):
    model = Net(FORWARDS[name])
    traced = trace(model, spec("batch=2 16"), backward=True, loss=torch.sum)
    for batch in (3, 200):
        real, fixed = measure(model, {"x": torch.ones(batch, 16)}, torch.sum), traced.at(batch=batch)
        assert {path: (meta.shape, meta.dtype) for path, meta in fixed.grads.items()} == real.grads
        assert (fixed.cost.flops, fixed.cost.backward_flops) == (real.flops, real.backward_flops)
        assert fixed.cost.saved_bytes == real.saved_bytes
        assert fixed.cost.peak_bytes == pytest.approx(real.peak_bytes, rel=0.02)
