"""A training step of each layer, traced once, against the ATen calls that real PyTorch makes at other sizes."""

import pytest

from support.layers import real_step, traced_calls
from support.layers_table import LAYERS, REWRITTEN

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SIZES = {"b": 3, "s": 6, "t": 4, "d": 10, "h": 8, "w": 14}


def working(calls):
    """Without the calls that only autograd's bookkeeping makes. A transpose in place counts as any other."""
    idle = ("aten.detach.default", "aten.ones_like.default")
    return [(op.replace("transpose_.default", "transpose.int"), results) for op, results in calls if op not in idle]


@pytest.mark.parametrize("name", LAYERS)
def test_backward_adds_no_guard(name):
    layer = LAYERS[name]
    assert set(map(str, layer.trace(backward=True).guards)) == set(map(str, layer.trace().guards))


@pytest.mark.parametrize("name", [name for name in LAYERS if name not in REWRITTEN])
def test_the_aten_calls_are_the_real_ones(name):
    traced = working(traced_calls(LAYERS[name].trace(backward=True), SIZES))
    real = working(real_step(LAYERS[name], SIZES)[0])
    assert [op for op, _ in traced] == [op for op, _ in real]
    for (op, results), (_, real_results) in zip(traced, real):
        # oneDNN returns gradients that were not asked for, and only it knows the size of its workspace.
        assert all(result is None or result in real_results for result in results), (op, results, real_results)


# oneDNN's workspace is left out of the cost, and a bag's ``offset2bag`` lies in a storage one element too long.
@pytest.mark.parametrize("name", [name for name in LAYERS if name not in ("lstm", "lstm no bias", "embedding_bag max")])
def test_saved_bytes_are_the_real_ones(name):
    traced = LAYERS[name].trace(backward=True)
    sizes = {symbol: size for symbol, size in SIZES.items() if symbol in traced.symbols}
    assert traced.at(sizes).cost.saved_bytes == real_step(LAYERS[name], SIZES)[1]
