"""What an optimizer keeps and what its step borrows, found by running it on tiny copies of the parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from math import prod
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shapetrace.meta import TensorMeta, TraceError


class Footprint(NamedTuple):
    state: list[tuple[str, TensorMeta]]  # such as "head.weight.exp_avg"
    temporaries: list[TensorMeta]  # alive at the height of a step


class _Scale:
    """Tiny sizes that stand for the real ones, in the same order."""

    def __init__(self, shapes: list[tuple[int, ...]]) -> None:
        sizes = sorted({size for shape in shapes for size in shape if size > 1})
        self._tiny = {size: index for index, size in enumerate(sizes, 2)}
        self._real = dict(enumerate(sizes, 2))
        self._flat = {prod(self.tiny(shape)): prod(shape) for shape in shapes}

    def tiny(self, shape: tuple[int, ...]) -> list[int]:
        return [self._tiny.get(size, size) for size in shape]

    def real(self, tensor: torch.Tensor) -> TensorMeta:
        return TensorMeta([self._real.get(size) or self._flat.get(size, size) for size in tensor.shape], tensor.dtype)


class _Watch(TorchDispatchMode):
    """Follows the storages that ops make, and keeps those alive at the moment when they are largest."""

    def __init__(self, scale: _Scale) -> None:
        super().__init__()
        self.scale = scale
        self.alive: dict[StorageWeakRef, tuple[int, TensorMeta]] = {}
        self.most = 0
        self.at_most: dict[StorageWeakRef, tuple[int, TensorMeta]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        draws = torch.Tag.nondeterministic_seeded in func.tags
        with torch.random.fork_rng(devices=[]) if draws else nullcontext():
            result = func(*args, **(kwargs or {}))
        if any(returned.alias_info for returned in func._schema.returns):
            return result
        made = [tensor for tensor in tree_leaves(result) if isinstance(tensor, torch.Tensor) and tensor.ndim]
        if made:
            self.alive = {storage: entry for storage, entry in self.alive.items() if not storage.expired()}
            for tensor in made:
                meta = self.scale.real(tensor)
                self.alive[StorageWeakRef(tensor.untyped_storage())] = int(meta.numel()) * meta.dtype.itemsize, meta
            level = sum(nbytes for nbytes, _ in self.alive.values())
            if level > self.most:
                self.most, self.at_most = level, dict(self.alive)
        return result


def footprint(make: Callable[..., Any], parameters: Mapping[str, TensorMeta], device: str) -> Footprint:
    """For the optimizer that `make(parameters)` gives, from its second step on, when all its state exists."""
    if not parameters:
        return Footprint([], [])
    shapes = [tuple(map(int, meta.shape)) for meta in parameters.values()]
    scale = _Scale(shapes)
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            tiny = {}
            for (name, meta), shape in zip(parameters.items(), shapes):
                tiny[name] = torch.nn.Parameter(torch.ones(scale.tiny(shape), dtype=meta.dtype))
                tiny[name].grad = torch.ones_like(tiny[name])
            optimizer = make(list(tiny.values()))
            for group in optimizer.param_groups:
                if device == "cuda" and group.get("foreach", False) is None and not group.get("fused"):
                    group["foreach"] = True  # torch's default on CUDA, which updates all parameters at once
            for _ in range(2):
                with _Watch(scale) as watch:
                    optimizer.step()
    except Exception as error:
        name = getattr(getattr(make, "func", make), "__name__", "the optimizer")
        raise TraceError(f"cannot tell the state of {name}: a step on tiny parameters failed: {error}") from error
    state = []
    for name, parameter in tiny.items():
        for key, value in optimizer.state.get(parameter, {}).items():
            for tensor in tree_leaves(value):
                # Step counters stay on the CPU.
                if isinstance(tensor, torch.Tensor) and (device == "cpu" or tensor.ndim >= min(parameter.ndim, 1)):
                    state.append((f"{name}.{key}", scale.real(tensor)))
    return Footprint(state, [meta for _, meta in watch.at_most.values()])
