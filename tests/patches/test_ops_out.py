"""Some kernels cast their result into an ``out`` of another dtype, and some refuse."""

from functools import partial

import pytest
import torch

from shapetrace import ShapeError, spec, trace

OPS = {
    "sin": torch.sin,
    "abs": torch.abs,
    "sum": partial(torch.sum, dim=0),
    "amax": partial(torch.amax, dim=0),
    "cat": lambda x, out: torch.cat([x, x], out=out),
    "mm": lambda x, out: torch.mm(x, x.T, out=out),
    "gather": lambda x, out: torch.gather(x, 1, torch.zeros_like(x).long(), out=out),
    "multinomial": partial(torch.multinomial, num_samples=1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("name", OPS)
def test_out_takes_the_dtypes_that_the_kernel_takes(name, dtype):
    def model(x):
        return OPS[name](x, out=torch.empty(0, dtype=dtype))

    try:
        real = model(torch.rand(3, 5))
    except (RuntimeError, TypeError):
        with pytest.raises(ShapeError):
            trace(model, spec("a b"))
    else:
        assert trace(model, spec("a b")).at(a=3, b=5).outputs[0][:2] == (real.shape, real.dtype)
