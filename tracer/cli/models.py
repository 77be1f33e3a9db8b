"""Read MODEL and the options that describe its inputs."""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from shapetrace import TraceError, spec, trace
from shapetrace.cli import collector
from shapetrace.cli.arguments import Input, literal
from shapetrace.cli.errors import UsageError, explain
from shapetrace.libraries.transformers.models import silence_advice
from shapetrace.meta.gpus import Gpu
from shapetrace.meta.spelling import suggestion
from shapetrace.planning import jobs
from shapetrace.planning.recipe import Recipe, dtype_named
from shapetrace.record.annotations import hints_of
from shapetrace.record.specs import Spec, SpecError
from shapetrace.views.names import portable_file

JOB_OPTIONS = ("checkpoint", "lora", "quantize", "decode", "mesh", "loss")
_FORMS = "package.module:factory, file.py:factory, timm:NAME, hf:NAME_OR_FOLDER or a saved .json"
_FACTORY = re.compile(r"(?P<place>.+?):(?P<name>\w+(?:\.\w+)*)(?P<call>\(.*\))?", re.DOTALL)


def read_recipe(options: argparse.Namespace) -> Recipe:
    """Return the recipe that the options ask for, or refuse those that exclude each other."""
    if options.decode:
        for name in ("optimizer", "accumulate", "checkpoint", "loss", "backward", "train", "input"):
            if getattr(options, name):
                raise UsageError(f"--decode is a step of inference on inputs of its own, and excludes --{name}")
        if not options.model.startswith("hf:"):
            raise UsageError("--decode needs a model of transformers, as in hf:NAME_OR_FOLDER")
    return Recipe.from_arguments(
        **{name: getattr(options, name) for name in ("dtype", "quantize", "lora", "checkpoint", "decode", "loss")},
        backward=bool(options.backward or options.optimizer or options.accumulate),
    )


def model_and_inputs(
    options: argparse.Namespace, recipe: Recipe, gpu: Gpu | None, model: Any, inputs: Any
) -> tuple[Any, Any, dict[str, Any]]:
    """Prepare what ``load_model`` gave. Return it, and the ``inputs`` and ``kwargs`` to trace it with."""
    given: list[Input] = options.input or []
    dtype, callee = recipe.dtype, model
    kwargs: dict[str, Any] = {}
    if isinstance(model, jobs.Job):
        place = jobs.Place(options.device, gpu, dtype_named(options.autocast), options.mesh)
        model = job = jobs.placed(recipe, jobs.apply(recipe, model), place, trace)
        callee, dtype = job.model, job.dtype
        if options.train or options.eval:
            callee.train(options.train)
        if given and type(job.inputs) is dict:
            given = _completed(given, job.inputs)
            kwargs = {name: value for name, value in job.inputs.items() if type(value) is not Spec}
        inputs = job.inputs or inputs
    elif asked := [name for name in JOB_OPTIONS if getattr(options, name)]:
        raise UsageError(f"--{asked[0]} changes an nn.Module, and {options.model} is a {type(model).__name__}")
    if given:
        inputs, named = _specs(given, dtype)
        kwargs |= named
    elif isinstance(inputs, Mapping):
        inputs, kwargs = (), dict(inputs)
    kwargs |= dict(options.arg or ())
    return model, inputs, kwargs


def load_model(options: argparse.Namespace, dtype: torch.dtype | None) -> tuple[Any, Any]:
    """Return MODEL, as a ``Job`` if it is a module, and the inputs that its factory returned."""
    _specs(options.input or [], dtype)  # a mistake in them shows before a slow build
    try:
        if options.model.startswith("hf:"):
            silence_advice()
        if options.model.startswith(jobs.LIBRARIES):
            return jobs.from_name(options.model, dtype), ()
        model, inputs = _from_factory(options.model, options.meta, bool(options.input))
        if not isinstance(model, torch.nn.Module):
            return model, inputs
        job = jobs.from_module(model, dtype)
        return jobs.with_usual_inputs(job) if _is_empty(inputs) and not options.input else job, inputs
    except (UsageError, SpecError, BrokenPipeError):
        raise
    except Exception as error:
        raise UsageError(f"could not build {options.model}\n{explain(error)}") from error


def _is_empty(inputs: Any) -> bool:
    return type(inputs) is tuple and not inputs


def _completed(given: list[Input], chosen: dict[str, Any]) -> list[Input]:
    """Give the user's inputs the name and the dtype of the chosen ones that they replace, where they have none."""
    dtypes = {name: str(value.dtype) for name, value in chosen.items() if type(value) is Spec}
    if dtypes and sum(item.name is None for item in given) == 1:
        given = [item._replace(name=item.name or next(iter(dtypes))) for item in given]
    return [item._replace(dtype=item.dtype or dtypes.get(item.name or "")) for item in given]


def _specs(given: list[Input], dtype: torch.dtype | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional = []
    named: dict[str, Any] = {}
    for item in given:
        try:
            made = spec(item.axes, dtype_named(item.dtype) or dtype, values=item.values)  # type: ignore[arg-type]
        except (ValueError, TypeError, TraceError) as error:
            raise UsageError(f'--input: {error}\nWith a name and a dtype it reads "ids: int64[batch seq]".') from error
        if item.name is None:
            positional.append(made)
        elif named.setdefault(item.name, made) is not made:
            raise UsageError(f"--input gives {item.name} twice")
    return tuple(positional), named


def _takes_nothing(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True


def _from_factory(text: str, meta: bool, has_inputs: bool) -> tuple[Any, Any]:
    match = _FACTORY.fullmatch(text)
    if not match:
        if text.endswith(".py"):
            raise UsageError(f"name what to build, as in {text}:Net")
        if Path(text, "config.json").is_file():
            raise UsageError(f"write hf:{text} for a folder with a transformers config")
        raise UsageError(f"cannot read {text!r}: MODEL is {_FORMS}")
    args, kwargs = _literals(match["call"] or "()")
    with torch.device("meta") if meta else contextlib.nullcontext():
        found = functools.reduce(_attribute, match["name"].split("."), _import(match["place"]))
        if not callable(found):
            raise UsageError(f"{text} is of type {type(found).__name__}, and cannot be called")
        if isinstance(found, torch.nn.Module):
            if match["call"]:
                raise UsageError(f"{match['name']} is a built module, and takes no arguments here")
            return found, ()
        if not match["call"] and not _takes_nothing(found):
            if (has_inputs or hints_of(found)) and not isinstance(found, type):
                return found, ()  # a function of tensors, not a factory
            example = f"'{text}(...)'" + ("" if isinstance(found, type) else ", or trace it with --input")
            raise UsageError(f"{match['name']} needs arguments: give them as in {example}")
        made = found(*args, **kwargs)
    model, inputs = made if type(made) is tuple and len(made) == 2 else (made, ())
    if not callable(model):
        raise UsageError(f"{text} returned {type(made).__name__}; it must return a model, or (model, inputs)")
    return model, inputs


def _literals(call: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        tree = ast.parse(f"f{call}", mode="eval").body
        if isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name) and all(k.arg for k in tree.keywords):
            kwargs = {str(keyword.arg): literal(keyword.value) for keyword in tree.keywords}
            return [literal(argument) for argument in tree.args], kwargs
    except (SyntaxError, ValueError):
        pass
    raise UsageError(f"cannot read the arguments {call}: they must be Python literals, as in (64, bias=False)")


def _attribute(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        public = [key for key in dir(owner) if not key.startswith("_")]
        raise UsageError(
            f"{getattr(owner, '__name__', type(owner).__name__)} has no {name!r}{suggestion(name, public)}"
        )
    return getattr(owner, name)


def _import(place: str) -> ModuleType:
    collector.hand_back()
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if place.endswith(".py"):
        return _import_file(Path(place).expanduser())
    try:
        return importlib.import_module(place)
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"there is no module {place!r}; MODEL is {_FORMS}") from error


def _import_file(path: Path) -> ModuleType:
    """Import a file under the name that it has in its package, so that its relative and sibling imports work."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    path = path.absolute()
    inside = Path(portable_file(str(path)))
    sys.path.insert(0, str(path.parents[len(inside.parts) - 1]))
    sys.path.append(str(path.parent))
    name = ".".join([*inside.parts[:-1], path.stem.replace(".", "_")]).removesuffix(".__init__")
    if name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"  # a file such as random.py must not replace the module that is in use
    found = importlib.util.spec_from_file_location(name, path)
    assert found is not None and found.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    try:
        found.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
