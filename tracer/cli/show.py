"""``shapetrace MODEL``: trace or load, then print and save what was asked for."""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from shapetrace import Trace, TraceError
from shapetrace.advice.answers import Traced
from shapetrace.cli import collector
from shapetrace.cli.errors import UsageError
from shapetrace.cli.fit import FitReport, largest, on_card, read_request, sizes_that_work
from shapetrace.cli.tracing import Tracing, is_saved, loaded
from shapetrace.lint import findings_of
from shapetrace.planning.jobs import LIBRARIES
from shapetrace.record.specs import SpecError
from shapetrace.views.files import write_atomic
from shapetrace.views.terminal.summary import findings_section, note_lines, pinned_lines
from shapetrace.views.terminal.table import render
from shapetrace.views.terminal.text import Tidy, escaped, plain


def run(options: argparse.Namespace, out: Console, err: Console) -> int:
    sizes = checked_sizes(options)
    # With a dump on standard output, all else goes to standard error.
    report = err if "-" in (options.json, options.html) else out
    is_brief = options.quiet or report is err
    tracing = None
    try:
        if options.script_args is not None:
            from shapetrace.cli import script

            script.require_consent(err)
        with progress(err, f"Tracing {options.model}") as show:
            if options.script_args is not None:
                traced = Traced(script.traced(options, show))
            elif is_saved(options.model):
                traced = Traced(loaded(options))
            else:
                tracing = Tracing(options)
                traced = tracing.traced({})
    except TraceError as error:
        if isinstance(error, SpecError):
            raise
        if options.model.startswith(LIBRARIES) and not options.input:
            error.details.append("the inputs were chosen from the config; --input replaces them")
        if error.partial is not None:
            _show_partial(error.partial, options, out, err)
        raise

    collector.resume()
    whole = traced.step
    inputs = [name for name, symbol in whole.symbols.items() if symbol.origin == "input"]
    for name in sizes:
        if name not in whole.symbols:
            advice = "" if options.script_args is None else ". Run again with the script's own argument for that size"
            raise UsageError(f"--at: the trace has no size {name!r}; it has {', '.join(inputs) or 'none'}{advice}")
    try:
        with progress(err, "Putting the sizes in"):
            result = whole.at(sizes) if sizes else whole
    except TraceError:
        # The page says why these sizes fail, and which are near. A dump has nothing to hold.
        _save_if_new(options.html, lambda: _page(whole, sizes=sizes), "--at failed", out, err)
        if options.json is not None:
            err.print(plain("No dump was written, since --at failed."))
        raise

    with progress(err, "Probing"):
        unprobed = result._probe() if options.lint else []  # noqa: SLF001

    # Files first: a reader that closes the pipe early must not cost the user them.
    _save(options.json, result.to_json, out)
    answer = None
    try:
        with progress(err, "Working out what fits") as show:
            if options.fit is None:
                answer = on_card(traced, result)
            else:
                search = functools.partial(tracing.search, show) if tracing else None
                answer = largest(traced, sizes, read_request(options.fit), search)
            if options.script_args is not None and options.fit is None and answer is not None:
                answer = script.with_largest_batch(answer, whole, sizes)
    finally:
        shown, fit = (answer.trace or result, answer.fit) if answer else (result, None)
        _save(options.html, lambda: _page(shown, fit=fit), out)
    if answer is not None:
        report.print(answer)
    if is_brief:
        notes = note_lines(result.cost) if answer is None and result._quick.error is None else []
        guesses = [plain(f"No inputs were given, so {each}.") for each in result.assumptions if each.basis == "guessed"]
        for line in (*guesses, *pinned_lines(result._quick), *notes):
            err.print(line, soft_wrap=True)
    else:
        out.print(*[""] * (answer is not None), _main_view(result, answer, options), sep="\n")
    if options.explore:
        report.print(*[""] * (not is_brief), sizes_that_work(result), sep="\n")
    ok = result._quick.error is None and (options.fit is None or (answer is not None and answer.fits))
    if options.lint:
        ok &= _lint(result, unprobed, report, is_brief)
    if options.validate or options.report:
        from shapetrace import validate

        outcome = validate(result)
        if options.report:
            outcome.to_json(options.report)
        report.print(outcome)
        ok = ok and outcome.ok
    return 0 if ok else 1


@contextmanager
def progress(err: Console, text: str) -> Iterator[Callable[[str], None]]:
    """A line with the time so far, which is gone afterwards. A pipe or a log gets none."""
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    with Progress(*columns, console=err, transient=True, refresh_per_second=4, disable=not err.is_interactive) as bar:
        task = bar.add_task(escaped(text))
        yield lambda detail: bar.update(task, description=escaped(f"{text}: {detail}"))


def _lint(result: Trace, unprobed: list[str], report: Console, is_brief: bool) -> bool:
    """Whether there are no findings. The table and the listing have shown them already."""
    findings = findings_of(result._quick)
    if findings and is_brief:
        report.print(Tidy(findings_section(findings, len(findings))))
    count = f"{len(findings) or 'No'} finding{'s' * (len(findings) != 1)}."
    if result._quick.backward_graph is None:
        count += " With --backward, gradients are checked too."
    report.print(*[""] * (not is_brief), Text(count, "bold yellow" if findings else "green"), sep="\n")
    for note in unprobed:
        report.print(plain(note), soft_wrap=True)
    return not findings


def _main_view(result: Trace, answer: FitReport | None, options: argparse.Namespace) -> RenderableType:
    if options.listing is None and answer is not None and (t := answer.trace) is not None:
        others, left = [path._recording for path in t.paths[1:]], t._unexplored  # noqa: SLF001
        return render(t._recording, t.cost, depth=options.depth, others=others, unexplored=left, with_memory=False)
    if options.listing is None:
        return result.table(depth=options.depth)
    try:
        return result.listing(options.listing)
    except ValueError as error:
        raise UsageError(f"--listing: {error}") from error


def checked_sizes(options: argparse.Namespace) -> dict[str, int]:
    """Refuse what cannot work before the slow part, and return the sizes of ``--at``."""
    if options.train and options.eval:
        raise UsageError("--train and --eval exclude each other")
    if options.report == "-":
        raise UsageError("--report takes a file")
    may_know_gpu = options.gpu or (options.script_args is None and is_saved(options.model))
    if options.fit is not None and not (read_request(options.fit).memory or may_know_gpu):
        raise UsageError("--fit needs an amount, such as 24GiB, or a card from --gpu")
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


def _page(t: Trace, **opening: Any) -> str:
    from shapetrace.views.page.html import page

    return page(t._page(**opening))


def _save(path: str | None, text: Callable[[], Any], out: Console) -> None:
    if path == "-":
        out.file.write(text())
    elif path is not None:
        write_atomic(path, text())


def _save_if_new(path: str | None, text: Callable[[], Any], reason: str, out: Console, err: Console) -> None:
    """Save what there is after a failure, but never over an earlier result."""
    if path is not None and path != "-" and Path(path).expanduser().is_file():
        err.print(plain(f"{path} is left as it was, since {reason}."), soft_wrap=True)
    else:
        _save(path, text, out)


def _show_partial(partial: Trace, options: argparse.Namespace, out: Console, err: Console) -> None:
    for path, text in ((options.json, partial.to_json), (options.html, partial.to_html)):
        _save_if_new(path, text, "the trace is partial", out, err)
    if options.quiet or "-" in (options.json, options.html):
        return
    if options.listing is not None:
        out.print(partial.listing(), "", sep="\n")  # all of it, as the module that was asked for may not have run
    else:
        # The error itself follows on standard error.
        out.print(render(replace(partial._recording, error=None), None, depth=options.depth), "", sep="\n")
