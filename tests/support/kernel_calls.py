"""A valid call of each op of the extension, and a fuzzer that spoils them. Run it as a script, since it may crash."""

import random
import sys

import torch

from shapetrace import kernels

ALL = [True, True, True]


def valid_calls(device="cpu"):
    def r(*shape):
        return torch.rand(shape, device=device)

    ids = torch.tensor([[0, 4, 2], [1, 1, 3]], device=device)
    x, window = r(2, 4, 6, 6), ([1, 1], [0, 0], [1, 1], False, [0, 0], 2)
    transposed = ([2], [1], [1], True, [1], 1)
    return [
        ("convolution", [x, r(6, 2, 3, 3), r(6), *window]),
        ("convolution", [r(2, 4, 5), r(4, 3, 3), None, *transposed]),
        ("convolution_backward", [r(2, 6, 4, 4), x, r(6, 2, 3, 3), [6], *window, ALL]),
        ("convolution_backward", [r(2, 3, 10), r(2, 4, 5), r(4, 3, 3), [3], *transposed, ALL]),
        ("native_batch_norm", [x, r(4), r(4), r(4), r(4), True, 0.1, 1e-5]),
        ("native_batch_norm", [x, None, None, r(4), r(4), False, 0.1, 1e-5]),
        ("native_batch_norm_backward", [x, x, r(4), None, None, r(4), r(4), True, 1e-5, ALL]),
        ("native_batch_norm_backward", [x, x, r(4), r(4), r(4), r(0), r(0), False, 1e-5, ALL]),
        ("native_layer_norm", [x, [6], r(6), r(6), 1e-5]),
        ("native_layer_norm_backward", [x, x, [6], r(2, 4, 6, 1), r(2, 4, 6, 1), r(6), r(6), ALL]),
        ("gelu_backward", [x, x]),
        ("hardswish_backward", [r(2, 3), r(3)]),
        ("hardtanh_backward", [x, x, 0.2, 0.6]),
        ("threshold_backward", [x, x, 0.5]),
        ("native_dropout", [x, 0.5, True]),
        ("native_dropout_backward", [r(3), r(2, 3) > 0.5, 2.0]),
        ("_softmax_backward_data", [x, x, 1, torch.float32]),
        ("_log_softmax_backward_data", [x, x, -1, torch.float32]),
        ("_adaptive_avg_pool2d_backward", [r(2, 4, 2, 3), x]),
        ("embedding_dense_backward", [r(2, 3, 4), ids, 5, -1, True]),
    ]


def spoil(value, draw):
    numbers = [-7, -1, 0, 1, 2, 3, 50]
    if isinstance(value, bool):
        return not value
    if isinstance(value, (int, float)):
        return type(value)(draw.choice(numbers))
    if isinstance(value, torch.dtype):
        return draw.choice([torch.half, torch.bfloat16, torch.double, torch.long])
    if isinstance(value, list):
        return draw.choice(
            [[], value * 2, [spoil(item, draw) for item in value], [*value[:-1], spoil(value[-1], draw)]]
        )
    if value is None:
        return torch.rand(draw.choice([0, 1, 4, 9]))
    shape = [draw.choice([size, size, 0, 1, size + 1, 40]) for size in value.shape]
    return draw.choice(
        [
            None,
            value.new_ones(shape),
            value.new_ones(shape[1:]),
            value.new_ones([2, *shape[-2:]]),
            value.new_ones(()).expand(value.shape),
            value.to(draw.choice([torch.half, torch.bfloat16, torch.double, torch.long, torch.bool, torch.cfloat])),
            value * -1000,
            value.to("meta"),
            value.to_sparse(),
        ]
    )


def fuzz(rounds, seed):
    """Count the spoilt calls that ran and that raised. Each is printed first, so that a crash names its cause."""
    ops, draw, ran = kernels.load(), random.Random(seed), 0
    for _ in range(rounds):
        name, args = draw.choice(valid_calls())
        if draw.random() < 0.2:  # all tensors at once, so that they agree with each other
            dtype = draw.choice([torch.half, torch.bfloat16, torch.double, torch.long])
            empty = draw.choice([slice(0), slice(None)])
            args = [(a[empty] if a.ndim > 1 else a).to(dtype) if torch.is_tensor(a) else a for a in args]
        for position in draw.sample(range(len(args)), draw.choice([0, 1, 1, 1, 2])):
            args[position] = spoil(args[position], draw)
        print(name, [(a.dtype, *a.shape) if torch.is_tensor(a) else a for a in args], flush=True)
        try:
            getattr(ops, name)(*args)
            ran += 1
        except (RuntimeError, IndexError, ValueError, TypeError):
            pass
    return ran, rounds - ran


if __name__ == "__main__":
    print(*fuzz(int(sys.argv[1]), int(sys.argv[2])))
