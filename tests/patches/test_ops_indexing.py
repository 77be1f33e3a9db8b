"""Indexing, gathers, joins and sizes that data decides, against the real kernels."""

import random

import pytest
import torch

from shapetrace import spec, trace
from support.rules import agrees, cases, refuses


@cases("""
    x[...], x[None, ..., None], x[0, :, -1], x[x.shape[0] - 1], x[True], x[False], x[:, y] | a b c | : long
    x[y], x[:, y], x[y, :, y], x[:, y[:, None], y], x[0, :, y], x.mT[..., y], x[y.int()] | a b 3 | k: long
    x[[0, 2]], x[:, [[0], [-1]]], x[[]], x[:, [True, False, True]], x[:, range(2)] | a 3
    x[y], x[:, y[0]], x[y[:, 0], 1:], x[y.any()], x[None, y] | a b 2 | a b: bool
    aten.index(x, [None, y]), x.index_put((y,), x[0]), x.mT.clone().index_put_((y,), x[0, 0]) | a b | k: long
    x.gather(1, y), x.scatter(1, y, 1.0), x.scatter_add(1, y, x), x.scatter_reduce(1, y, x, "amax") | a b | c k: long
    x.take_along_dim(y, 1), x.take_along_dim(y), x.take(y) | a b | 1 k: long
    x.index_select(1, y), x.index_select(0, y[0]), x.mT.index_fill(0, y, 1) | a b | k: long
    x.index_add(0, y, z), x.clone().index_copy_(0, y, z), x.index_reduce(0, y, z, "prod") | a b | k: long | c b
    x.mT.slice_scatter(x.mT[1:], 0, 1), x.select_scatter(x[0], 0, 0), x.diagonal_scatter(x.diagonal()) | a b
    torch.cat([x, y]), torch.cat([x.half(), y.long(), x.new_empty(0).half()]) | a b | c k
    torch.cat([x.permute(0, 3, 1, 2)] * 2, 1), torch.stack([x.permute(0, 3, 1, 2)] * 2, 1) | a b 2 c
    torch.stack([x, y]), torch.stack([x, y], -1) | a b | a c
    x.repeat(2, 1, x.shape[0]), x.tile(2), x.repeat_interleave(2, 1), x.repeat_interleave(x.shape[0]) | a b
    x.repeat_interleave(y + 1, 0), x.repeat_interleave(y + 1, 0, output_size=x.shape[0]) | a b | a: long
    x.mT.roll(1), x.roll((1, 2), (0, 1)), x.mT.flip(0), x.mT.tril(), x.clone().triu_(1), torch.kron(x, x) | a b
    torch.nn.utils.rnn.pad_sequence([x, y]), x.mT.diff(), x.diff(2, 0, y.double()), (x > 0).diff() | a b | c b
    x.rot90(), x.mT.rot90(2), x.mT.rot90(4) | a b
    torch.meshgrid(x, y, indexing="ij"), torch.meshgrid([x, y[::2]], indexing="xy") | a | b
    x.nonzero(), torch.where(x), x.masked_select(x[0]), x.nonzero_static(size=x.shape[0]) | a b: bool
    x.unique(return_inverse=True, return_counts=True), x.unique_consecutive(), aten._unique2(x) | a b: long
    x.bincount(), x.bincount(x.float(), 3) | a: long
""")
def test_holds_wherever_torch_runs(function, operands):
    # Whether an index is in range is for its value to say, and none is when the tensor is empty.
    agrees(function, *operands, empty=not any(dtype is torch.int64 for _, dtype in operands))


@cases("""
    x[y] | 3 4 | 2
    x[y] | 3 4 | 4: bool
    x[y, y[:1].expand(3)] | 3 4 | 2: long
    x[0, 0, 0] | 3 4
    x[3] | 3 4
    x[[0, 3]] | 3 4
    x.__setitem__(0, y) | 3 4 | 3
    x.__setitem__(y, x[0].double()) | 3 4 | 2: long
    x.index_select(0, y) | 3 4 | 2 2: long
    x.gather(0, y) | 3 4 | 2: long
    x.scatter(0, y, x.double()) | 3 | 2: long
    torch.cat([x, y]) | 2 3 | 2 4
    torch.cat([x, x]) | :
    torch.stack([x, y]) | 2 | 3
    x.repeat(2) | 2 3
    x.roll((1, 2), 0) | 2 3
    x.tril() | 3
""")
def test_refuses_what_torch_refuses(function, operands):
    refuses(function, *operands)


@cases("""
    x.unique(dim=1, return_inverse=True), aten.unique_dim(x, 0), aten.unique_consecutive(x, True, True, 1) | a b
""")
def test_distinct_slices(function, operands):
    agrees(function, *operands, empty=False)


_BASIC = ["0", "-1", ":", "1:", ":-1", "::2", "None", "..."]


@pytest.mark.parametrize("seed", range(60))
def test_random_subscripts_read_and_write(seed):
    draw = random.Random(seed)
    # Beside other index tensors, a mask must select as many elements as they do, which only its values tell.
    advanced = ["y", "y[:, None]", "y[0]", "[0, 0]", "True"] if seed % 3 else ["z"]
    key = ", ".join(draw.sample(_BASIC + advanced, draw.randint(1, 4)))
    order = draw.sample(range(4), 4)

    def read_and_write(x, y, z):
        names = {"x": x.permute(order).clone(), "y": y, "z": z}
        exec(f"read = x[{key}]; x[{key}] = read * 2; x[{key}] = 1", names)
        return names["read"], names["x"]

    operands = ("a a a a", ("2", torch.int64), ("a", torch.bool))
    agrees(read_and_write, *operands, example={"a": 5}, sizes=(1, 3, 4), empty=False)


def test_a_mask_makes_a_bounded_symbol():
    traced = trace(lambda x: x[x[:, 0] > 0], spec("n 4"))
    count = traced.outputs[0].shape[0]
    assert count != "n"
    assert traced.at(n=5).outputs[0].shape == (count, 4)
    assert traced._recording.symbols[str(count)].upper == "n"


def test_nms_keeps_some_of_the_boxes():
    ops = pytest.importorskip("torchvision.ops")
    agrees(lambda x, y: ops.nms(x, y, 0.5), "a 4", "b", empty=False)
