"""Recognize calls that are a single kernel with no temporary tensor.

Their rule gives their whole cost, so they need not be lowered to ATen.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from shapetrace.meta import CPU, TensorMeta, metas_in
from shapetrace.patches.support.layout import is_contiguous
from shapetrace.patches.support.spellings import spellings
from shapetrace.record.recording import Call

_ELEMENTWISE = "add sub mul div neg sqrt rsqrt exp sin cos tanh sigmoid relu lerp addcmul addcdiv"
_OPERATORS = " ".join(f"__{prefix}{name}__" for name in ("add", "sub", "mul", "truediv") for prefix in ("", "i"))
ONE_KERNEL = frozenset(
    [
        *spellings(f"{_ELEMENTWISE} {_ELEMENTWISE.replace(' ', '_ ')}_ {_OPERATORS} __radd__ __rmul__ __neg__"),
        *spellings("cat clone contiguous float zeros_like zero_ copy_"),
        *(F.relu, F.silu, F.gelu),
    ]
)
# Given a dtype, some of these copy their input first.
_UNCAST = frozenset([*spellings("mean sum all any pow __pow__ eq __eq__ gather roll softmax"), F.softmax])
_RESHAPES = frozenset(spellings("view reshape flatten unflatten to"))  # each is a view, or one copy
_VIEWS = frozenset(
    [*spellings("permute transpose t squeeze unsqueeze expand __getitem__ split chunk unbind detach"), F.dropout]
)
_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)


def kernel_of(call: Call, made: int) -> Call | None:
    """Return the kernel call that has this call's FLOPs, or None if it must be lowered.

    ``made`` is the number of storages that it allocated.
    """
    target, args = call.target, call.args
    if call.rule.way != "patch" or any(call.modes[1:]) or any(each.is_lazy for each in metas_in(args)):
        return None
    if target in ONE_KERNEL or target in _RESHAPES or target is torch.arange:
        return call
    if target in _UNCAST and torch.dtype not in map(type, (*args, *call.kwargs.values())):
        return call
    if target in _VIEWS and not made and _tensors(call) == 1 and not call.kwargs.get("inplace"):
        return call
    if target is F.batch_norm and call.kwargs.get("training") is False and args[0].device is CPU:
        return call  # its statistics are empty
    if target is F.embedding and call.kwargs.get("max_norm") is None:
        return call
    if target in _CONVOLUTIONS and len(args) == 7 and args[0].ndim == args[1].ndim and not isinstance(args[4], str):
        runs_down = args[0].dtype.is_complex or args[0].device is not CPU  # on CUDA the kernel has scratch memory
        return None if runs_down else _as(call, torch.ops.aten.convolution.default, (*args[:6], False))
    if target is torch.addmm and len(args) == 3:
        return _as(call, torch.ops.aten.addmm.default, args)
    if target is F.linear and len(args) > 1 and args[1].ndim == 2 and args[0].ndim in (2, 3) and is_contiguous(args[0]):
        return _as(call, torch.ops.aten.mm.default, (args[0], TensorMeta(args[1].shape[::-1], args[1].dtype)))
    return None


def _tensors(call: Call) -> int:
    return sum(1 for _ in metas_in((call.args, call.kwargs)))


def _as(call: Call, op: Any, args: tuple[Any, ...]) -> Call:
    return Call(op, args, {}, call.result, call.rule, call.modes)
