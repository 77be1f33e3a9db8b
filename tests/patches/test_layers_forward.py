"""Each layer, traced once, against real PyTorch at other sizes."""

import random

import pytest
import torch

from shapetrace import GuardError, TraceError
from support.layers import EXAMPLE, Layer, layout, real_layout, tensors_in
from support.layers_table import LAYERS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def other_sizes(name):
    chance = random.Random(name)
    yield dict.fromkeys(EXAMPLE, 1) | {"d": 5}
    for _ in range(6):
        yield {symbol: chance.choice([1, 2, 3, 4, 6, 11]) + 4 * (symbol == "d") for symbol in EXAMPLE}


@pytest.mark.parametrize("name", LAYERS)
def test_results_and_refusals_match_at_other_sizes(name):
    layer = LAYERS[name]
    traced = layer.trace()
    for sizes in (EXAMPLE, *other_sizes(name)):
        given = {symbol: size for symbol, size in sizes.items() if symbol in traced.symbols}
        try:
            real = tensors_in(layer.run([each.detach() for each in layer.tensors(sizes)]))
        except (RuntimeError, ValueError):
            with pytest.raises(GuardError):
                traced.at(given)
            continue
        outputs = traced.at(given).outputs
        assert [(meta.shape, meta.dtype) for meta in outputs] == [(each.shape, each.dtype) for each in real], sizes
        if 1 not in given.values():
            assert [layout(meta.shape, meta.dtype, meta.stride) for meta in outputs] == list(map(real_layout, real))


@pytest.mark.parametrize(
    "name", [name for name, layer in LAYERS.items() if any("b " in each for each in layer.operands)]
)
def test_an_empty_batch_is_taken_or_refused_as_by_torch(name):
    operands = [
        " ".join("0" if axis == "b" else axis for axis in each.replace(":", " :").split())
        for each in LAYERS[name].operands
    ]
    layer = Layer(LAYERS[name].call, *operands)
    try:
        real = tensors_in(layer.run([each.detach() for each in layer.tensors(EXAMPLE)]))
    except (RuntimeError, ValueError, IndexError):
        with pytest.raises(TraceError):
            layer.trace()
        return
    traced = layer.trace()
    outputs = traced.at({symbol: EXAMPLE[symbol] for symbol in traced.symbols}).outputs
    assert [(meta.shape, meta.dtype) for meta in outputs] == [(each.shape, each.dtype) for each in real]


def test_a_scale_factor_that_no_formula_follows_pins_only_its_axis():
    layer = Layer(torch.nn.Upsample(scale_factor=(0.29, 2)), "b 4 h w")
    traced = layer.trace(example=EXAMPLE | {"h": 100})
    assert traced.guards == ["h == 100"]
    assert traced.at(b=3, h=100, w=5).outputs[0].shape == layer.call(torch.rand(3, 4, 100, 5)).shape == (3, 4, 28, 10)
