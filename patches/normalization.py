"""Batch, instance, layer, group and RMS norm, and their backward ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from shapetrace.dims import Dim, eq, ge, gt, ne, product
from shapetrace.meta import (
    CUDA,
    Shape,
    TensorMeta,
    as_size,
    known,
    library_size,
    lowering,
    meta_of,
    mutates,
    register,
    require,
    require_shape,
    same_dtype,
)
from shapetrace.patches.dtypes import FLOATS, HALVES, INEXACT, require_dtype
from shapetrace.patches.layout import in_format, is_contiguous, like, suggested_format
from shapetrace.patches.spellings import spellings
from shapetrace.patches.windows import as_sizes, per_axis, require_filled

Maybe = TensorMeta | None


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which kernels add numbers up."""
    return torch.float32 if dtype in HALVES else dtype


def _parameter_dtype(input: TensorMeta, *parameters: Maybe, mixes: bool = True) -> torch.dtype:
    """The dtype that the parameters share: the input's, or float32 beside a half input where the kernel mixes them."""
    require_dtype(input.dtype, FLOATS)
    given = [each for each in parameters if each is not None]
    if mixes and given and given[0].dtype is accumulator(input.dtype):
        return same_dtype(*given)
    return same_dtype(input, *given)


def _require_channels(input: TensorMeta, **parameters: Maybe) -> Dim:
    require(input.ndim >= 2, "needs an input of at least 2 dimensions, got {}", input.ndim)
    channels = input.shape[1]
    for name, parameter in parameters.items():
        if parameter is not None:
            wanted = parameter.numel()
            require(eq(channels, wanted), f"needs {{}} channels, as in its {name}, got {{}}", wanted, channels)
    return channels


def _masked(output_mask: Sequence[bool], *gradients: Maybe) -> tuple[Maybe, ...]:
    return tuple(gradient if wanted else None for wanted, gradient in zip(output_mask, gradients))


def _batch_norm_layout(input: TensorMeta) -> TensorMeta:
    if input.device == CUDA:
        return like(input)
    for memory_format in (torch.contiguous_format, torch.channels_last, torch.channels_last_3d):
        if is_contiguous(input, memory_format):
            return in_format(input.shape, input.dtype, memory_format)
    return in_format(input.shape, input.dtype, suggested_format(input))


def _batch_statistics(
    input: TensorMeta, weight: Maybe, bias: Maybe, mean: Maybe, variance: Maybe, training: bool
) -> torch.dtype:
    """Check a batch norm, note what it writes, and give the dtype of its statistics."""
    _require_channels(input, running_mean=mean, running_var=variance, weight=weight, bias=bias)
    require((mean is None) == (variance is None), "needs both running statistics or neither")
    require(training or mean is not None, "needs running statistics in eval mode")
    if training and mean is not None and variance is not None:
        mutates(mean)
        mutates(variance)
    if input.device != CUDA:
        return _parameter_dtype(input, weight, bias, mean, variance)
    _parameter_dtype(input, weight, bias)
    return accumulator(input.dtype)


@register(*spellings("native_batch_norm native_batch_norm.default _native_batch_norm_legit.default"))
def native_batch_norm(
    input: TensorMeta,
    weight: Maybe,
    bias: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    training: bool,
    momentum: Any,
    eps: Any,
) -> tuple[TensorMeta, TensorMeta, TensorMeta]:
    dtype = _batch_statistics(input, weight, bias, running_mean, running_var, training)
    require(not training or 0 not in input.shape, "needs an input that is not empty in training")
    shape = (input.shape[1] if training or input.device == CUDA else 0,)
    return _batch_norm_layout(input), TensorMeta(shape, dtype), TensorMeta(shape, dtype)


@register("aten._native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(input: TensorMeta, weight: Maybe, bias: Maybe, *options: Any) -> Any:
    return native_batch_norm(input, weight, bias, None, None, *options)


@register("aten._native_batch_norm_legit_no_training.default")
def batch_norm_without_training(*args: Any) -> Any:
    return native_batch_norm(*args[:5], False, *args[5:])


@register(*spellings("cudnn_batch_norm cudnn_batch_norm.default"))
def cudnn_batch_norm(
    input: TensorMeta,
    weight: TensorMeta,
    bias: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    training: bool,
    exponential_average_factor: Any,
    epsilon: Any,
) -> tuple[TensorMeta, ...]:
    require(input.device == CUDA, "runs on CUDA only")
    dtype = _batch_statistics(input, weight, bias, running_mean, running_var, training)
    require_dtype(weight.dtype, {dtype}, "weight")
    shape = (input.shape[1] if training else 0,)
    reserve = TensorMeta((library_size() if training else 0,), torch.uint8)
    output = in_format(input.shape, input.dtype, suggested_format(input))
    return output, TensorMeta(shape, dtype), TensorMeta(shape, dtype), reserve


def _uses_cudnn(input: TensorMeta, weight: Maybe, bias: Maybe, training: bool, enabled: bool) -> bool:
    """Whether torch hands a batch norm to cuDNN. A formula is taken to be within cuDNN's limits."""
    if input.device != CUDA or not enabled or weight is None or bias is None or input.ndim < 3:
        return False
    if input.dtype is torch.bfloat16 or weight.dtype is not accumulator(input.dtype) or 0 in input.shape:
        return False
    return not (known(gt(input.shape[0], 880801 if training else 65535)) or known(ge(input.numel(), 2**31 - 1)))


@register(torch.batch_norm)
def batch_norm(
    input: TensorMeta,
    weight: Maybe,
    bias: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    training: bool,
    momentum: Any,
    eps: Any,
    cudnn_enabled: bool,
) -> TensorMeta:
    if 0 in input.shape:
        return NotImplemented
    _batch_statistics(input, weight, bias, running_mean, running_var, training)
    if _uses_cudnn(input, weight, bias, training, cudnn_enabled):
        return in_format(input.shape, input.dtype, suggested_format(input))
    return _batch_norm_layout(input)


def _require_several(count: Dim, what: str, input: TensorMeta) -> None:
    require(ne(count, 1), f"needs more than one value per {what}, got an input of shape {{}}", input.shape)


@register(F.batch_norm)
def functional_batch_norm(
    input: TensorMeta,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe = None,
    bias: Maybe = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> TensorMeta:
    if not isinstance(eps, (int, float)) or eps <= 0 or momentum is None:
        return NotImplemented  # releases differ on these
    if training:
        _require_several(product(input.shape[:1] + input.shape[2:]), "channel in training", input)
    enabled = input.device == CUDA and torch.backends.cudnn.enabled
    return batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps, enabled)


@lowering(torch.batch_norm)
def lower_batch_norm(
    input: torch.Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    meta = meta_of(input)
    if weight is None or bias is None or not _uses_cudnn(meta, meta_of(weight), meta_of(bias), training, cudnn_enabled):
        return NotImplemented
    input = input.contiguous(memory_format=suggested_format(meta))
    return torch.cudnn_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)[0]


@register("aten.native_batch_norm_backward.default")
def native_batch_norm_backward(
    grad_out: TensorMeta,
    input: TensorMeta,
    weight: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    save_mean: Maybe,
    save_invstd: Maybe,
    train: bool,
    eps: Any,
    output_mask: Sequence[bool],
) -> tuple[Maybe, ...]:
    channels = _require_channels(input, weight=weight, running_mean=running_mean, running_var=running_var)
    require_shape(grad_out, input.shape, "a gradient")
    same_dtype(input, grad_out)
    if input.device == CUDA:
        dtype = _parameter_dtype(input, weight)
    else:
        dtype = _parameter_dtype(input, weight, running_mean, running_var, save_mean, save_invstd)
    grad_input = in_format(input.shape, input.dtype, suggested_format(input))
    return _masked(output_mask, grad_input, TensorMeta((channels,), dtype), TensorMeta((channels,), dtype))


@register("aten.cudnn_batch_norm_backward.default")
def cudnn_batch_norm_backward(
    input: TensorMeta, grad_output: TensorMeta, weight: TensorMeta, *statistics: Any
) -> tuple[Maybe, ...]:
    require(input.device == CUDA, "runs on CUDA only")
    return native_batch_norm_backward(grad_output, input, weight, None, None, None, None, True, 0, (True,) * 3)


@register(F.instance_norm)
def instance_norm(
    input: TensorMeta,
    running_mean: Maybe = None,
    running_var: Maybe = None,
    weight: Maybe = None,
    bias: Maybe = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> TensorMeta:
    if 0 in input.shape or (weight is not None and running_mean is not None and weight.dtype != running_mean.dtype):
        return NotImplemented
    if use_input_stats:
        _require_several(product(input.shape[2:]), "channel and sample in training", input)
    _batch_statistics(input, weight, bias, running_mean, running_var, use_input_stats)
    return TensorMeta(input.shape, input.dtype)


@lowering(torch.instance_norm)
def lower_instance_norm(input: torch.Tensor, *args: Any) -> Any:
    """A batch norm over one sample with every sample's channels. On CUDA that batch norm may be cuDNN's."""
    meta = meta_of(input)
    if meta.device != CUDA:
        return NotImplemented
    batch, channels, *sizes = map(as_size, meta.shape)
    repeated = [None if each is None else each.repeat(batch) for each in args[:4]]
    output = torch.batch_norm(input.contiguous().view(1, batch * channels, *sizes), *repeated, *args[4:])
    for running, updated in zip(args[2:4], repeated[2:]):
        if running is not None and updated is not None:
            torch.ops.aten.alias(running).copy_(updated.view(batch, channels).mean(0))
    return output.view(batch, channels, *sizes)


def _statistics_shape(input: TensorMeta, normalized_shape: Any, **parameters: Maybe) -> Shape:
    """Check a norm over the last axes, and give the shape of its statistics."""
    sizes = as_sizes(normalized_shape)
    require(len(sizes) > 0, "needs at least one axis to normalize")
    message = "needs an input whose shape ends in {}, got {}"
    require(input.ndim >= len(sizes), message, sizes, input.shape)
    for got, wanted in zip(input.shape[-len(sizes) :], sizes):
        require(eq(got, wanted), message, sizes, input.shape)
    for name, parameter in parameters.items():
        if parameter is not None and parameter.shape != sizes:
            require_shape(parameter, sizes, f"a {name}")
    return input.shape[: -len(sizes)] + (1,) * len(sizes)


@register(F.layer_norm, torch.layer_norm)
def layer_norm(
    input: TensorMeta,
    normalized_shape: Any,
    weight: Maybe = None,
    bias: Maybe = None,
    eps: Any = 1e-5,
    cudnn_enable: bool = True,
) -> TensorMeta:
    _statistics_shape(input, normalized_shape, weight=weight, bias=bias)
    _parameter_dtype(input, weight, bias, mixes=input.device != CUDA)
    return TensorMeta(input.shape, input.dtype)


@register(*spellings("native_layer_norm native_layer_norm.default"))
def native_layer_norm(
    input: TensorMeta, normalized_shape: Any, weight: Maybe, bias: Maybe, eps: Any
) -> tuple[TensorMeta, TensorMeta, TensorMeta]:
    shape = _statistics_shape(input, normalized_shape, weight=weight, bias=bias)
    dtype = _parameter_dtype(input, weight, bias, mixes=input.device != CUDA)
    dtype = accumulator(dtype) if input.device == CUDA else dtype
    return TensorMeta(input.shape, input.dtype), TensorMeta(shape, dtype), TensorMeta(shape, dtype)


def _dense(tensor: Maybe) -> Maybe:
    return None if tensor is None else TensorMeta(tensor.shape, tensor.dtype)


@register("aten.native_layer_norm_backward.default")
def native_layer_norm_backward(
    grad_out: TensorMeta,
    input: TensorMeta,
    normalized_shape: Any,
    mean: TensorMeta,
    rstd: TensorMeta,
    weight: Maybe,
    bias: Maybe,
    output_mask: Sequence[bool],
) -> tuple[Maybe, ...]:
    _statistics_shape(input, normalized_shape, weight=weight, bias=bias)
    require_shape(grad_out, input.shape, "a gradient")
    same_dtype(input, grad_out)
    return _masked(output_mask, _dense(input), _dense(weight), _dense(bias))


def _group_layout(input: TensorMeta) -> TensorMeta:
    return in_format(input.shape, input.dtype, None if input.device == CUDA else suggested_format(input))


@register(*spellings("native_group_norm native_group_norm.default"))
def native_group_norm(
    input: TensorMeta, weight: Maybe, bias: Maybe, N: Dim, C: Dim, HxW: Dim, group: Dim, eps: Any
) -> tuple[TensorMeta, TensorMeta, TensorMeta]:
    channels = _require_channels(input, weight=weight, bias=bias)
    require_filled(input.shape[1:], "channels and spatial sizes")
    (group,) = per_axis(group, 1, "number of groups", 1)
    require(eq(channels % group, 0), "cannot split {} channels into {} groups", channels, group)
    require(all(each is None or each.ndim == 1 for each in (weight, bias)), "needs a 1-D weight and bias")
    dtype = _parameter_dtype(input, weight, bias, mixes=input.device != CUDA)
    return _group_layout(input), TensorMeta((N, group), dtype), TensorMeta((N, group), dtype)


@register(torch.group_norm)
def group_norm(
    input: TensorMeta,
    num_groups: Dim,
    weight: Maybe = None,
    bias: Maybe = None,
    eps: Any = 1e-5,
    cudnn_enabled: bool = True,
) -> TensorMeta:
    return native_group_norm(input, weight, bias, 1, 1, 1, num_groups, eps)[0]


@register(F.group_norm)
def functional_group_norm(
    input: TensorMeta, num_groups: Dim, weight: Maybe = None, bias: Maybe = None, eps: Any = 1e-5
) -> TensorMeta:
    output = group_norm(input, num_groups, weight, bias, eps)
    _require_several(input.numel() // num_groups, "group", input)
    return output


@register("aten.native_group_norm_backward.default")
def native_group_norm_backward(
    grad_out: TensorMeta,
    input: TensorMeta,
    mean: TensorMeta,
    rstd: TensorMeta,
    weight: Maybe,
    N: Dim,
    C: Dim,
    HxW: Dim,
    group: Dim,
    output_mask: Sequence[bool],
) -> tuple[Maybe, ...]:
    require_shape(grad_out, input.shape, "a gradient")
    same_dtype(input, grad_out)
    dtype = _parameter_dtype(input, weight, mean, rstd)
    return _masked(output_mask, _group_layout(input), TensorMeta((C,), dtype), TensorMeta((C,), dtype))


@register(F.rms_norm, torch.rms_norm)
def rms_norm(input: TensorMeta, normalized_shape: Any, weight: Maybe = None, eps: Any = None) -> TensorMeta:
    if suggested_format(input) is not torch.contiguous_format:
        return NotImplemented
    _statistics_shape(input, normalized_shape, weight=weight)
    return TensorMeta(input.shape, require_dtype(input.dtype, INEXACT))


@lowering(torch.rms_norm)
def lower_rms_norm(input: torch.Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    meta = meta_of(input)
    fused = meta.device == CUDA and meta.dtype in FLOATS and suggested_format(meta) is torch.contiguous_format
    if not fused or (weight is not None and meta_of(weight).dtype is not meta.dtype):
        return NotImplemented
    # For any other device torch takes this op apart before autograd sees it.
    op, key = torch.ops.aten._fused_rms_norm.default, torch._C.DispatchKey.AutogradCUDA
    with torch._C.DisableTorchFunction():
        return op._op_dk(key, input, normalized_shape, weight, eps)[0]


@register("aten._fused_rms_norm.default")
def fused_rms_norm(input: TensorMeta, normalized_shape: Any, weight: Maybe, eps: Any) -> tuple[TensorMeta, TensorMeta]:
    shape = _statistics_shape(input, normalized_shape, weight=weight)
    dtype = _parameter_dtype(input, weight, mixes=False)
    return TensorMeta(input.shape, dtype), TensorMeta(shape, accumulator(dtype))


@register("aten._fused_rms_norm_backward.default")
def fused_rms_norm_backward(
    grad_out: TensorMeta,
    input: TensorMeta,
    normalized_shape: Any,
    rstd: TensorMeta,
    weight: Maybe,
    output_mask: Sequence[bool],
) -> tuple[Maybe, ...]:
    require_shape(grad_out, input.shape, "a gradient")
    return _masked(output_mask, _dense(input), _dense(weight))
