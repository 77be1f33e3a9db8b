"""``shapetrace MODEL``: trace or load, then print and save what was asked for."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.text import Text

from shapetrace import Trace, TraceError, load, trace, validate
from shapetrace.cli.errors import UsageError, suggestion
from shapetrace.cli.models import build, dtype_named
from shapetrace.views.amounts import bytes_text, sizes_text, value_at
from shapetrace.views.load import LoadError
from shapetrace.views.summary import pinned_lines
from shapetrace.views.table import render
from shapetrace.views.terminal import plain

_TRACING = (
    *("input", "arg", "backward", "optimizer", "train", "eval", "device", "autocast", "dtype", "meta", "leaf"),
    *("assume", "validate", "report"),
)


def run(options: argparse.Namespace, out: Console, err: Console) -> int:
    sizes = _check(options)
    # With a dump on standard output, all else goes to standard error.
    report = err if "-" in (options.json, options.html) else out
    try:
        whole = _load(options) if _is_saved(options.model) else _trace(options)
    except TraceError as error:
        if error.partial is not None:
            _show_partial(error.partial, options, out, err)
        raise

    inputs = [name for name, symbol in whole._recording.symbols.items() if symbol.origin == "input"]
    for name in sizes:
        if name not in whole._recording.symbols:
            raise UsageError(f"--at: the trace has no size {name!r}; it has {', '.join(inputs) or 'none'}")
    result = whole.at(sizes) if sizes else whole
    fit = _fit(whole, inputs, sizes, options.fit) if options.fit else None

    # Files first: a reader that closes the pipe early must not cost the user them.
    for path, write in ((options.json, result.to_json), (options.html, result.to_html)):
        _save(path, write, out)
    if options.quiet or report is err:
        for line in pinned_lines(whole._recording):
            err.print(line, soft_wrap=True)
    else:
        out.print(result.table(depth=options.depth))
    if fit is not None:
        report.print(*([] if options.quiet else [""]), fit[1], sep="\n")
    ok = result._recording.error is None and (fit is None or fit[0])
    if options.validate or options.report:
        outcome = validate(result)
        if options.report:
            outcome.to_json(options.report)
        report.print(outcome)
        ok = ok and outcome.ok
    return 0 if ok else 1


def open_saved(path: str) -> Trace:
    try:
        return load(path)
    except LoadError as error:
        raise UsageError(str(error)) from error


def _is_saved(model: str) -> bool:
    if model.startswith(("hf:", "timm:")):
        return False
    return model.lower().endswith(".json") or (
        os.path.exists(model) and not model.endswith(".py") and not os.path.isdir(model)
    )


def _check(options: argparse.Namespace) -> dict[str, int]:
    """Refuse what cannot work before the slow part, and return the sizes of ``--at``."""
    if options.train and options.eval:
        raise UsageError("--train and --eval exclude each other")
    if options.report == "-":
        raise UsageError("--report takes a file")
    taken = {os.path.realpath(options.model.rpartition(":")[0] or options.model): "MODEL"}
    for option in ("json", "html", "report"):
        path = getattr(options, option)
        if path is None:
            continue
        file = Path(path).expanduser()
        if path != "-" and (file.is_dir() or not file.parent.is_dir()):
            raise UsageError(
                f"--{option}: " + (f"{file} is a folder" if file.is_dir() else f"there is no folder {file.parent}")
            )
        other = taken.setdefault(os.path.realpath(file), f"--{option}")
        if other != f"--{option}":
            raise UsageError(f"--{option} and {other} both name {path}")
    sizes: dict[str, int] = {}
    for name, size in options.at:
        if sizes.setdefault(name, size) != size:
            raise UsageError(f"--at gives {name} twice, as {sizes[name]} and {size}")
    return sizes


def _load(options: argparse.Namespace) -> Trace:
    for option in _TRACING:
        if getattr(options, option):
            raise UsageError(f"--{option} needs the model itself, and {options.model} is a saved trace")
    return open_saved(options.model)


def _trace(options: argparse.Namespace) -> Trace:
    optimizer, autocast = _optimizer(options.optimizer), dtype_named(options.autocast)
    options.backward = options.backward or optimizer is not None
    model, inputs, kwargs = build(options)
    asked = {"leaves": options.leaf, "assume": dict(options.assume or ())}
    return trace(
        model,
        inputs,
        kwargs,
        backward=options.backward,
        optimizer=optimizer,
        device=options.device,
        autocast=autocast,
        **{key: value for key, value in asked.items() if value},
    )


def _optimizer(name: str | None) -> type[torch.optim.Optimizer] | None:
    if name is None:
        return None
    known = {kind.__name__: kind for kind in vars(torch.optim).values() if isinstance(kind, type)}
    del known["Optimizer"]
    for key, kind in known.items():
        if key.lower() == name.lower().removeprefix("torch.optim."):
            return kind
    raise UsageError(f"torch.optim has no optimizer {name!r}{suggestion(name, known)}")


def _save(path: str | None, write: Callable[..., Any], out: Console) -> None:
    if path == "-":
        out.file.write(write())
    elif path is not None:
        write(path)


def _show_partial(partial: Trace, options: argparse.Namespace, out: Console, err: Console) -> None:
    for path, write in ((options.json, partial.to_json), (options.html, partial.to_html)):
        if path not in (None, "-") and Path(path).expanduser().is_file():
            err.print(plain(f"{path} is left as it was, since the trace is partial."), soft_wrap=True)
        else:
            _save(path, write, out)
    if not options.quiet and "-" not in (options.json, options.html):
        # The error itself follows on standard error.
        out.print(render(replace(partial._recording, error=None), None, depth=options.depth), "", sep="\n")


def _fit(whole: Trace, inputs: list[str], sizes: dict[str, int], request: str) -> tuple[bool, Text]:
    """Whether anything fits, and the line that says what."""
    name, _, memory = map(str.strip, request.rpartition("="))
    free = [other for other in inputs if other not in sizes]
    if not free:
        raise UsageError(
            "--fit needs a size to vary, and " + ("--at gives them all" if inputs else "the trace has none")
        )
    name = name or ("batch" if "batch" in free else free[0])
    if name not in free:
        raise UsageError(f"--fit cannot vary {name!r}; the free sizes are {', '.join(free)}")
    examples = {other: whole._recording.symbols[other].example or 1 for other in free if other != name}
    others = sizes | examples
    try:
        largest = whole.largest(name, others, memory=memory)
    except (ValueError, TypeError) as error:
        raise UsageError(f"--fit: {error}") from error
    peak = value_at(whole.cost.peak_bytes, {**whole.cost.example, **others, name: largest})
    line = Text.assemble(
        plain(f"Largest {name} that fits in {memory}{f' at {sizes_text(others)}' if others else ''}: "),
        (str(largest), "bold green"),
        "" if peak is None else f", with a peak of {bytes_text(peak)}",
    )
    if examples:
        line.append(f"\nThat takes the example for {' and '.join(examples)}; give your own with --at.", "dim")
    return True, line
