"""Costs traced at one size, against real steps on the CPU at others.

A sample runs by default. `SHAPETRACE_FULL=1 pytest tests/cost/test_cost_real_steps.py -s` runs all, with the figures.
"""

import os

import pytest
import torch

from shapetrace import trace
from support.real_costs import allocated, measure
from support.training_models import MODELS

WAYS = ("inference", "plain", "checkpointed", "reentrant", "bfloat16")
SAMPLE = [
    ("resnet18", "plain"),
    ("mobilenetv3", "inference"),
    ("convnext", "bfloat16"),
    ("vit", "reentrant"),
    ("swin", "plain"),
    ("unet", "checkpointed"),
    ("bert", "plain"),
    ("gpt2", "inference"),
    ("llama", "checkpointed"),
    ("llama", "bfloat16"),
]
FULL = bool(os.environ.get("SHAPETRACE_FULL"))
CASES = [(name, way) for name in MODELS for way in WAYS] if FULL else SAMPLE


def prepare(name, way):
    """The model, its loss and its autocast dtype."""
    case = MODELS[name]
    model = case.build()
    if way in ("checkpointed", "reentrant"):
        case.checkpointed(model, reentrant=way == "reentrant")
    if way == "inference":
        return model.eval(), None, None
    return model, case.loss, torch.bfloat16 if way == "bfloat16" else None


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(("name", "way"), CASES)
def test_costs_match_a_real_step(name, way):
    case = MODELS[name]
    model, loss, autocast = prepare(name, way)
    traced = trace(model, case.specs(), backward=loss is not None, loss=loss, autocast=autocast)
    assert traced.cost.params == sum(parameter.numel() for parameter in model.parameters())
    for sizes in case.sizes:
        real = measure(model, case.inputs(sizes), loss, autocast)
        fixed = traced.at(sizes)
        cost = fixed.cost
        print(f"\n{name} {way} {sizes}: peak {cost.peak_bytes / real.peak_bytes - 1:+.3%}", end=" ")
        assert {path: (meta.shape, meta.dtype) for path, meta in (fixed.grads or {}).items()} == real.grads
        assert (cost.flops, cost.backward_flops) == (real.flops, real.backward_flops)
        assert cost.saved_bytes == real.saved_bytes
        assert cost.peak_bytes == pytest.approx(real.peak_bytes, rel=0.02)
        assert sum(block.nbytes for block in cost.alive_at_peak) == cost.peak_bytes


@pytest.mark.parametrize("name", MODELS if FULL else ["resnet18"])
def test_the_peak_covers_what_the_profiler_sees(name):
    """With no dispatch mode in the way, autograd adds gradients in place, and may need a little less."""
    case = MODELS[name]
    model, sizes = case.build(), case.sizes[-1]
    cost = trace(model, case.specs(), backward=True, loss=case.loss).at(sizes).cost
    inputs = case.inputs(sizes)

    def step():
        output = model(**inputs)
        case.loss(output).backward()

    resident = sum(block.nbytes for block in cost.blocks if block.born < 0)
    tensors, everything = (cost.peak_bytes / (resident + most) - 1 for most in allocated(step))
    print(f"\n{name}: peak {tensors:+.3%}, or {everything:+.1%} with workspace", end=" ")
    assert -0.001 < tensors < 0.05
