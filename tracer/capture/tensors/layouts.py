"""Intern tensor metadata, so that equal shapes, strides, dtypes and devices share one ``Layout`` object."""

from __future__ import annotations

from typing import Any

import torch

from shapetrace.capture.sizes.env import SizeEnv
from shapetrace.meta import CPU, CUDA, TensorMeta

META = torch.device("meta")


class Layout:
    """One distinct shape, stride, dtype and device in a trace.

    It compares by identity, which makes cache keys cheap.
    """

    __slots__ = ("is_lazy", "metas", "offset", "pattern", "shape", "stride", "underneath")

    def __init__(self, meta: TensorMeta, device: torch.device, size_env: SizeEnv) -> None:
        self.metas = (meta.placed(device, False), meta.placed(device, True))  # by requires_grad
        self.shape = torch.Size(map(size_env.size, meta.shape))
        self.stride = tuple(map(size_env.size, meta.stride))
        self.offset, self.is_lazy = size_env.size(meta.offset), meta.is_lazy
        # A tensor that claims cuda and needs a gradient aborts a CPU build of torch.
        self.underneath = CPU if device is CPU else META
        self.pattern: torch.Tensor | None = None  # a tensor with these sizes in C++, which is quick to copy


class Layouts(dict[Any, Layout]):
    """Gives equal metadata the same ``Layout``."""

    def __init__(self, size_env: SizeEnv) -> None:
        super().__init__()
        self.size_env = size_env

    def of(self, meta: TensorMeta, device: torch.device) -> Layout:
        device = CPU if device is CPU or device.type == "cpu" else CUDA
        key = (meta.shape, meta.stride, meta.offset, meta.dtype, device is CPU, meta.is_lazy)
        layout = self.get(key)
        if layout is None:
            layout = self[key] = Layout(meta, device, self.size_env)
        return layout

    def close(self) -> None:
        """Drop the ``SymInt``s, so that any which is still alive must be held by the model."""
        for layout in self.values():
            layout.shape, layout.stride, layout.offset = layout.metas[0].shape, (), 0  # type: ignore[assignment]
            layout.pattern = None
