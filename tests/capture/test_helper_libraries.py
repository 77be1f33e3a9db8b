"""The lines of a helper library belong to the line that called it. Those of a library of models stay."""

import re
from types import SimpleNamespace

import einx
import pytest
import torch
from einops import einsum, rearrange
from einops.layers.torch import Rearrange
from IPython.core.compilerop import CachingCompiler
from torch import nn

from shapetrace import TraceError, spec, trace


def files(text):
    return set(re.findall(r"\w+\.py", str(text)))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.split = Rearrange("b n (h d) -> b h n d", h=2)

    def forward(self, x):
        h = self.split(x)
        return einsum(h, h, "b h i d, b h j d -> b h i j")


def test_the_listing_has_only_the_users_lines():
    text = str(trace(Heads(), spec("batch seq 8")).listing())
    assert files(text) == {"test_helper_libraries.py"}
    assert "[batch, 2, seq, 4]" in text and "[batch, 2, seq, seq]" in text


@pytest.mark.parametrize(
    "call", [lambda x: einsum(x, x[..., :3], "b d, b d -> b"), lambda x: rearrange(x, "a b c -> c")]
)
def test_an_error_names_the_users_line(call):
    with pytest.raises(TraceError) as caught:
        trace(call, spec("batch 8"))
    assert files(caught.value) == {"test_helper_libraries.py"}


def test_a_finding_names_the_users_line():
    def swapped(x):
        return rearrange(rearrange(x, "b n d -> (b n) d"), "(n b) d -> n b d", b=x.shape[0])

    assert [each.source.function for each in trace(swapped, spec("batch seq 8")).lint()] == ["swapped"]


def test_a_library_of_models_keeps_its_lines():
    mlp = pytest.importorskip("timm.layers").Mlp(8)
    assert files(trace(lambda x: mlp(x), spec("batch 8")).listing()) == {"test_helper_libraries.py", "mlp.py"}


def test_a_helper_that_is_traced_alone_has_its_own_lines():
    t = trace(Rearrange("b n d -> b d n"), spec("batch seq 8"))
    assert all("einops" in node.meta["source"].file for node in t.graph.nodes if "call" in node.meta)


def test_einx_pins_no_size():
    def attend(x):
        h = einx.id("b n (h d) -> (b h) n d", x, h=2)
        weights = einx.softmax("b i [j]", einx.dot("b i [d], b j [d] -> b i j", h, h))
        mixed = einx.id("(b h) n d -> b n (h d)", weights @ h, b=x.shape[0])
        return einx.id("b (n k) d -> b n (k d)", einx.add("b n d, d", mixed, mixed[0, 0]), k=2)

    t, x = trace(attend, spec("batch seq 8")), torch.randn(5, 6, 8)
    assert t.outputs[0].shape == ("batch", "seq//2", 16) and files(t.listing()) == {"test_helper_libraries.py"}
    assert torch.allclose(t.module(x), attend(x))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: einx.id("b (1 + n) d -> b d, b n d", x)[1],
        lambda x: einx.id("b n d, b m d -> (b (n + m)) d", x, x[:, 1:]),
        lambda x: einx.id("b (k n) d -> b k n d", x, k=x.shape[0]),
        lambda x: einx.mean("b (s [k])...", x, k=(2, 4)),
        lambda x: einx.add("b n d, b n d", x[:, ::2], x[:, 1::2]),
        lambda x: einx.multiply("b n d, b n d", x[:, 1:], x[:, :-1]),
        lambda x: einx.roll("b [n] d", x, shift=x.shape[1] // 2),
        lambda x: einx.dot("b n [d], [d] e -> b n e", x, lambda shape: torch.ones(shape), e=x.shape[1]),
        lambda x: einx.get_at("b [n d], b i [2] -> b i", x, torch.ones(x.shape[0], 3, 2, dtype=torch.long)),
    ],
)
def test_einx_keeps_sums_quotients_and_equal_sizes_as_formulas(call):
    t = trace(call, spec("batch seq=4096 8"))
    for x in (torch.randn(3, 6, 8), torch.randn(5, 20, 8)):
        assert torch.equal(t.module(x), call(x))


def test_what_einx_requires_of_a_size_is_a_guard():
    t = trace(lambda x: einx.add("b n, n", x, torch.ones(6)), spec("batch seq=6"))
    assert [str(each.condition) for each in t.guards] == ["seq == 6"]


def test_a_notebooks_cell_goes_by_its_number(monkeypatch):
    shell = SimpleNamespace(compile=CachingCompiler())
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    cell = "def double(x):\n    return x * 2\ndef crossed(x):\n    return x - x.sum(1)\n"
    scope = {"__name__": "__main__"}
    exec(compile(cell, shell.compile.cache(cell, 7), "exec"), scope)
    t = trace(scope["double"], spec("n"))
    assert repr(trace(scope["crossed"], spec("n 1")).lint()).startswith("[Finding(In[7]:4: sub broadcasts")
    assert "In[7]:1" in str(t.listing()) and '"In[7]"' in t.to_json()
