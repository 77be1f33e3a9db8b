"""Weights that are not registered or get no gradient, against what eager PyTorch does with the same model."""

import pytest
import torch
from torch import nn

from shapetrace import load, spec, trace

OUTSIDE = nn.Linear(8, 8)


class Net(nn.Module):
    def __init__(self, step, **held):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.step = step
        for name, value in held.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.step(self, self.first(x))


def lint(model, **options):
    return trace(model, spec("batch 8"), **options).lint()


@pytest.mark.parametrize(
    ("step", "held", "words"),
    [
        (lambda m, x: m.a[1](m.a[0](x)), [nn.Linear(8, 8), nn.Linear(8, 8)], "layer a.0 (and 1 more like it)"),
        (lambda m, x: m.a["k"](x), {"k": nn.Linear(8, 8)}, "nn.ModuleDict"),
        (lambda m, x: x @ m.a, torch.ones(8, 8, requires_grad=True), "Make it an nn.Parameter"),
        (lambda m, x: x * m.a[0], [nn.Parameter(torch.ones(8))], "the tensor a.0, [8]"),
        (lambda m, x: x + m.a[:8], torch.ones(20), "register_buffer"),
        (lambda m, x: x + m.a.to(x.dtype), torch.ones(8), "register_buffer"),
        (lambda m, x: nn.Linear(8, 2)(x), None, "made here on every call"),
        (lambda m, x: x * nn.Parameter(torch.ones(8)), None, "Make it in __init__"),
        (lambda m, x: OUTSIDE(x), None, "Assign it to self"),
    ],
)
def test_what_the_model_has_not_registered(step, held, words):
    model = Net(step, a=held)
    assert list(model.state_dict()) == ["first.weight", "first.bias"]
    [found] = lint(model)
    assert found.code == "unregistered" and words in found.message
    assert found.source.line == step.__code__.co_firstlineno


@pytest.mark.parametrize(
    ("step", "held"),
    [
        (lambda m, x: m.a[0](x), nn.ModuleList([nn.Linear(8, 8)])),
        (lambda m, x: m.a[0](x), [nn.ReLU()]),
        (lambda m, x: x + m.a.to(x.device), torch.ones(8)),
        (lambda m, x: x + m.a.type_as(x), torch.ones(8)),
        (lambda m, x: (setattr(m, "a", [each.to(x.device) for each in m.a]), x + m.a[0])[1], [torch.ones(8)]),
        (lambda m, x: (nn.Linear(8, 8), x)[1], None),
        (lambda m, x: x * m.a, torch.tensor(2.0)),
        (lambda m, x: x[:, m.a], torch.arange(3)),
        (lambda m, x: x.detach().requires_grad_() + torch.randn(8, requires_grad=True), None),
    ],
)
def test_what_works_where_it_is_is_left_alone(step, held):
    assert lint(Net(step, a=held)) == []


def test_a_global_layer_in_a_forward():
    class Borrower(nn.Module):
        def forward(self, x):
            return OUTSIDE(x)

    [found] = lint(Borrower())
    assert found.code == "unregistered" and found.source.text == "return OUTSIDE(x)"
    assert lint(lambda x: OUTSIDE(x)) == []


def under_no_grad(model, x):
    with torch.no_grad():
        teacher = model.a(x)
    return x - teacher


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda m, x: x, "a gets no gradient, as the step never uses it"),
        (lambda m, x: x + m.a(x).detach(), "a gets no gradient, as none flows back through this detach"),
        (lambda m, x: x.gather(1, m.a(x).argmax(1, keepdim=True)), "through this argmax"),
        (lambda m, x: (m.a(x), x)[1], "the loss does not depend on it"),
        (under_no_grad, "it runs under no_grad"),
    ],
)
def test_a_parameter_without_a_gradient(step, words):
    model = Net(step, a=nn.Linear(8, 8))
    [found] = lint(model, backward=True)
    assert found.code == "no-gradient" and words in found.message and found.source.file == __file__
    model(torch.ones(2, 8)).sum().backward()
    assert [name for name, each in model.named_parameters() if each.grad is None] == ["a.weight", "a.bias"]
    model.a.requires_grad_(False)
    assert lint(model, backward=True) == []


def test_a_layer_for_another_input_is_no_mistake_but_a_forgotten_one_is():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.text, self.image = nn.Linear(8, 8), nn.Linear(8, 8)
            self.forgotten = nn.Linear(8, 8)
            self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

        def reset_parameters(self):
            self.forgotten.reset_parameters()

        def forward(self, x, pixels=None):
            if pixels is not None:
                x = x + self.image(pixels)
            return self.layers[0](self.text(x))

    found = lint(Both(), backward=True)
    assert [each.message.split()[0] for each in found] == ["forgotten", "layers.1"]
    assert found[0].source.text == "self.forgotten = nn.Linear(8, 8)"


def test_findings_outlast_at_and_a_dump(tmp_path):
    t = trace(Net(lambda m, x: m.a[0](x).softmax(0), a=[nn.Linear(8, 8)]), spec("batch 8"))
    t.at(batch=8).to_json(tmp_path / "t.json")
    texts = list(map(str, t.lint()))
    assert len(texts) == 2 and "samples-mix" in repr(t)
    assert list(map(str, t.at(batch=8).lint())) == list(map(str, load(tmp_path / "t.json").lint())) == texts
