"""Scaled dot-product attention: its result, and the choice of a kernel."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from shapetrace.compat.ops import AttentionKernel as Kernel
from shapetrace.compat.ops import attention_order
from shapetrace.dims import Dim, eq, le, ne
from shapetrace.meta import CUDA, TensorMeta, decide, known, refuse, register, require
from shapetrace.meta.gpus import traced_gpu
from shapetrace.patches.nn.attention_kernels import heads_inside, ordered_as, output_shape
from shapetrace.patches.support.arguments import Maybe, is_empty
from shapetrace.patches.support.dtypes import HALVES
from shapetrace.patches.support.layout import is_contiguous, same
from shapetrace.patches.support.spellings import OLD_TORCH

_DEFAULT_ORDER = [Kernel.FLASH_ATTENTION, Kernel.EFFICIENT_ATTENTION, Kernel.MATH]


class Attention(NamedTuple):
    """What the choice of a kernel depends on. On CUDA, a test of a head size or a length leaves a guard."""

    query: TensorMeta
    key: TensorMeta
    value: TensorMeta
    mask: Maybe
    dropout_p: float
    causal: bool
    grouped: bool

    @property
    def trains(self) -> bool:
        return torch.is_grad_enabled() and any(each.requires_grad for each in self[:3])

    @property
    def head_sizes(self) -> tuple[Dim, Dim]:
        return self.query.shape[3], self.value.shape[3]

    def fusable(self) -> bool:
        """What all fused kernels need."""
        tensors = (self.query, self.key, self.value)
        if not all(each.ndim == 4 and each.stride[3] == 1 and 0 not in each.shape for each in tensors):
            return False
        return all(same(self.query.shape[0], each.shape[0]) for each in tensors)

    def heads_fit(self, groups: bool = True) -> bool:
        """Whether a kernel takes these numbers of heads. One shared key head needs no ``enable_gqa``."""
        heads, keys, values = (each.shape[1] for each in self[:3])
        shares = groups and (self.grouped or (keys == 1 and not OLD_TORCH))
        return same(keys, values) and (shares or same(heads, keys))

    def heads_within(self, limit: int) -> bool:
        return all(decide(le(size, limit), default=False) for size in self.head_sizes)

    def aligned(self, multiple: int) -> bool:
        rows = self.mask is None or self.mask.stride[-1:] == (1,)
        return rows and all(decide(eq(size % multiple, 0), default=False) for size in self.head_sizes)

    def plain_mask(self) -> bool:
        return self.mask is None or (self.mask.ndim in (2, 4) and not self.mask.requires_grad)


def _cpu_flash_takes(call: Attention) -> bool:
    return call.heads_fit() and same(*call.head_sizes) and call.plain_mask() and call.dropout_p == 0


def _flash_takes(call: Attention, capability: tuple[int, int]) -> bool:
    if capability < (8, 0) or call.query.dtype not in HALVES or call.mask is not None or not call.heads_fit():
        return False
    # These cards have too little shared memory for the backward pass of most large heads.
    small_card = (8, 6) <= capability <= (8, 9) or capability[0] == 12
    if small_card and call.trains and not call.heads_within(192) and (call.dropout_p or call.heads_within(224)):
        return False
    if not (decide(eq(*call.head_sizes), default=False) and call.heads_within(256)):
        return False
    return not call.causal or decide(eq(call.query.shape[2], call.key.shape[2]), default=False)


def _efficient_takes(call: Attention, capability: tuple[int, int]) -> bool:
    dtype, ampere = call.query.dtype, capability >= (8, 0)
    if dtype not in (torch.float16, torch.float32) and not (ampere and dtype is torch.bfloat16):
        return False
    tensor_cores = ampere or (capability >= (7, 0) and dtype is torch.float16)
    multiple = 16 // dtype.itemsize if tensor_cores else 1
    if ampere and not OLD_TORCH and any(known(ne(each.offset % multiple, 0)) for each in call[:3]):
        return False
    return call.aligned(multiple) and call.heads_fit(groups=not OLD_TORCH)


def _cudnn_takes(call: Attention, capability: tuple[int, int]) -> bool:
    if capability < (8, 0) or call.query.dtype not in HALVES or not (call.plain_mask() and call.aligned(8)):
        return False
    if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
        return False
    if call.key.shape[2] == 1 or (call.dropout_p and call.query.shape[2] == 1):
        return False
    if (call.dropout_p * 16 % 1 and not OLD_TORCH) or not (call.grouped or call.heads_fit()):
        return False
    if call.heads_within(128):
        return True
    large = call.head_sizes == (256, 256) if call.trains else call.heads_within(256)
    return capability[0] in (9, 10) and (call.head_sizes == (192, 128) or (large and not OLD_TORCH))


def _order(capability: tuple[int, int]) -> list[Any]:
    """A card changes torch's default order the first time that it runs attention."""
    order = attention_order()
    prefers_cudnn = capability[0] in (9, 10) and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"
    return [Kernel.CUDNN_ATTENTION, *order] if prefers_cudnn and order[:3] == _DEFAULT_ORDER else order


def choose_kernel(call: Attention) -> Any:
    """The kernel that torch picks on the traced device."""
    flags, fusable = torch.backends.cuda, call.fusable()
    if call.query.device == CUDA:
        capability = traced_gpu().capability
        # Only the kernels that torch gets to are asked, since asking may leave a guard.
        takes = {
            Kernel.FLASH_ATTENTION: lambda: flags.flash_sdp_enabled() and _flash_takes(call, capability),
            Kernel.EFFICIENT_ATTENTION: lambda: (
                flags.mem_efficient_sdp_enabled() and _efficient_takes(call, capability)
            ),
            Kernel.CUDNN_ATTENTION: lambda: flags.cudnn_sdp_enabled() and _cudnn_takes(call, capability),
        }
        order = _order(capability)
    else:
        takes = {Kernel.FLASH_ATTENTION: lambda: flags.flash_sdp_enabled() and _cpu_flash_takes(call)}
        order = _DEFAULT_ORDER
    for kernel in order:
        if flags.math_sdp_enabled() if kernel == Kernel.MATH else fusable and kernel in takes and takes[kernel]():
            return kernel
    refuse("has no enabled kernel for these inputs")


@register(F.scaled_dot_product_attention)
def scaled_dot_product_attention(
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    attn_mask: Maybe = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> TensorMeta:
    if any(0 in each.shape for each in (query, key, value)) or not isinstance(dropout_p, (int, float)):
        return NotImplemented  # releases differ on empty inputs
    shape = output_shape(query, key, value, attn_mask, enable_gqa)
    if shape[:-2] != query.shape[:-2] and is_empty([*query.shape, *key.shape, *value.shape]):
        return NotImplemented  # an empty result is not broadcast
    require(0 <= dropout_p <= 1, "needs a dropout probability between 0 and 1, got {}", dropout_p)
    if query.ndim == 3 and not OLD_TORCH and (not is_contiguous(query) or query.device == CUDA):
        return NotImplemented
    kernel = choose_kernel(Attention(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa))
    if attn_mask is not None and (is_causal or attn_mask.ndim < 2):
        return NotImplemented  # releases and kernels differ on these
    if kernel == Kernel.MATH:
        return TensorMeta(shape, query.dtype)
    if kernel == Kernel.EFFICIENT_ATTENTION:
        return heads_inside(shape, query.dtype)
    if kernel == Kernel.FLASH_ATTENTION and query.device == CUDA and not decide(eq(shape[3] % 8, 0), default=False):
        return NotImplemented  # a slice of a padded result
    return ordered_as(query, shape)
