"""Scaled dot-product attention: the choice of a kernel, the kernels and their backward ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch._C import _SDPBackend as Kernel

from shapetrace.dims import Dim, ceil_div, eq, le
from shapetrace.meta import (
    CUDA,
    Shape,
    TensorMeta,
    as_size,
    broadcast_shapes,
    dense_strides,
    known,
    lowering,
    meta_of,
    refuse,
    register,
    require,
    require_equal,
    require_rank,
    same_dtype,
)
from shapetrace.patches.arguments import require_broadcast
from shapetrace.patches.dtypes import FLOATS, HALVES, require_dtype
from shapetrace.patches.layout import axis_order, is_contiguous, like, same
from shapetrace.patches.normalization import accumulator
from shapetrace.patches.spellings import spellings

Maybe = TensorMeta | None

_HEADS_INSIDE = (3, 1, 2, 0)
# From this release on, 3-D inputs get a batch and reach the fused kernels, and so does one shared key head on the CPU.
_FUSES_MORE = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 14)


def _output_shape(query: TensorMeta, key: TensorMeta, value: TensorMeta, mask: Maybe, grouped: bool) -> Shape:
    require_dtype(same_dtype(query, key, value), FLOATS)
    least = 3 if grouped else 2
    if min(query.ndim, key.ndim, value.ndim) < least:
        refuse("needs at least {} dimensions, got {}, {} and {}", least, query.ndim, key.ndim, value.ndim)
    require_equal(query.shape[-1], key.shape[-1], "head sizes in query and key")
    length = require_equal(key.shape[-2], value.shape[-2], "lengths of key and value")
    batches = [each.shape[:-2] for each in (query, key, value)]
    if grouped:
        heads = query.shape[-3]
        for each in (key, value):
            require(eq(heads % each.shape[-3], 0), "cannot share {} heads among {}", each.shape[-3], heads)
        batches = [(*batch[:-1], heads) for batch in batches]
    if mask is not None:
        require_dtype(mask.dtype, {torch.bool, torch.float32, query.dtype}, "mask")
        require_broadcast(mask, (*broadcast_shapes(*batches[:2]), query.shape[-2], length), "a mask")
    return (*broadcast_shapes(*batches), query.shape[-2], value.shape[-1])


def _choose(
    query: TensorMeta, key: TensorMeta, value: TensorMeta, mask: Maybe, dropout_p: Any, causal: bool, grouped: bool
) -> Kernel:
    """The kernel that torch picks: on CUDA, for a GPU of compute capability 8.0 or more."""
    flags = torch.backends.cuda
    tensors = (query, key, value)
    fusable = all(each.ndim == 4 and each.stride[3] == 1 and 0 not in each.shape for each in tensors)
    fusable = fusable and same(query.shape[0], key.shape[0]) and same(query.shape[0], value.shape[0])
    usable = {Kernel.MATH: flags.math_sdp_enabled()}
    if fusable and same(key.shape[1], value.shape[1]):
        plain = same(query.shape[1], key.shape[1])
        size, value_size = query.shape[3], value.shape[3]
        shared = _FUSES_MORE and query.device != CUDA and key.shape[1] == 1
        flash = flags.flash_sdp_enabled() and same(size, value_size) and (plain or grouped or shared)
        if query.device != CUDA:
            fits = mask is None or (mask.ndim in (2, 4) and not mask.requires_grad)
            usable[Kernel.FLASH_ATTENTION] = flash and fits and dropout_p == 0
        else:
            half, small = query.dtype in HALVES, known(le(size, 256)) and known(le(value_size, 256))
            square = not causal or same(query.shape[2], key.shape[2])
            aligned = all(known(eq(each % (8 if half else 4), 0)) for each in (size, value_size))
            aligned = aligned and (mask is None or mask.stride[-1] == 1) and query.dtype is not torch.float64
            usable[Kernel.FLASH_ATTENTION] = flash and half and small and square and mask is None
            usable[Kernel.EFFICIENT_ATTENTION] = flags.mem_efficient_sdp_enabled() and aligned and plain
            usable[Kernel.CUDNN_ATTENTION] = (
                flags.cudnn_sdp_enabled()
                and (half and small and aligned and (plain or grouped) and key.shape[2] != 1)
                and not (mask is not None and mask.requires_grad)
            )
    cuda = query.device == CUDA
    order = map(Kernel, torch._C._get_sdp_priority_order()) if cuda else (Kernel.FLASH_ATTENTION, Kernel.MATH)
    for kernel in order:
        if usable.get(kernel):
            return kernel
    refuse("has no enabled kernel for these inputs")


def _heads_inside(shape: Shape, dtype: torch.dtype) -> TensorMeta:
    """A tensor of [batch, heads, length, size] whose memory is [batch, length, heads, size]."""
    return TensorMeta(shape, dtype, dense_strides(shape, _HEADS_INSIDE))


def _ordered_as(query: TensorMeta, shape: Shape) -> TensorMeta:
    if shape == query.shape:
        return like(query)
    return TensorMeta(shape, query.dtype, dense_strides(shape, axis_order(query.shape, [query.stride])))


def _round_up(size: Dim, multiple: int) -> Dim:
    return multiple * ceil_div(size, multiple)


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
    shape = _output_shape(query, key, value, attn_mask, enable_gqa)
    require(0 <= dropout_p <= 1, "needs a dropout probability between 0 and 1, got {}", dropout_p)
    if query.ndim == 3 and _FUSES_MORE and (not is_contiguous(query) or query.device == CUDA):
        return NotImplemented
    kernel = _choose(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    if attn_mask is not None and (is_causal or attn_mask.ndim < 2):
        return NotImplemented  # releases and kernels differ on these
    if kernel == Kernel.MATH:
        return TensorMeta(shape, query.dtype)
    if kernel == Kernel.EFFICIENT_ATTENTION:
        return _heads_inside(shape, query.dtype)
    if kernel == Kernel.FLASH_ATTENTION and query.device == CUDA and not known(eq(shape[3] % 8, 0)):
        return NotImplemented  # a slice of a padded result
    return _ordered_as(query, shape)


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
    if metas[0].device != CUDA:
        return NotImplemented
    if _FUSES_MORE and all(each.ndim == 3 for each in metas):
        while attn_mask is not None and attn_mask.ndim < 4:
            attn_mask = attn_mask.unsqueeze(0)
        batched = (query.unsqueeze(0), key.unsqueeze(0), value.unsqueeze(0), attn_mask, dropout_p, is_causal)
        return F.scaled_dot_product_attention(*batched, scale=scale, enable_gqa=enable_gqa).squeeze(0)
    mask = None if attn_mask is None else meta_of(attn_mask).placed(CUDA, attn_mask.requires_grad)
    kernel = _choose(metas[0], metas[1], metas[2], mask, dropout_p, is_causal, enable_gqa)
    if kernel == Kernel.MATH:
        return NotImplemented
    if kernel == Kernel.FLASH_ATTENTION:
        return _flash(query, key, value, dropout_p, is_causal, scale)
    if mask is not None and mask.dtype is torch.bool:
        blocked = torch.scalar_tensor(-math.inf, dtype=query.dtype, device=CUDA)
        attn_mask = torch.where(attn_mask, 0.0, blocked)
    keep = torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))
    if kernel == Kernel.CUDNN_ATTENTION:
        fused = torch.ops.aten._scaled_dot_product_cudnn_attention
        return fused(query, key, value, attn_mask, keep, dropout_p, is_causal, scale=scale)[0]
    if mask is not None:
        attn_mask = _aligned(attn_mask).expand(*map(as_size, (*metas[0].shape[:3], metas[1].shape[2])))
    efficient = torch._scaled_dot_product_efficient_attention
    return efficient(query, key, value, attn_mask, keep, dropout_p, is_causal, scale=scale)[0]


def _flash(query: Any, key: Any, value: Any, dropout_p: float, is_causal: bool, scale: Any) -> torch.Tensor:
    """The kernel needs a head size that is a multiple of 8."""
    size = int(query.shape[3])
    tensors = [F.pad(each, (0, -size % 8)) if size % 8 else each for each in (query, key, value)]
    scale = size**-0.5 if scale is None else scale
    # Through ``torch.ops``, since the function of this name takes the values of the lengths that it returns.
    output = torch.ops.aten._scaled_dot_product_flash_attention(*tensors, dropout_p, is_causal, scale=scale)[0]
    return output[..., :size] if size % 8 else output


def _aligned(mask: torch.Tensor) -> torch.Tensor:
    """The kernel needs rows that start at multiples of 8. A formula is taken not to be one."""
    meta = meta_of(mask)
    if meta.stride[-1] == 1 and all(known(eq(step % 8, 0)) for step in meta.stride[:-1]):
        return mask
    length = meta.shape[-1]
    return torch.ops.aten.slice(F.pad(mask, (0, as_size(8 - length % 8))), -1, 0, as_size(length))


def _fused_shape(query: TensorMeta, key: TensorMeta, value: TensorMeta, mask: Maybe, cuda: bool) -> Shape:
    require_rank(4, query=query, key=key, value=value)
    require((query.device == CUDA) == cuda, "runs on {} only", "CUDA" if cuda else "the CPU")
    return _output_shape(query, key, value, mask, True)


@register(*spellings("_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu.default"))
def cpu_flash_attention(
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Maybe = None,
    scale: Any = None,
) -> tuple[TensorMeta, TensorMeta]:
    shape = _fused_shape(query, key, value, attn_mask, cuda=False)
    require(dropout_p == 0, "takes no dropout")
    require_equal(query.shape[3], value.shape[3], "head sizes in query and value")
    if attn_mask is not None:
        require_rank((2, 4), attn_mask=attn_mask)
        require_dtype(attn_mask.dtype, {torch.float32, query.dtype}, "mask")
    return like(query), TensorMeta(shape[:3], accumulator(query.dtype), dense_strides(shape[:3], (1, 2, 0)))


@register("aten._scaled_dot_product_flash_attention_for_cpu_backward.default")
def cpu_flash_attention_backward(grad_out: TensorMeta, *args: Any, **options: Any) -> tuple[TensorMeta, ...]:
    return tuple(_heads_inside(each.shape, each.dtype) for each in args[:3])


@register(*spellings("_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention.default"))
def flash_attention(
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: Any = None,
) -> tuple[Any, ...]:
    if return_debug_mask:
        return NotImplemented
    shape = _fused_shape(query, key, value, None, cuda=True)
    require_dtype(query.dtype, HALVES)
    state = TensorMeta((2,), torch.uint64), TensorMeta((), torch.uint64)
    logsumexp, debug = TensorMeta(shape[:3], torch.float32), TensorMeta((0,), query.dtype)
    return like(query), logsumexp, None, None, shape[2], key.shape[2], *state, debug


@register(*spellings("_scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention.default"))
def cudnn_attention(
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    attn_bias: Maybe,
    compute_log_sumexp: bool,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: Any = None,
) -> tuple[Any, ...]:
    shape = _fused_shape(query, key, value, attn_bias, cuda=True)
    require_dtype(query.dtype, HALVES)
    logsumexp = TensorMeta((*shape[:3], 1), torch.float32) if compute_log_sumexp else None
    state = TensorMeta((), torch.int64), TensorMeta((), torch.int64)
    return _ordered_as(query, shape), logsumexp, None, None, shape[2], key.shape[2], *state, None


@register(
    "aten._scaled_dot_product_flash_attention_backward.default",
    "aten._scaled_dot_product_cudnn_attention_backward.default",
)
def flash_attention_backward(grad_out: TensorMeta, *args: Any, **options: Any) -> tuple[TensorMeta, ...]:
    return tuple(like(each) for each in args[:3])


@register(*spellings("_scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention.default"))
def efficient_attention(
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    attn_bias: Maybe,
    compute_log_sumexp: bool,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
) -> tuple[TensorMeta, ...]:
    shape = _fused_shape(query, key, value, attn_bias, cuda=True)
    require_dtype(query.dtype, HALVES | {torch.float32})
    if attn_bias is not None:
        same_dtype(query, attn_bias)
    logsumexp = TensorMeta((*shape[:2], _round_up(shape[2], 32) if compute_log_sumexp else 0), torch.float32)
    return _heads_inside(shape, query.dtype), logsumexp, TensorMeta((), torch.int64), TensorMeta((), torch.int64)


@register("aten._scaled_dot_product_efficient_attention_backward.default")
def efficient_attention_backward(
    grad_out: TensorMeta,
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    attn_bias: Maybe,
    out: TensorMeta,
    logsumexp: TensorMeta,
    philox_seed: TensorMeta,
    philox_offset: TensorMeta,
    dropout_p: Any,
    grad_input_mask: Sequence[bool],
    is_causal: bool = False,
    *,
    scale: Any = None,
) -> tuple[Maybe, ...]:
    grad_bias = None
    if attn_bias is not None and grad_input_mask[3]:
        padded = (*attn_bias.shape[:-1], _round_up(attn_bias.shape[-1], 16))
        grad_bias = TensorMeta(attn_bias.shape, attn_bias.dtype, dense_strides(padded))
    return *(_heads_inside(each.shape, each.dtype) for each in (query, key, value)), grad_bias
