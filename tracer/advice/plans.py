"""``plan``, and the table of recipes that it returns."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from torch import nn

from shapetrace.advice.answers import Traced
from shapetrace.advice.search import Options, Search, asking, flags_of
from shapetrace.analysis.fitting import budget_of
from shapetrace.api import trace
from shapetrace.dims.printing import sizes_text
from shapetrace.meta.gpus import Gpu, find_gpu, spelling_of
from shapetrace.planning import handover, jobs
from shapetrace.planning.optimizers import find_optimizer
from shapetrace.planning.recipe import Recipe
from shapetrace.record.specs import SpecError
from shapetrace.views.amounts import bytes_text
from shapetrace.views.terminal.text import Tidy, plain


@dataclass(frozen=True)
class Row:
    """A recipe that fits. ``batch`` is the largest on one GPU, and the other figures are of one step at that batch."""

    options: Options
    batch: int
    peak_bytes: int
    extra_flops: float
    sent_bytes: int
    command: str


class Plan(list[Row]):
    """The recipes that fit, best first. It prints as a table."""

    def __init__(self, search: Search, gpu: Gpu, gpus: int, command: str, sizes: Mapping[str, int], fit: str) -> None:
        """Run the search. A row's command is ``command``, its own options, the sizes and then ``fit``."""
        found = search.recipes(gpus)
        self._name, others = search.question[:2] if search.question else ("batch", sizes)
        at = ["--at", ",".join(f"{name}={size}" for name, size in others.items())] if others else []
        for options, answer, *work in found:
            line = " ".join(filter(None, (command, flags_of(options), *at, fit)))
            self.append(Row(options, answer.size, answer.peak_bytes or 0, *work, line))  # type: ignore[call-arg, arg-type]
        self._where = f"{f'{gpus} x ' * (gpus > 1)}{gpu.name}{f' at {sizes_text(others)}' * bool(others)}"
        self._notes = [f"Left out, as with {flags or 'no option'}: {why}." for why, flags in search.failures.items()]
        if search.dtype is torch.bfloat16 and gpu.capability < (8, 0):
            self._notes.append("This card has no attention kernel for bfloat16, so --dtype float16 may fit far more.")
        self._trains_all = search.trains_all

    def __rich__(self) -> RenderableType:
        notes = [plain(note, "yellow") for note in self._notes]
        if not self:
            advice = plain("Give smaller sizes, or more GPUs.")
            return Tidy(Group(plain(f"No recipe fits on {self._where}.", "bold red"), advice, *notes))
        table = Table(box=None, pad_edge=False, header_style="bold")
        table.add_column("", style="dim")
        table.add_column("Recipe")
        for name in (self._name.capitalize(), "Peak", "Extra FLOPs", "Sent"):
            table.add_column(plain(name), justify="right", no_wrap=True)
        for number, row in enumerate(self, 1):
            figures = str(row.batch), bytes_text(row.peak_bytes), f"{row.extra_flops:+.0%}", bytes_text(row.sent_bytes)
            table.add_row(str(number), plain(_in_words(row.options, self._trains_all)), *figures)
        return Tidy(Group(plain(f"Recipes that fit on {self._where}, best first", "bold"), Text(), table, *notes))

    def commands(self) -> list[Text]:
        """Return a line for each row, with its number as a comment, so that it can be pasted whole."""
        return [Text.assemble(plain(row.command), (f"  # {number}", "dim")) for number, row in enumerate(self, 1)]

    def __repr__(self) -> str:
        return "\n".join([repr(self.__rich__()).rstrip(), "", *map(str, self.commands())]).rstrip()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))  # IPython would show a list


def _in_words(options: Options, trains_all: bool) -> str:
    names = {"lora": "LoRA", "quantize": "{}", "checkpoint": "checkpoints", "loss": "{} loss"}
    words = ["all weights"] * (trains_all and "lora" not in options)
    words += [text.format(options[name]) for name, text in names.items() if name in options]
    words += ["8-bit AdamW"] * ("8bit" in options.get("optimizer", ""))
    words += [f"{axis}={size}" for axis, size in options.get("mesh", {}).items()]
    return ", ".join(words) or "as given"


def plan(model: str | nn.Module, *, gpu: str | Gpu, gpus: int = 1, inputs: Any = None, **sizes: int) -> Plan:
    """List the recipes (choices of optimizer, checkpoints, LoRA and so on) that let a model train on a card.

    >>> mlp = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))
    >>> plan(mlp, gpu="T4", inputs=spec("batch seq 1024"), seq=4096)[0].options
    {'optimizer': 'adamw_torch_fused'}

    Each recipe has ``options``, ``batch``, ``peak_bytes``, ``extra_flops``, ``sent_bytes`` and ``command``. The best
    comes first: full training, then adapters, then quantized weights, and within each group the least extra work.

    Args:
        model: "hf:NAME_OR_FOLDER", "timm:NAME", or a module, which stays as it is.
        gpu: The card, as for ``trace``.
        gpus: How many of them there are.
        inputs: As for ``trace``. A model of transformers or timm needs none.
        sizes: The sizes other than the batch, such as ``seq=4096``.
    """
    if type(gpus) is not int or gpus < 1:
        raise SpecError(f"gpus must be a whole number of at least 1, got {gpus!r}")
    try:
        card = find_gpu(gpu)
    except ValueError as error:
        raise SpecError(str(error)) from None

    def trace_with(options: Options) -> Traced:
        chosen: Any = {name: options.get(name) for name in ("quantize", "lora", "checkpoint", "loss")}
        recipe = Recipe.from_arguments(dtype=None, decode=False, backward=True, **chosen)
        place = jobs.Place(gpu=card, mesh=options.get("mesh"))
        job = jobs.placed(recipe, jobs.apply(recipe, loaded), place, trace)
        optimizer = find_optimizer(options["optimizer"], {})
        return Traced(trace(job.model, job.inputs, backward=True, optimizer=optimizer, gpu=card, mesh=place.mesh))

    with torch.random.fork_rng(devices=[]):  # new layers draw their weights
        loaded = handover.load(model, None)
        loaded = loaded if inputs is None else replace(loaded, inputs=inputs)
        search = Search(loaded, {}, True, budget_of(None, card), trace_with, asking(sizes))
        command = shlex.join(["shapetrace", model if isinstance(model, str) else "MODEL", "--gpu", spelling_of(card)])
        return Plan(search, card, gpus, command, sizes, "--fit")
