"""CUDA's autocast policy. Torch applies it to real CUDA tensors only, so the tracer asks here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from shapetrace.meta import CUDA, map_leaves, meta_of, refuse
from shapetrace.patches.spellings import spellings, within

Cast = Callable[[torch.Tensor, torch.dtype], torch.Tensor]
Call = tuple[tuple[Any, ...], dict[str, Any]]

_nn, _linalg, _special = torch._C._nn, torch.linalg, torch.special

# Each set also holds the functions that are one of its ops under another name.
_NARROW = {
    *spellings(
        "_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution "
        "prelu addmm addmv addr matmul __matmul__ __rmatmul__ einsum mm mv addbmm baddbmm bmm chain_matmul lstm_cell "
        "gru_cell rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention"
    ),
    *within(torch._C._VariableFunctions, "einsum chain_matmul"),
    *within(_nn, "linear scaled_dot_product_attention"),
    *within(_linalg, "vecdot multi_dot matmul"),
}
_FLOAT32 = {
    *spellings(
        "acos arccos asin arcsin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow __pow__ "
        "square layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity "
        "poisson_nll_loss cosine_embedding_loss hinge_embedding_loss kl_div margin_ranking_loss triplet_margin_loss "
        "binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp"
    ),
    *within(torch._C._VariableFunctions, "cdist"),
    *within(F, "layer_norm rms_norm group_norm"),
    *within(
        _nn,
        "softplus nll_loss nll_loss2d nll_loss_nd l1_loss smooth_l1_loss huber_loss mse_loss multilabel_margin_loss "
        "soft_margin_loss multi_margin_loss upsample_nearest1d upsample_nearest2d upsample_nearest3d "
        "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d "
        "upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa",
    ),
    *within(_special, "erfinv expm1 log1p logsumexp"),
}
# These are given ``dtype=torch.float32``. The value is how many positional arguments come before a dtype.
_FLOAT32_RESULT = {
    **dict.fromkeys([*spellings("softmax log_softmax"), *within(_special, "softmax log_softmax")], 2),
    **dict.fromkeys([*spellings("prod cumprod cumsum sum"), *within(_linalg, "vector_norm matrix_norm norm")], 5),
}
# cuDNN runs these in float16, whatever dtype autocast was asked for.
_RECURRENT = set(spellings("lstm gru rnn_tanh rnn_relu"))
_WIDEST = {
    *spellings("addcdiv addcmul atan2 arctan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"),
    *within(torch._C._VariableFunctions, "tensordot"),
}


def _eligible(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    meta = meta_of(value)
    return meta.device == CUDA and meta.dtype.is_floating_point and meta.dtype is not torch.float64


def cuda_autocast(
    target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype, cast: Cast
) -> Call | None:
    """The arguments as autocast to ``dtype`` hands them to the op, or ``None`` if it has no policy for it."""
    if kwargs.get("out") is not None:
        return None
    if target in _FLOAT32_RESULT:
        given = kwargs.get("dtype") is not None or any(isinstance(each, torch.dtype) for each in args)
        if given or not _eligible(args[0] if args else kwargs.get("input", kwargs.get("x"))):
            return args, kwargs
        return args[: _FLOAT32_RESULT[target]], {**kwargs, "dtype": torch.float32}
    if target in _FLOAT32:
        dtype = torch.float32
    elif target in _RECURRENT and torch.backends.cudnn.enabled:
        dtype = torch.float16
    elif target in _WIDEST:
        if any(_eligible(each) and each.dtype is torch.float32 for each in (*args, *kwargs.values())):
            dtype = torch.float32
    elif target is _nn.binary_cross_entropy and _eligible(args[0]):
        refuse("is unsafe under CUDA autocast, and torch refuses it; use binary_cross_entropy_with_logits")
    elif target not in _NARROW:
        return None
    return map_leaves(
        lambda each: cast(each, dtype) if _eligible(each) and each.dtype != dtype else each, (args, kwargs)
    )
