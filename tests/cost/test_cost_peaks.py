"""The peak's formula against a step-by-step count, on made-up lifetimes, and the shortcuts on the way to it."""

import dataclasses
import pickle
import random
from functools import partial

import pytest
import torch

from shapetrace import ShapeError, spec, trace
from shapetrace.analysis.peaks import Peaks
from shapetrace.dims import Facts, evaluate, parse, symbol
from support.eager import symbolic_inputs
from support.hard_cases import CASES
from support.layers import EXAMPLE, Layer
from support.layers_table import LAYERS

SYMBOLS = {"b": symbol("b"), "h": symbol("h"), "z": symbol("z", None)}
SIZES = [
    parse(text, SYMBOLS) for text in ("1", "b", "b*h", "b*h*h", "b*(h//2)", "(h - 1)*(h - 1)", "h % 3", "z*z", "z")
]


def test_no_step_that_can_be_the_peak_is_dropped():
    for seed in range(300):
        rng = random.Random(seed)
        count, kinds = rng.randint(1, 40), rng.sample(SIZES, rng.randint(1, 4))
        lives = []
        for _ in range(rng.randint(0, 50)):
            born = rng.randint(-1, count - 1)
            died = rng.choice([None, rng.randint(max(born, 0), count - 1), max(born, 0)])
            lives.append((rng.randint(1, 30) * rng.choice(kinds), born, died))
        steps = rng.sample(range(count), rng.randint(1, count))
        peak = Peaks(lives, count, Facts()).formula(steps)
        for _ in range(8):
            reach = rng.choice([2, 6, 300])
            sizes = {"b": rng.randint(1, reach), "h": rng.randint(1, reach), "z": rng.randint(-reach, reach)}
            values = [(evaluate(size, sizes), born, count if died is None else died) for size, born, died in lives]
            expected = max(sum(size for size, born, died in values if born <= step <= died) for step in steps)
            assert evaluate(peak, sizes) == expected, (seed, sizes)


def test_a_thousand_like_layers_leave_their_two_ends():
    layers, b = 1000, SYMBOLS["b"]
    activations = [(8 * b, index, 2 * layers - 1 - index) for index in range(layers)]
    gradients = [(100, layers + index, None) for index in range(layers)]
    peak = Peaks(activations + gradients, 2 * layers, Facts()).formula(range(2 * layers))
    assert peak == "8*b + 100 + max(7992*b, 99900)"


@pytest.mark.parametrize("name", CASES)
def test_what_a_rule_says_of_a_kernel_is_what_running_it_down_gives(name):
    model, make, sizes = CASES[name]()
    example = {symbol: values[0] for symbol, values in sizes.items()}
    inputs = symbolic_inputs(make, example)  # once, since random data may take another path
    quick, whole = (trace(model, *inputs) for _ in range(2))
    whole._quick.timeline = partial(whole._quick.timeline, every_call=True)
    assert dict(quick.at(example).cost.by_node) == dict(whole.at(example).cost.by_node)


SMALL = [
    "x.mean(1), x.sum(dtype=torch.float64), x.softmax(1), x.half().softmax(1, torch.float32), (x > 0).sum(), x**2",
    "x.mT.reshape(-1), x.mT.flatten(1), x.to(torch.int8), x.roll((1, 2), (0, 1)), (x == 1).all(1), x.to('cpu')",
    "torch.addmm(x[0, 0], x[0], x[0].T @ x[0]), x.gather(1, x.long()), torch.arange(x.shape[1], device=x.device)",
    "F.batch_norm(x, x[0, :, 0], x[0, :, 0]), F.embedding(x.long().mT, x[0]), F.embedding(x.long(), x[0] + 1, None, 1)",
]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", [*LAYERS, *SMALL])
def test_so_it_is_for_each_layer(name, device):
    layer = LAYERS.get(name) or Layer(eval(f"lambda x: ({name})", {"torch": torch, "F": torch.nn.functional}), "b s t")
    try:
        quick, whole = (layer.trace(device=device) for _ in range(2))
    except ShapeError:
        assert device == "cuda" and "mixed" in name
        return
    whole._quick.timeline = partial(whole._quick.timeline, every_call=True)
    sizes = {name: EXAMPLE[name] for name in quick.symbols if name in EXAMPLE}
    assert quick.at(sizes).cost.by_node == whole.at(sizes).cost.by_node
    assert quick.cost.peak_bytes == quick.cost.by_module[""].peak_bytes


def test_a_cost_pickles_and_its_shares_are_plain_dicts():
    cost = trace(torch.nn.Linear(4, 4), spec("batch 4")).at(batch=2).cost
    assert pickle.loads(pickle.dumps(cost)) == cost and type(cost.by_node) is dict
    assert dataclasses.asdict(cost.by_module[""])["flops"] == 64
