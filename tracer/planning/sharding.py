"""Spread a model over a mesh in the usual ways, with PyTorch's own functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from shapetrace.libraries.bitsandbytes import store_as_floats
from shapetrace.libraries.transformers.tensor_parallel import NO_EXPERT_PARALLELISM, apply_tp_plan
from shapetrace.meta.notes import note
from shapetrace.planning.blocks import repeated_blocks
from shapetrace.record.specs import SpecError

Parallelize = Callable[[nn.Module, Any], "nn.Module | None"]

_MIXED = "_shapetrace_mixed_precision"  # an attribute of the model
_AXES = ("ddp", "fsdp", "tp")
_NOT_TRACED = {
    **dict.fromkeys(("pp", "pipe", "pipeline"), "pipeline parallelism is not traced: trace one stage as a model"),
    **dict.fromkeys(("ep", "expert", "experts"), NO_EXPERT_PARALLELISM),
}


def shard(
    *,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    reshard_after_forward: bool | int | None = None,
) -> Parallelize:
    """Return the default ``parallelize=`` of ``trace``, with options for FSDP.

    >>> mixed = shard(param_dtype=torch.bfloat16)
    >>> trace(nn.Linear(8, 4), spec("batch 8"), backward=True, mesh={"fsdp": 2}, parallelize=mixed).outputs
    [bfloat16[batch, 4]]

    It reads the mesh's axes by name. On ``tp`` it applies the model's own tensor-parallel plan. On ``fsdp`` it calls
    ``fully_shard`` on each repeated block and on the root. On ``ddp`` it replicates; with ``fsdp`` that is hybrid
    sharding.

    Args:
        param_dtype: The dtype in which weights are gathered and used, as in torch's ``MixedPrecisionPolicy``.
        reduce_dtype: The dtype in which gradients are reduced, likewise.
        reshard_after_forward: Whether a block's gathered weights are freed until backward, as in ``fully_shard``.
    """
    for name, dtype in (("param_dtype", param_dtype), ("reduce_dtype", reduce_dtype)):
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise SpecError(f"{name} must be a torch.dtype such as torch.bfloat16, got {dtype!r}")
    return partial(_shard, dtypes=(param_dtype, reduce_dtype), reshard=reshard_after_forward)


def use_mixed_precision(model: nn.Module, dtype: torch.dtype) -> None:
    """Make the default FSDP treat this model as accelerate does: float32 shards, gathered and reduced in ``dtype``."""
    vars(model)[_MIXED] = dtype


def check_mesh(mesh: Any, parallelize: Any) -> tuple[dict[str, int] | None, Parallelize | None]:
    """Check these two arguments of ``trace``, and return them with the default filled in."""
    if mesh is None:
        if parallelize is not None:
            raise SpecError('parallelize= needs the sizes of a mesh, as in mesh={"fsdp": 8}')
        return None, None
    if not isinstance(mesh, Mapping) or not mesh:
        raise SpecError(f'mesh= maps the names of axes to their sizes, as in {{"fsdp": 8, "tp": 4}}, got {mesh!r}')
    for name, size in mesh.items():
        if not isinstance(name, str) or type(size) is not int or size < 1:
            raise SpecError(f"a mesh's axis has a name and a whole size of at least 1, got {name!r}: {size!r}")
        if name.lower() in _NOT_TRACED:
            raise SpecError(f"the mesh has an axis {name!r}, and {_NOT_TRACED[name.lower()]}")
    if parallelize is not None and not callable(parallelize):
        raise SpecError(f"parallelize must be a function of the model and the mesh, got {type(parallelize).__name__}")
    if not torch.distributed.is_available():
        raise SpecError("mesh= needs a build of torch with torch.distributed")
    if not is_default(parallelize):
        return dict(mesh), parallelize
    if len(lowered := {name.lower(): size for name, size in mesh.items()}) < len(mesh):
        raise SpecError(f"the mesh names an axis twice: {', '.join(mesh)}")
    mesh = lowered
    if unknown := [name for name in mesh if name not in _AXES]:
        raise SpecError(
            f"the mesh has an axis {unknown[0]!r}, and the known ones are {', '.join(_AXES)}; "
            "to use another, give parallelize= a function of the model and the mesh"
        )
    return {name: mesh[name] for name in _AXES if name in mesh}, parallelize or shard()


def is_default(parallelize: Parallelize | None) -> bool:
    """Whether a ``parallelize=`` argument is absent or comes from ``shard``."""
    return parallelize is None or getattr(parallelize, "func", None) is _shard


def _shard(model: nn.Module, mesh: Any, dtypes: tuple[Any, Any], reshard: Any) -> nn.Module:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    names = mesh.mesh_dim_names
    if (mixed := vars(model).get(_MIXED)) and not any(dtypes):
        dtypes = mixed, mixed
        _upcast(model)
    if "tp" in names and mesh["tp"].size() > 1:
        apply_tp_plan(model, mesh["tp"])
    if "fsdp" in names:
        store_as_floats(model, dtypes[0])
        data = mesh[tuple(name for name in names if name != "tp")]
        options: dict[str, Any] = {"mp_policy": MixedPrecisionPolicy(*dtypes)} | (
            {} if reshard is None else {"reshard_after_forward": reshard}
        )
        for part in (*_fsdp_units(model), model):
            fully_shard(part, mesh=data, **options)
    elif dtypes != (None, None) or reshard is not None:
        raise SpecError("the options of shard() are FSDP's, and the mesh has no axis 'fsdp'")
    elif "ddp" in names and any(weight.requires_grad for weight in model.parameters()):
        return nn.parallel.DistributedDataParallel(model, process_group=mesh["ddp"].get_group())
    return model


def _upcast(model: nn.Module) -> None:
    """Replace each weight that trains by a float32 one. Tied weights stay tied."""
    cast = {id(weight): nn.Parameter(weight.detach().float()) for weight in model.parameters() if weight.requires_grad}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, cast.get(id(weight), weight))
    note("The shards that train are float32, as accelerate keeps them under mixed precision; a given dtype is kept.")


def _fsdp_units(model: nn.Module) -> list[nn.Module]:
    """Return the repeated blocks, but for those with a tied weight, which FSDP must leave to the root."""
    blocks = repeated_blocks(model)
    owner = {module: block for block in blocks for module in block.modules()}
    holders: dict[int, set[nn.Module]] = {}
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            holders.setdefault(id(weight), set()).add(owner.get(module, model))
    tied = {block for each in holders.values() if len(each) > 1 for block in each}
    return [block for block in blocks if block not in tied]
