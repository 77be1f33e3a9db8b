"""Costs of calls whose route through torch turns on a size, against real steps at other sizes than the example's."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shapetrace import GuardError, TraceError, load, spec, trace
from support.real_costs import measure


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x * self.scale)


def loss(output):
    return output.sum().abs()


def compare(model, axes, others):
    for training in (False, True):
        t = trace(model, spec(axes), **({"backward": True, "loss": loss} if training else {}))
        for sizes in others:
            at = t.at(**sizes)
            real = measure(model, {"x": torch.ones(at.inputs[0].shape)}, loss if training else None)
            assert at.cost.saved_bytes == real.saved_bytes, sizes
            assert at.cost.peak_bytes == pytest.approx(real.peak_bytes, rel=0.01), (training, sizes)
            assert (at.cost.flops, at.cost.backward_flops) == (real.flops, real.backward_flops)


@pytest.mark.parametrize("name", ["rfft", "irfft", "ifftn", "rfft2"])
def test_a_transform_copies_its_input_only_where_it_pads(name):
    lengths = {"s": (4, 64)} if name[-1] in "2n" else {"n": 64}
    model = Calls(lambda x: getattr(torch.fft, name)(x, **lengths))
    compare(model, "4 n=20", [{"n": 20}, {"n": 200}])


def test_a_hermitian_transform_writes_out_its_conjugate():
    model = Calls(lambda x: torch.fft.hfft(x, n=64))
    assert trace(model, spec("4 n")).at(n=20).cost.peak_bytes == measure(model, {"x": torch.ones(4, 20)}).peak_bytes


@pytest.mark.parametrize("layer", [nn.GRU(8, 32), nn.RNN(8, 32), nn.LSTM(8, 32, proj_size=16)], ids=str)
def test_a_recurrent_layer_over_a_formula_costs_what_its_loop_does(layer):
    model = Calls(lambda x: layer(x)[0])
    model.layer = layer
    compare(model, "n batch 8", [{"n": 30, "batch": 8}])


def test_temporaries_without_a_formula_are_worked_out_for_the_sizes(tmp_path):
    model = Calls(lambda x: F.adaptive_max_pool1d(x, x.shape[1] // 2))
    t = trace(model, spec("a=4 n=6"))
    cost = t.at(a=9, n=200).cost
    assert cost.peak_bytes == measure(model, {"x": torch.ones(9, 200)}).peak_bytes and not cost.notes
    assert t.largest("a", n=200, memory=cost.peak_bytes) == 9
    t.to_json(tmp_path / "t.json")
    with pytest.raises(TraceError, match="cannot work out this cost"):
        _ = load(tmp_path / "t.json").at(a=9, n=200).cost


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize("backward", [False, True])
def test_a_mask_is_padded_only_where_its_rows_need_it(dtype, backward):
    def traced(seq):
        heads = spec(f"2 2 {seq} 8", requires_grad=True)
        inputs = (heads, heads, heads, spec(f"2 1 {seq} {seq}", dtype))
        return trace(F.scaled_dot_product_attention, inputs, backward=backward, device="cuda")

    t = traced("seq")
    for seq in (64, 65):
        got, fixed = t.at(seq=seq).cost, traced(seq).cost
        assert (got.peak_bytes, got.saved_bytes) == (fixed.peak_bytes, fixed.saved_bytes)


def test_causal_attention_over_two_lengths_holds_only_where_its_kernel_does():
    def traced(n, m, **options):
        query, key = (spec(f"2 2 {length} 8", torch.float16, requires_grad=True) for length in (n, m))
        attend = partial(F.scaled_dot_product_attention, is_causal=True)
        return trace(attend, (query, key, key), backward=True, gpu="A100-40GB", **options)

    with pytest.raises(GuardError):
        traced("n=8", "m=9").at(n=64, m=64)
    explored = traced("n", "m", explore=True)
    for n, m in ((64, 64), (64, 80)):
        assert explored.at(n=n, m=m).cost.peak_bytes == traced(n, m).cost.peak_bytes


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_attention_over_any_head_size_takes_the_kernel_of_that_size(dtype):
    def traced(size, **options):
        heads = spec(f"2 2 512 {size}", dtype, requires_grad=True)
        return trace(F.scaled_dot_product_attention, (heads,) * 3, backward=True, gpu="A100-40GB", **options)

    assert traced("d").at(d=64).cost.peak_bytes == traced(64).cost.peak_bytes
    with pytest.raises(GuardError):
        traced("d").at(d=30)
    assert traced("d", explore=True).at(d=30).cost.peak_bytes == traced(30).cost.peak_bytes


def spectrum(x):
    return torch.fft.fft(x)


CONJUGATING = {
    "product": lambda x: spectrum(x) * spectrum(x.sin()),
    "correlation": lambda x: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(x.sin()).conj()),
    "quotient": lambda x: spectrum(x).exp() / spectrum(x),
    "view": lambda x: spectrum(x).mH[1:].sin(),
    "matrices": lambda x: (z := spectrum(x)).mH @ z,
    "resolved": lambda x: spectrum(x).conj().resolve_conj(),
    "parts": lambda x: (z := spectrum(x).conj()).real * z.imag,
    "hfft": torch.fft.hfft,
    "ihfft": torch.fft.ihfft,
    "ifft": torch.fft.ifft,
    "hfft2": torch.fft.hfft2,
    "ihfft2": torch.fft.ihfft2,
}


@pytest.mark.parametrize("name", CONJUGATING)
def test_a_lazy_conjugate_is_written_out_where_torch_does_so(name):
    compare(Calls(CONJUGATING[name]), "16 n=20", [{"n": 20}, {"n": 200}])
