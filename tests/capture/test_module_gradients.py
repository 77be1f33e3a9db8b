"""``t.module`` gives the model's gradients, with its custom Functions and hooks, or its backward pass raises."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shapetrace import TraceError, spec, trace


@dataclass
class Settings:
    factor: float


class Scaled(torch.autograd.Function):
    """Rounds, and passes the gradient on times what ``factor`` gives for ``thing``."""

    @staticmethod
    def forward(ctx, x, thing, factor):
        ctx.factor = factor(thing)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None, None


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, block):
        ctx.block, ctx.x = block, x
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.block(x := ctx.x.detach().requires_grad_()).backward(grad)
        return x.grad, None


class Reversed(torch.autograd.Function):
    """Its forward makes no call."""

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 7


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.second, self.settings, self.body = nn.Linear(4, 4), nn.Linear(4, 4), Settings(3.0), body

    def forward(self, x):
        return self.body(self, x)

    def tripled(self, grad):
        return grad * self.settings.factor


def hooked(y, hook, removed=False):
    handle = y.register_hook(hook)
    if removed:
        handle.remove()
    return y.sin()


def with_state(self, x):
    self.settings.factor = 5.0
    return Scaled.apply(self.first(x), self, lambda model: model.settings.factor)


def with_a_module_hook(self, x):
    with self.second.register_full_backward_hook(lambda module, given, _: (given[0] * 2,)):
        return self.second(self.first(x))


KEPT = {
    "an object": lambda self, x: Scaled.apply(self.first(x), self.settings, lambda each: each.factor),
    "a new object": lambda self, x: Scaled.apply(self.first(x), Settings(2.0), lambda each: each.factor),
    "a module": lambda self, x: Recomputed.apply(self.first(x), self.second),
    "a closure": lambda self, x: Recomputed.apply(self.first(x), lambda y: self.second(y).tanh()),
    "on the input": lambda self, x: self.first(Scaled.apply(x, 2, float)),
    "twice on the input": lambda self, x: self.first(Scaled.apply(Scaled.apply(x, 2, float), 3, float)),
    "without a gradient": lambda self, x: self.first(torch.no_grad()(lambda: Scaled.apply(x, 2, float))() + x),
    "in autocast": lambda self, x: self.first(
        torch.autocast("cpu")(lambda: Recomputed.apply(x, self.second))().float()
    ),
    "a hook on a result": lambda self, x: hooked(Scaled.apply(self.first(x), 2, float), torch.neg),
    "in a checkpoint": lambda self, x: checkpoint(
        lambda y: Scaled.apply(self.second(y), 2, float), self.first(x), use_reentrant=True
    ),
    "in place": lambda self, x: Doubled.apply(self.first(x)).sin(),
    "a hook": lambda self, x: hooked(self.first(x), lambda grad: -grad),
    "a method as hook": lambda self, x: hooked(self.first(x), self.tripled),
    "a removed hook": lambda self, x: hooked(self.first(x), self.tripled, removed=True),
}
REFUSED = {
    "no call, in a checkpoint": lambda self, x: checkpoint(
        lambda y: Reversed.apply(y.sin()), self.first(x), use_reentrant=True
    ),
    "no call": lambda self, x: self.second(Reversed.apply(self.first(x))),
    "no call, on the input": lambda self, x: self.second(Reversed.apply(x)),
    "a computed tensor": lambda self, x: Recomputed.apply(self.first(x), lambda y: y * x),
    "changed state": with_state,
    "a hook with a tensor": lambda self, x: hooked(self.first(x), lambda grad, mask=x > 0: grad * mask),
    "a hook with a size": lambda self, x: hooked(self.first(x), lambda grad, n=x.shape[0]: grad / n),
    "a module's hook": with_a_module_hook,
}


def gradients(call, model, x):
    model.zero_grad()
    call(x := x.clone().requires_grad_()).sum().backward()
    return [x.grad, *(each.grad for each in model.parameters())]


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", KEPT)
def test_the_gradients_are_the_models(name, backward):
    model, x = Model(KEPT[name]), torch.randn(5, 4)
    module = trace(model, spec("batch 4"), backward=backward).module
    torch.testing.assert_close(gradients(module, model, x), gradients(model, model, x))


@pytest.mark.parametrize("name", REFUSED)
def test_a_backward_that_cannot_be_repeated_raises(name):
    model, x = Model(REFUSED[name]), torch.randn(5, 4)
    module = trace(model, spec("batch 4")).module
    with pytest.raises(TraceError, match=r"(?s)cannot repeat.*test_module_gradients\.py"):
        gradients(module, model, x)
    torch.testing.assert_close(module(x), model(x))


def test_a_hook_on_a_weight_runs_once():
    model, x = Model(lambda self, x: self.first(x)), torch.randn(5, 4)
    model.first.weight.register_hook(lambda grad: grad * 2)
    module = trace(model, spec("batch 4"), backward=True).module
    torch.testing.assert_close(gradients(module, model, x), gradients(model, model, x))


def hooks_a_node(layer, x):
    y = layer(x)
    y.grad_fn.register_prehook(lambda grads: (2 * grads[0],))
    return y


def hooks_a_weight(layer, x):
    layer.weight.register_hook(lambda grad: 2 * grad)
    return layer(x)


def has_a_target(layer, x):
    with torch.no_grad():
        target = layer(x.flip(1))
    return layer(x) - target


def reverses_in_a_checkpoint(layer, x):
    return checkpoint(lambda x: layer(Reversed.apply(x)), layer(x), use_reentrant=True)


class Around(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.layer, self.call = nn.Linear(4, 4), call

    def forward(self, x):
        return self.call(self.layer, x)


@pytest.mark.parametrize(
    ("call", "grad", "words"),
    [
        (hooks_a_node, True, "a hook on a grad_fn"),
        (hooks_a_weight, True, "a hook on a weight"),
        (has_a_target, False, "a block without gradients"),
        (reverses_in_a_checkpoint, True, "the backward of"),
    ],
)
def test_what_changes_gradients_unseen_makes_backward_raise(call, grad, words):
    model, x = Around(call), torch.randn(3, 4)
    with torch.set_grad_enabled(grad):
        module = trace(model, spec("batch 4")).module
    result = module(x)
    torch.testing.assert_close(result, model(x))
    with pytest.raises(TraceError, match=f"{words}.*test_module_gradients.py"):
        result.sum().backward()
