"""Tensors that claim to be on CUDA, so that torch's own autocast and kernel choices act on them without a GPU.

They hold no data and must never need a gradient, which would abort the process. Use them in a process of their own.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only


class Claimed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, tensor):
        self = cls._make_wrapper_subclass(cls, tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda:0")
        with torch._C._DisableTorchDispatch():
            self.inner = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("use these under cuda_autocast")


class _OnMeta(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def unwrap(value):
            if isinstance(value, torch.device) and value.type == "cuda":
                return torch.device("meta")
            return value.inner if isinstance(value, Claimed) else value

        args, kwargs = tree_map(unwrap, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, lambda each: Claimed(each) if each.is_meta else each, func(*args, **kwargs))


@contextmanager
def cuda_autocast(dtype):
    torch.cuda._lazy_init = lambda: None
    torch._C._ensureCUDADeviceGuardSet()
    torch.set_autocast_dtype("cuda", dtype)
    torch.set_autocast_enabled("cuda", True)
    try:
        with torch.no_grad(), _OnMeta():
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)
