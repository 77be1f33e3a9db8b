"""``nn.TransformerEncoder``, whose fast path puts zeros at padded positions. Any function mode turns that path off."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from shapetrace.compat.modules import MODULES
from shapetrace.meta.substitutes import Tracing, substitute


@substitute("torch.nn.modules.transformer", "TransformerEncoder.forward")
def encode(
    tracing: Tracing,
    real: Any,
    self: Any,
    src: Any,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if mask is not None or src_key_padding_mask is None or self.training or not tracing.is_traced(src):
        return real(self, src, mask, src_key_padding_mask, *args, **kwargs)

    def after_the_layers(layer: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        tracing.in_module(output, as_on_the_fast_path, self, src_key_padding_mask)

    with self.layers[-1].register_forward_hook(after_the_layers):
        return real(self, src, mask, src_key_padding_mask, *args, **kwargs)


class _Skipped:
    """A layer that has the attributes of another, and returns its input."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, x: torch.Tensor, **_: Any) -> torch.Tensor:
        return x


def as_on_the_fast_path(x: torch.Tensor, encoder: Any, padding: torch.Tensor) -> torch.Tensor:
    """Let the encoder's own code decide on its path, and pack and pad the result of its layers."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return x
    empty = copy.copy(encoder)
    vars(empty)[MODULES] = {"layers": [_Skipped(encoder.layers[0])], "norm": None}
    return nn.TransformerEncoder.forward(empty, x, None, padding)
