"""Tensor subclasses that wrap other tensors, as quantized weights and ``DTensor`` do."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch


def _is_wrapper_class(cls: Any) -> bool:
    return hasattr(cls, "__tensor_flatten__") and cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


is_wrapper_class: Callable[[Any], bool] = lru_cache(maxsize=256)(_is_wrapper_class)


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def parts_of(wrapper: Any) -> dict[str, torch.Tensor]:
    names = wrapper.__tensor_flatten__()[0]
    return {name: part for name in names if isinstance(part := getattr(wrapper, name), torch.Tensor)}


def innermost(tensor: torch.Tensor) -> torch.Tensor:
    """The first plain tensor inside."""
    while is_wrapper_class(type(tensor)):
        wrapper: Any = tensor
        for name in wrapper.__tensor_flatten__()[0]:
            if isinstance(tensor := getattr(wrapper, name), torch.Tensor):
                break
    return tensor


class Shell:
    """A wrapper taken apart, with ``change(part)`` kept for each tensor in it."""

    def __init__(self, wrapper: Any, change: Callable[[torch.Tensor], Any]) -> None:
        names, self._context = wrapper.__tensor_flatten__()
        self._class, self._shape, self._stride = type(wrapper), wrapper.shape, wrapper.stride()
        self._others = {name: getattr(wrapper, name) for name in names}
        self._parts = {name: change(self._others.pop(name)) for name in parts_of(wrapper)}

    def filled(self, change: Callable[[Any], torch.Tensor]) -> torch.Tensor:
        inner = {**{name: change(part) for name, part in self._parts.items()}, **self._others}
        return self._class.__tensor_unflatten__(inner, self._context, self._shape, self._stride)


def constructor_on_meta(applies: Callable[[], Any]) -> tuple[Any, str, Any]:
    """The owner and the name of the constructor of wrappers, and a replacement that puts ``meta`` for ``cuda``."""
    # ``applies()`` gives None, or in a thread that traces, the function that is told each wrapper's class.
    real = torch.Tensor._make_wrapper_subclass

    def make(*args: Any, **kwargs: Any) -> Any:
        if (notice := applies()) is not None:
            notice(args[0])
            if torch.device(kwargs.get("device") or "cpu").type == "cuda":
                kwargs["device"] = "meta"
        return real(*args, **kwargs)

    return torch.Tensor, "_make_wrapper_subclass", staticmethod(make)
