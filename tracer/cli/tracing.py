"""Trace the model, or load a saved trace, as the command's options say."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from shapetrace import Trace, load, trace
from shapetrace.advice.answers import Traced, settings_of
from shapetrace.advice.search import Options, Search, asking, flags_of
from shapetrace.analysis.fitting import budget_of
from shapetrace.capture.tracer import MAX_NODES
from shapetrace.cli import collector
from shapetrace.cli.arguments import Optimizer
from shapetrace.cli.errors import UsageError
from shapetrace.cli.models import JOB_OPTIONS, load_model, model_and_inputs, read_recipe
from shapetrace.explore.branches import OnePoint
from shapetrace.libraries.support import silence_kernel_warnings
from shapetrace.meta.gpus import Gpu, find_gpu
from shapetrace.planning.jobs import LIBRARIES, Job
from shapetrace.planning.optimizers import find_optimizer
from shapetrace.planning.recipe import dtype_named

_TRACING = (
    *("input", "arg", "backward", "optimizer", "train", "eval", "device", "autocast", "dtype", "meta", "leaf"),
    *("assume", "max_nodes", "validate", "report", "gpu", "accumulate", "compile"),
    *JOB_OPTIONS,
)


def is_saved(model: str) -> bool:
    if model.startswith(LIBRARIES):
        return False
    return model.lower().endswith(".json") or (
        os.path.exists(model) and not model.endswith(".py") and not os.path.isdir(model)
    )


def card(options: argparse.Namespace) -> Gpu | None:
    try:
        return find_gpu(options.gpu, advice=". Describe another as in 16GiB,8.9") if options.gpu else None
    except ValueError as error:
        raise UsageError(f"--gpu: {error}") from error


def loaded(options: argparse.Namespace) -> Trace:
    for option in _TRACING:
        if getattr(options, option):
            raise UsageError(
                f"--{option.replace('_', '-')} needs the model itself, and {options.model} is a saved trace"
            )
    return load(options.model)


class Tracing:
    """Builds MODEL once, and traces it with the command's options or with more."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        silence_kernel_warnings()
        if options.optimizer:
            find_optimizer(*options.optimizer)  # mistakes show before the slow part
        dtype_named(options.autocast)
        self.gpu = card(options)
        self._recipe = read_recipe(options)
        self._model, self._inputs = load_model(options, self._recipe.dtype)

    def traced(self, changes: Options) -> Traced:
        options = argparse.Namespace(**vars(self._options) | changes)
        if "optimizer" in changes:
            options.optimizer = Optimizer(changes["optimizer"], {})
        recipe = read_recipe(options)
        model, inputs, kwargs = model_and_inputs(options, recipe, self.gpu, self._model, self._inputs)
        job = model if isinstance(model, Job) else None
        run: Callable[..., Trace] = partial(
            trace,
            job.model if job else model,
            backward=recipe.backward,
            optimizer=options.optimizer and find_optimizer(*options.optimizer),
            device=options.device,
            autocast=dtype_named(options.autocast),
            leaves=options.leaf,
            assume=dict(options.assume or ()),
            max_nodes=options.max_nodes or MAX_NODES,
            gpu=self.gpu,
            mesh=options.mesh,
            accumulate=options.accumulate or 1,
            compile=options.compile or None,
        )
        collector.resume()  # the libraries of the job are imported by now
        step = run(inputs, kwargs, explore=_exploring(options))
        if job is None:
            return Traced(step)
        asks_what_fits = self.gpu is not None or options.fit is not None
        prefill = None
        if job.prompt and asks_what_fits:
            job = replace(job, prompt=job.prompt | dict(options.arg or ()))
            prefill = run((), job.prompt, explore=OnePoint(None))
        return Traced(step, prefill, job.format, settings_of(job, recipe, kwargs))

    def search(
        self, say: Callable[[str], None], sizes: dict[str, int], name: str | None, memory: str | None
    ) -> Search | None:
        """Return a search over the options that were not given, if MODEL is a module."""
        if not isinstance(self._model, Job):
            return None
        given = {key: value for key in (*JOB_OPTIONS, "dtype") if (value := getattr(self._options, key))}
        if optimizer := self._options.optimizer:
            given["optimizer"] = optimizer.name + " fused" * bool(optimizer.keywords.get("fused"))

        def trace_with(changes: Options) -> Traced:
            say(f"tracing {flags_of(changes)}")
            return self.traced(changes)

        ask = asking(sizes, name, memory)
        return Search(self._model, given, self._recipe.backward, budget_of(memory, self.gpu), trace_with, ask)


def _exploring(options: argparse.Namespace) -> Any:
    """Choose ``explore=``. Each path costs a whole trace, and an answer at one point needs few of them."""
    if options.explore or options.html:
        return True
    if options.fit is not None and not options.json:
        return OnePoint(None)
    return OnePoint(dict(options.at)) if options.at or options.fit is not None else False
