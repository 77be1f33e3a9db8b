"""The functions that users call."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from shapetrace.capture.options import Options
from shapetrace.capture.process.table import no_garbage_collection
from shapetrace.capture.tracer import MAX_NODES, ShapeTracer
from shapetrace.explore.branches import OnePoint, explored
from shapetrace.explore.path import Path
from shapetrace.explore.paths import Paths
from shapetrace.explore.retracer import Retracer
from shapetrace.meta import TraceError
from shapetrace.meta.gpus import Gpu, find_gpu
from shapetrace.meta.registry import Rule, add_rules
from shapetrace.meta.users import patchable, users_rules
from shapetrace.planning import handover
from shapetrace.planning.examples import trace_with_data
from shapetrace.planning.recipe import Recipe
from shapetrace.planning.sharding import Parallelize, check_mesh
from shapetrace.record.axes import with_axes
from shapetrace.record.recording import Recording
from shapetrace.record.specs import SpecError
from shapetrace.result import Trace, loaded, over

_Rule = TypeVar("_Rule", bound=Callable[..., Any])
_Formula = Callable[..., Any] | int | None


def trace(
    model: Callable[..., Any],
    inputs: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: bool = False,
    loss: Callable[[Any], torch.Tensor] | None = None,
    optimizer: Callable[..., torch.optim.Optimizer] | None = None,
    device: str | torch.device | None = None,
    autocast: torch.dtype | None = None,
    leaves: Iterable[type[nn.Module] | str] | None = None,
    patches: Mapping[Any, Rule | Callable[..., Any]] | None = None,
    assume: Mapping[str, Any] | None = None,
    max_nodes: int = MAX_NODES,
    tracer: type[ShapeTracer] | ShapeTracer | None = None,
    gpu: str | Gpu | None = None,
    axes: str | Sequence[str] | None = None,
    accumulate: int = 1,
    mesh: Mapping[str, int] | None = None,
    parallelize: Parallelize | None = None,
    compile: bool | None = None,
    explore: bool = False,
) -> Trace:
    """Run a model on tensors without data, and return its graph with every shape as a formula.

    >>> t = trace(resnet50, spec("batch 3 h=224 w=224"))
    >>> t.at(batch=8, h=640, w=480).outputs
    [float32[8, 1000]]

    Args:
        model: An ``nn.Module`` or any callable, with real or meta weights. It is the same afterwards. A function may
            be a whole training step, with ``backward()`` and optimizers of its own.
        inputs: A plain tuple is positional arguments, a mapping is keyword arguments, anything else is one argument.
            Tensors and specs may sit at any depth. A plain tensor has fixed sizes. By default they come from the
            model's jaxtyping annotations, or from what its first layers demand, and are listed as an assumption.
        kwargs: Keyword arguments beside positional ``inputs``.
        backward: Also trace the backward pass. Without it, costs are those of inference.
        loss: A function from the model's output to the tensor that backward starts from. The default takes the
            output's ``loss``, or else its first tensor that needs a gradient.
        optimizer: A ``torch.optim`` class, or a ``functools.partial`` of one, whose state counts toward the peak.
        device: Whose behaviour to describe, "cpu" or "cuda". No GPU is needed. By default where the tensors live.
        autocast: Trace as if under ``torch.autocast(device, dtype)``.
        leaves: Module classes or paths that stay single ``call_module`` nodes.
        patches: Shape rules by target, as for ``patch`` but for this trace only. A ``meta.Rule`` also states a cost.
        assume: Answers for values that cannot be known, by a glob over module paths or by "file.py:function".
        max_nodes: The size of graph at which a runaway loop is stopped.
        tracer: A subclass of ``ShapeTracer`` to trace with, or an instance of one.
        gpu: The card to describe, by name ("H100", "RTX 4090") or as a ``Gpu``. It implies ``device="cuda"``.
        axes: Names for the leading axes of every plain tensor in the inputs, such as "batch seq". The tensors serve
            as example data.
        accumulate: With ``backward=True``, the number of forward and backward passes for each optimizer step.
        mesh: The number of GPUs along each axis, such as ``{"fsdp": 8, "tp": 8}``. The trace describes the first GPU.
        parallelize: A function that spreads the model over the mesh. It gets a weightless copy and a ``DeviceMesh``,
            and changes the copy or returns a wrapper. By default ``shard()``.
        compile: True gives the cost of the whole model under ``torch.compile``, and False its eager cost. By default,
            only the parts that you have compiled count as compiled.
        explore: Also trace the other side of each branch on a size, up to a limit. ``at`` and ``legal`` then trace
            again at sizes that no path covers, as ``largest`` always does.
    """
    if not backward and (loss is not None or optimizer is not None):
        raise SpecError(f"{'loss' if loss is not None else 'optimizer'}= needs backward=True")
    if type(accumulate) is not int or accumulate < 1:
        raise SpecError(f"accumulate must be a whole number of at least 1, got {accumulate!r}")
    if accumulate > 1 and not backward:
        raise SpecError("accumulate= needs backward=True")
    if optimizer is not None and not callable(optimizer):
        raise SpecError(f"optimizer must be a class such as torch.optim.AdamW, got {type(optimizer).__name__}")
    if loss is not None and not callable(loss):
        raise SpecError(f"loss must be a function of the model's output, got {type(loss).__name__}")
    if compile is not None and type(compile) is not bool:
        raise SpecError(f"compile must be True or False, got {compile!r}")
    tracer = _tracer(tracer, leaves=leaves, patches=patches, assume=assume, max_nodes=max_nodes)
    options = Options(
        backward, loss, device, autocast, _card(gpu), optimizer, accumulate, *check_mesh(mesh, parallelize), compile
    )
    guessed = None
    if type(inputs) is tuple and not inputs:
        from shapetrace.planning.guess import guess_inputs

        forward = Options(device=device, autocast=autocast, gpu=options.gpu)
        inputs, kwargs, guessed = guess_inputs(model, kwargs, partial(tracer._record, model, options=forward))
    model, inputs = handover.finish(model, inputs, options, trace)
    if axes is not None:
        inputs, kwargs = with_axes((inputs, kwargs), axes)
    try:
        recording, program = tracer._record(model, inputs, kwargs, options)
    except TraceError as error:
        if isinstance(error.partial, Recording):
            error.partial = Trace(error.partial)
        error.details += [f"note: no inputs were given, so {guessed}"] if guessed else []
        raise
    recording.assumptions[:0] = [guessed] if guessed else []
    if any(each.basis == "invented" for each in recording.assumptions):
        program.with_data = partial(trace_with_data, tracer._record, model, inputs, kwargs, options)
    first, limit = Path(recording, program), tracer._policy.max_nodes  # noqa: SLF001
    paths = Paths([first])
    if explore or first.has_other_sides:
        retracer = Retracer(tracer._record, model, inputs, kwargs, options, first, limit)
        if explore:
            return over(explored(first, retracer, explore if isinstance(explore, OnePoint) else None))
        paths.wider = Paths([first], None, retracer)
    return over(paths)


def trace_script(
    path: str | os.PathLike[str], args: Sequence[object] = (), *, gpu: str | Gpu | None = None, ranks: int = 1
) -> Trace:
    """Run an unmodified training script in a child process until its steps repeat, and return one step's trace.

    >>> t = trace_script("examples/train.py", ["--batch-size", 32], gpu="H100")  # doctest: +SKIP
    >>> t.largest("batch")  # doctest: +SKIP

    The script's files stay as they are. The result is a trace as ``load`` gives one, without the model itself.

    Args:
        path: The script.
        args: Its command-line arguments, as a list.
        gpu: The card that the script finds, by name ("H100") or as a ``Gpu``. By default it finds none.
        ranks: The number of processes in the job. With more than 1, the script runs as rank 0, as under ``torchrun``.
    """
    from shapetrace.script import launch

    if isinstance(args, (str, bytes)):
        raise SpecError(f"args must be a list of arguments, as in {str(args).split()!r}")
    if type(ranks) is not int or not 0 < ranks < 10**6:
        raise SpecError(f"ranks must be a whole number from 1 to 999999, got {ranks!r}")
    if not launch.is_allowed():
        raise TraceError(f"{launch.NO_FENCE} To run the script all the same, set {launch.CONSENT}=1")
    return launch.run_script(os.path.expanduser(path), list(map(str, args)), _card(gpu), ranks)


def job(
    model: str | nn.Module,
    *,
    quantize: str | None = None,
    lora: int | str | None = None,
    checkpoint: bool = False,
    decode: bool = False,
    dtype: str | torch.dtype | None = None,
    backward: bool = False,
    loss: str | None = None,
) -> tuple[nn.Module, Any]:
    """Build a model and its inputs for ``trace``, as the command does from the options of the same names.

    >>> model, inputs = job("timm:test_vit", checkpoint=True, dtype="bf16")
    >>> trace(model, inputs, backward=True).inputs
    [bfloat16[batch, 3, 160, 160]]

    Args:
        model: "hf:NAME_OR_FOLDER" or "timm:NAME", which are built without weights, or a module, which is copied. For a
            module of neither library the inputs are ``()``, so give ``trace`` your own.
        quantize: "nf4" or "int8", for bitsandbytes' layers in place of the linear ones.
        lora: The rank of PEFT's adapters, which alone are trained. Layers may follow, as in "16:all-linear".
        checkpoint: Recompute each block in the backward pass.
        decode: Make the inputs of one step of generation, on a cache of ``past`` tokens.
        dtype: The dtype of the weights, such as ``torch.bfloat16`` or "bf16". By default the config's or the module's.
        backward: Return the model in training mode, with labels among its inputs. ``lora`` and ``checkpoint`` imply
            it, and ``trace(..., backward=True)`` does the same to a job that lacks it.
        loss: "plain" for transformers' own, which makes all logits at once, or "chunked" for TRL's. It implies
            ``backward``.
    """
    recipe = Recipe.from_arguments(
        dtype=dtype, quantize=quantize, lora=lora, checkpoint=checkpoint, decode=decode, backward=backward, loss=loss
    )
    return handover.start(model, recipe, trace)


def _card(gpu: str | Gpu | None) -> Gpu | None:
    try:
        return None if gpu is None else find_gpu(gpu)
    except ValueError as error:
        raise SpecError(str(error)) from None


def _tracer(tracer: type[ShapeTracer] | ShapeTracer | None, **arguments: Any) -> ShapeTracer:
    """Only the arguments that were given are passed on, as a subclass need not take them all."""
    given = {name: value for name, value in arguments.items() if value is not None and value is not MAX_NODES}
    if isinstance(tracer, ShapeTracer):
        if given:
            raise SpecError(f"tracer= is an instance, so give {next(iter(given))}= to its constructor")
        return tracer
    if tracer is not None and not (isinstance(tracer, type) and issubclass(tracer, ShapeTracer)):
        raise SpecError(f"tracer must be a subclass of ShapeTracer, or an instance of one, got {tracer!r}")
    return (tracer or ShapeTracer)(**given)


def patch(
    *targets: Any,
    flops: _Formula = None,
    backward_flops: _Formula = None,
    saves: _Formula = None,
    scratch: _Formula = None,
    backward_scratch: _Formula = None,
    override: bool = False,
) -> Callable[[_Rule], _Rule]:
    """Register a rule that gives a call's results from its arguments' metadata, and optionally its cost.

    >>> def project(x, width):
    ...     raise NotImplementedError("this needs a GPU")
    >>> @patch(project, flops=lambda x, width: 2 * x.numel() * width)
    ... def project_rule(x, width):
    ...     return TensorMeta((*x.shape[:-1], width), x.dtype)
    >>> t = trace(lambda x: project(x, 4), spec("batch 8"))
    >>> t.outputs, t.cost.flops
    ([float32[batch, 4]], 64*batch)

    The rule takes the call's arguments with a ``TensorMeta`` for each tensor, and may take a module first. Its sizes
    behave as ints do, and its ``if`` and ``assert`` leave guards. Each formula for a cost takes the same arguments,
    and also the rule's result if it has a keyword-only parameter ``result``.

    Args:
        targets: Python functions or methods, module classes, ``autograd.Function``s, torch functions, Tensor methods,
            ATen overloads, custom ops or Triton kernels.
        flops: Gives the FLOPs of one call.
        backward_flops: Gives those of its backward pass. By default twice as many.
        saves: Gives the tensors that it saves for backward: arguments, results, or new ``TensorMeta``s.
        scratch: Gives the memory that it holds only while it runs, as ``TensorMeta``s or as bytes.
        backward_scratch: Gives the same for its backward pass. By default ``scratch``.
        override: Replace the rule that a target has already.
    """
    if not targets:
        raise TypeError("patch needs at least one target, as in @patch(torch.ops.mylib.my_op)")
    targets = tuple(map(patchable, targets))
    costs: dict[str, Any] = {"flops": flops, "saves": saves, "scratch": scratch}
    costs |= {"backward_flops": backward_flops, "backward_scratch": backward_scratch}

    def decorate(shapes: _Rule) -> _Rule:
        given = Rule(shapes, **costs)
        add_rules({key: rule for target in targets for key, rule in users_rules(target, given).items()}, override)
        return shapes

    return decorate


def load(path: str | os.PathLike[str]) -> Trace:
    """Read a trace that ``to_json`` saved. Nothing that the file names is imported or run.

    >>> t.to_json("resnet50.json")
    >>> load("resnet50.json").at(batch=8, h=224, w=224).cost.flops
    65426948096
    """
    from shapetrace.views.dump.load import read_paths

    with no_garbage_collection.applied():
        return loaded(*read_paths(path))
