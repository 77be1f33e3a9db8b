"""How scaled dot-product attention reaches the kernel that torch picks on the traced device."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F

from shapetrace.compat.ops import AttentionKernel as Kernel
from shapetrace.compat.ops import aten, builtin
from shapetrace.dims import eq, minimum, total
from shapetrace.meta import CUDA, TensorMeta, as_size, known, lowering, meta_of
from shapetrace.meta.context import copied_only_if
from shapetrace.patches.lowerings.autocast import under_cpu_autocast
from shapetrace.patches.nn.attention import Attention, choose_kernel
from shapetrace.patches.support.dtypes import accumulator
from shapetrace.patches.support.layout import same
from shapetrace.patches.support.spellings import OLD_TORCH


@lowering(F.scaled_dot_product_attention)
def lower_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    metas = [meta_of(each) for each in (query, key, value)]
    cuda = metas[0].device == CUDA
    if not (cuda or OLD_TORCH) or any(0 in each.shape for each in metas) or (is_causal and attn_mask is not None):
        return NotImplemented
    if not OLD_TORCH and all(each.ndim == 3 for each in metas):
        # Torch gives these a batch, so that the fused kernels can take them.
        while attn_mask is not None and attn_mask.ndim < 4:
            attn_mask = attn_mask.unsqueeze(0)
        batched = (query.unsqueeze(0), key.unsqueeze(0), value.unsqueeze(0), attn_mask, dropout_p, is_causal)
        return F.scaled_dot_product_attention(*batched, scale=scale, enable_gqa=enable_gqa).squeeze(0)
    mask = None if attn_mask is None else _seen(attn_mask)
    call = Attention(_seen(query), _seen(key), _seen(value), mask, dropout_p, is_causal, enable_gqa)
    kernel = choose_kernel(call)
    if kernel == Kernel.MATH:
        return _math(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)[0]
    if not cuda:
        return NotImplemented
    if kernel == Kernel.FLASH_ATTENTION:
        return _flash(query, key, value, dropout_p, is_causal, scale)
    attn_mask = _additive(attn_mask, query.dtype)
    if kernel == Kernel.CUDNN_ATTENTION:
        fused = aten("_scaled_dot_product_cudnn_attention")
        return fused(query, key, value, attn_mask, call.trains, dropout_p, is_causal, scale=scale)[0]
    if mask is not None:
        attn_mask = _aligned(attn_mask).expand(*map(as_size, (*metas[0].shape[:3], metas[1].shape[2])))
    efficient = builtin("_scaled_dot_product_efficient_attention")
    return efficient(query, key, value, attn_mask, call.trains, dropout_p, is_causal, scale=scale)[0]


def _seen(tensor: torch.Tensor) -> TensorMeta:
    """The metadata, with what autograd says of the tensor now."""
    return meta_of(tensor).placed(meta_of(tensor).device, tensor.requires_grad)


def _additive(mask: Any, dtype: torch.dtype) -> Any:
    if mask is None or mask.dtype is not torch.bool:
        return mask
    return torch.where(mask, 0.0, torch.scalar_tensor(-math.inf, dtype=dtype, device=mask.device))


@under_cpu_autocast
def _math(query: Any, key: Any, value: Any, mask: Any, p: float, causal: bool, scale: Any, grouped: bool) -> Any:
    """Torch's own steps, spelled out so that the products and the dropout take their lowerings."""
    dtype, mask = query.dtype, _additive(mask, query.dtype)
    if not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed():
        query, key, value = (each.to(accumulator(dtype)) for each in (query, key, value))
    root = query.shape[-1] ** -0.25 if scale is None else abs(scale) ** 0.5
    query = torch.ops.aten.mul.Scalar(query, root)
    if causal:
        allowed = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device)
        mask = _additive(allowed.tril(), query.dtype)
    if grouped and not all(same(meta_of(each).shape[-3], meta_of(query).shape[-3]) for each in (key, value)):
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    weights = query @ torch.ops.aten.mul.Scalar(key.transpose(-2, -1), root)
    weights = weights if mask is None else weights + mask
    weights = aten("_safe_softmax")(weights, -1)
    weights = torch.dropout(weights, p, True)
    returned = weights.to(dtype)  # torch makes the weights a second result, and then drops it
    return (weights @ value).to(dtype), returned


def _flash(query: Any, key: Any, value: Any, dropout_p: float, is_causal: bool, scale: Any) -> torch.Tensor:
    """The kernel needs a head size that is a multiple of 8."""
    # Through ``torch.ops``, since the function of this name takes the values of the lengths that it returns.
    flash = aten("_scaled_dot_product_flash_attention")
    if known(eq(meta_of(query).shape[3] % 8, 0)):
        return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    size = int(query.shape[3])
    tensors = [F.pad(each, (0, -size % 8)) if size % 8 else each for each in (query, key, value)]
    output = flash(*tensors, dropout_p, is_causal, scale=size**-0.5 if scale is None else scale)[0]
    return output[..., :size] if size % 8 else output


def _aligned(mask: torch.Tensor) -> torch.Tensor:
    """The kernel needs rows that start at multiples of 8."""
    meta = meta_of(mask)
    if meta.stride[-1] == 1 and all(known(eq(step % 8, 0)) for step in meta.stride[:-1]):
        return mask
    length = meta.shape[-1]
    padded = F.pad(mask, (0, as_size(8 - length % 8)))
    if meta.stride[-1] == 1:
        # Outer strides are mostly multiples of the rows', and then add nothing to ask.
        *outer, row = meta.stride[:-1] or (0,)
        steps = [row, *(step for step in outer if row == 0 or not known(eq(step % row, 0)))]
        copied_only_if(minimum(1, total(step % 8 for step in steps)), padded, mask)
    return torch.ops.aten.slice(padded, -1, 0, as_size(length))
