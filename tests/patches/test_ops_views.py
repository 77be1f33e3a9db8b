"""Views, reshapes, splits and copies against the real kernels."""

import torch

from shapetrace import spec, trace
from support.rules import agrees, cases, refuses


@cases("""
    x.permute(2, 0, 1), x.transpose(0, -1), x.mT, x[0].T, x[0].t(), x.movedim((0, 1), (2, 0)), x.detach() | a b c
    x.unsqueeze(1), x.mT.unsqueeze(-1), x[None].squeeze(0), x[None, :, None].squeeze((0, 2)), aten.alias(x) | a b
    x.clone().t_(), x.clone().unsqueeze_(0), x[None].clone().squeeze_(0) | a b
    x.expand(2, -1, y.shape[0]), x[0].expand_as(y), torch.broadcast_tensors(x, y) | a 1 | b
    x[2:], x[:-2], x[-3:], x[1:5:2], x[:, 5:1], x[-5:-1], x[::3, -4:3], aten.slice(x, 1, 1, 2**63 - 1) | a b
    x[: y.shape[0]], x[y.shape[0] :], x[-y.shape[0] :], x[:: y.shape[0]] | a | b
    x.select(0, 2), x[:, -2] | a b
    x.narrow(0, 1, 2), x.narrow(1, -2, 1) | a b
    x.narrow(0, 0, y.shape[0]) | a | b
    x.unfold(1, 3, 2) | a b
    x.diagonal(), x.diagonal(2), x.diagonal(-1, 1, 0), x.as_strided(x.shape[::-1], (1, x.shape[1])) | a b
    aten.slice_backward(x[1:], x.shape, 0, 1, 99, 1), aten.select_backward(x[0], x.shape, 0, 0) | a b
    aten.diagonal_backward(x.diagonal(), x.shape, 0, 0, 1), aten.unfold_backward(x[..., None], x.shape, 1, 1, 1) | a b
    x.view(-1), x.reshape(x.shape[0], -1), x.flatten(1), x.mT.flatten(1), x.mT.ravel(), x.view_as(x) | a b c
    x.transpose(0, 1).unflatten(2, (2, -1)), x.mT.reshape_as(x.flatten()), aten._unsafe_view(x, (-1, 2)) | a b 6
    x.view(-1, 4) | a b
    x.view(x.shape[0] // 2, 2, x.shape[1] // 3, 3) | a b
    x.reshape(y.shape) | a b | c
    x[:, ::2].reshape(x.shape[0], 1, -1), x.expand(2, -1, -1).reshape(2, -1), x[:, 1:].reshape(-1) | a 4
    x.view(torch.int32), x.view(torch.float16), x.view(torch.float64) | a 4
    torch.view_as_real(torch.view_as_complex(x)) | a b 2
    x.split(x.shape[1] // 3, 1), x.chunk(3, -1), torch.split(x, [2, 4], 1), x.unbind(1), aten.split(x, 4, 1) | a 6
    x.split([1, x.shape[0] - 1]), x.tensor_split(3), x.tensor_split([1, 4]), x.repeat(2).chunk(2) | a
    x.tensor_split(torch.tensor([1, 3])) | a
    x.mT.contiguous(), x.mT.clone(), x[:, ::2].clone(), x.mT.half(), x.to("cpu", torch.long), x.type_as(y) | a b | : int
    x.contiguous(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last).double() | a b 2 c
    x.type(torch.LongTensor), x.type("torch.HalfTensor"), x.cpu(), x.to(y, copy=True), aten._to_copy(x.mT) | a b | : int
    torch.permute_copy(x, (1, 0)), torch.narrow_copy(x, 0, 0, 1), torch.diagonal_copy(x, 1) | a b
    aten.unbind.int(x, 1), aten._reshape_alias.default(x, (x.numel(),), (1,)), aten.split.Tensor(x, 2, 1) | a 3
    x.clone().copy_(y), x.clone().fill_(1), x.mT.clone().zero_(), torch.fill(x.mT, 2) | a b | b: long
""")
def test_holds_wherever_torch_runs(function, operands):
    agrees(function, *operands)


@cases("""
    x.squeeze() | a b
    x.squeeze(0) | a b
    x.split(2) | a
    x.chunk(3) | a
    x.unbind() | a b
    x.expand(3) | a
    x[y.shape[0] - 3] | a | b
    x[: y.shape[0] - 3] | a | b
    x.mT.view(-1) | a b
""")
def test_guards_what_sizes_decide(function, operands):
    for example in ({"a": 3, "b": 4}, {"a": 1, "b": 2}):
        agrees(function, *operands, example=example, guarded=True)


@cases("""
    x.view(4) | 2 3
    x.view(-1, -1) | 2 3
    x.view(-1, 0) | 0 3
    x.mT.view(6) | 2 3
    x.unsqueeze(5) | 3
    x.permute(0, 0) | 2 3
    x.expand(2, 4) | 2 3
    x.expand(-1, 2) | 2
    x.t() | 2 3 4
    x[::-1] | 3
    x.narrow(0, 2, 2) | 3
    x.split([1, 1]) | 3
    x.unflatten(0, (2, 2)) | 3
    x.contiguous(memory_format=torch.channels_last) | 2 3
    x.copy_(y) | 3 | 2 3
    x.fill_(300) | 2: byte
""")
def test_refuses_what_torch_refuses(function, operands):
    refuses(function, *operands)


def test_an_inferred_size_is_a_plain_formula():
    traced = trace(lambda x: x.view(x.shape[0], -1, 12, 64).transpose(1, 2).reshape(-1, 64), spec("batch seq 768"))
    assert traced.outputs[0].shape == ("12*batch*seq", 64)
    assert not traced.guards


def test_windows_ask_for_each_side_to_divide():
    def windows(x):
        batch, height, width, _ = x.shape
        return x.view(batch, height // 7, 7, width // 7, 7, -1)

    traced = trace(windows, spec("batch h=14 w=21 c=8"))
    assert sorted(map(str, traced.guards)) == ["h % 7 == 0", "w % 7 == 0"]
    assert traced.outputs[0].shape == ("batch", "h//7", 7, "w//7", 7, "c")


def test_a_table_of_positions_limits_the_length():
    traced = trace(lambda x: x + torch.arange(512)[: x.shape[1]], spec("batch seq"))
    assert traced.outputs[0].shape == ("batch", "seq")
    assert list(map(str, traced.guards)) == ["seq <= 512"]


def test_moves_between_devices():
    def move(x, index):
        there = x.cuda()
        assert there.cuda() is there
        assert x.cpu() is x
        return there, there[index], there.view_as(x), x.type_as(there), there.type(torch.LongTensor)

    outputs = trace(move, (spec("a 3"), spec("k", torch.long))).outputs
    assert [output.device.type for output in outputs] == ["cuda", "cuda", "cuda", "cuda", "cpu"]
