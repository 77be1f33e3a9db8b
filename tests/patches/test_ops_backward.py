"""Under autograd a call runs down to ATen, where torch's own code must not fix a size."""

from support.rules import cases, differentiates


@cases("""
    x[x.shape[0] - 1], x[:, x.shape[1] - 1], x[..., x.shape[1] // 2, None], x[None, y, x.shape[1] - 1] | a b | k: long
    x.__setitem__(x.shape[0] - 1, 0), x.__setitem__((y, x.shape[1] - 1), x[0, 0] * 2), x | a b | k: long
    x[1:, -x.shape[0] :], x[x > 0], x.masked_select(x[0] > 0), x.repeat_interleave(x.shape[0], 1) | a b
    x.take_along_dim(y, 1), x.take_along_dim(y), x.gather(1, y) | a b | 1 k: long
    x.tensor_split(2), x.tensor_split(3, -1), x.tensor_split([1, 2]) | a b
    x[[0, x.shape[0] - 1]], x[0, [x.shape[1] - 1]], x.diff(), x.diff(2, 0, x), x.diff(dim=0, prepend=x[:1]) | a b
    torch.nn.utils.rnn.pad_sequence([x, x[1:], y], True, 1.0, "left"), torch.nn.utils.rnn.pad_sequence([x]) | a b | k b
    x.var(), x.std(False), torch.var_mean(x, correction=0), torch.std_mean(x, None, True, True) | a b
    torch.kron(x, x[0]), x.rot90(), x.roll(x.shape[0] // 2, 0), x.repeat(1, 2).chunk(2, 1) | a b
    x.fill_diagonal_(0), x.sort()[0], x.topk(1)[0], x.flip(0), torch.stack([x, x]) | a b
    x * torch.linspace(0, 1, x.shape[1]), x * torch.hann_window(x.shape[1], dtype=torch.float64) | a b
""")
def test_backward_fixes_no_size(function, operands):
    differentiates(function, *operands)
