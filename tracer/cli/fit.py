"""Report what fits, with the memory behind it, and which sizes work."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.text import Text

from shapetrace import Trace, TraceError
from shapetrace.advice.answers import (
    Answer,
    Question,
    Traced,
    answer,
    at,
    input_sizes,
    peak_of,
    question_for,
    recipe_text,
)
from shapetrace.advice.search import Search, flags_of
from shapetrace.analysis.fitting import Fit
from shapetrace.cli.errors import UsageError
from shapetrace.dims import substitute
from shapetrace.dims.printing import sizes_text
from shapetrace.explore.largest import AtLeast
from shapetrace.meta.amounts import bytes_in
from shapetrace.views.amounts import bytes_text, example_sizes, value_at
from shapetrace.views.terminal.card import memory_at
from shapetrace.views.terminal.summary import invented_lines, memory_sections, note_lines
from shapetrace.views.terminal.text import Tidy, plain


class FitRequest(NamedTuple):
    """What ``--fit`` asks. With no ``memory``, the limit is the card."""

    name: str | None
    memory: str | None


class FitReport(NamedTuple):
    """Whether a step fits, and the lines that say so. ``trace`` is at their sizes, if the model runs there.

    ``fit`` is the answer to ``--fit``, for the page. ``fullest`` is the phase whose memory is shown, if not ``trace``.
    """

    fits: bool
    lines: list[Text]
    trace: Trace | None
    fit: Fit | None = None
    fullest: Trace | None = None

    def __rich__(self) -> RenderableType:
        parts: list[RenderableType] = [*self.lines]
        if (t := self.fullest or self.trace) is not None:
            for section in memory_sections(t._quick, t.cost):
                parts += [Text(), section]
            notes = [*note_lines(t.cost), *invented_lines(t._quick)]
            parts += [Text(), *notes] if notes else []
        return Tidy(Group(*parts))


def read_request(text: str) -> FitRequest:
    """Read the value of ``--fit``: ``24GiB``, ``seq=24GiB``, ``seq`` or nothing."""
    name, equals, memory = map(str.strip, text.rpartition("="))
    if not equals and (not memory or memory.isidentifier()):
        return FitRequest(memory or None, None)
    if re.fullmatch(r"[0-9]{1,3}(\.[0-9]*)?", memory):
        raise UsageError(f"--fit: {memory} has no unit; write {memory}GiB, or {memory}B if you mean bytes")
    try:
        bytes_in(memory)
    except ValueError as error:
        raise UsageError(f"--fit: {error}") from error
    return FitRequest(name or None, memory)


def on_card(traced: Traced, t: Trace) -> FitReport | None:
    """Say whether the job fits on the card that was named. ``t`` is its step at the given sizes, or the example's."""
    recording = t._quick
    if recording.gpu is None or recording.error is not None:
        return None
    example = example_sizes(recording, t.cost)
    examples = {name: size for name, size in example.items() if recording.symbols[name].origin == "input"}
    names = [name for name, size in (recording.whole or recording).symbols.items() if size.origin == "input"]
    known = examples | dict(recording.sizes)
    sizes = {name: known[name] for name in names if name in known}
    phases = [t, at(traced.prefill, sizes)] if traced.prefill else [t]
    memories = {each: memory_at(each.cost, recording.gpu, example_sizes(each._quick, each.cost)) for each in phases}
    fullest = max(phases, key=lambda each: (not (memory := memories[each]) or not memory.fits, peak_of(each) or 0))
    if (memory := memories[fullest]) is None:
        return None
    line = Text.assemble(
        ("Fits", "bold green") if memory.fits else ("Does not fit", "bold red"),
        plain(f" on {recording.gpu.name}{_at(sizes)}: {bytes_text(memory.reserved)} reserved"),
        " in the prefill" * (fullest is not t),
    )
    return FitReport(memory.fits, [line, *_recipe_line(traced, t), *_examples_line(examples)], t, None, fullest)


def largest(
    traced: Traced, sizes: dict[str, int], request: FitRequest, search: Callable[..., Search | None] | None = None
) -> FitReport:
    """Answer ``--fit``. Where nothing fits, ``search`` looks for options under which something does."""
    whole, gpu = traced.step, traced.step._quick.gpu
    name, others, _ = question = question_for(whole, sizes, *request)
    if request.memory is None and gpu is None:
        raise UsageError("--fit needs an amount, such as 24GiB, or a trace with --gpu")
    found = answer(traced, question)
    examples = _examples_line({other: size for other, size in others.items() if other not in sizes})
    if not found.size or found.step is None:
        line = plain(found.remarks[0][:1].upper() + found.remarks[0][1:], "bold red")
        if found.step is None:
            return FitReport(False, [line], None)
        advice = _advice(traced, question, found, search and search(sizes, *request))
        lines = [line, *_recipe_line(traced, found.step), *advice, *examples]
        return FitReport(False, lines, found.step, Fit(name, request.memory, 0, False), found.fullest)

    limit = f"on {gpu.name}" if gpu and not request.memory else f"in {request.memory}"
    line = Text.assemble(
        plain(f"Largest {name} that fits {limit}{_at(others)}: "), (str(found.size), "bold green"), _with_peak(found)
    )
    limits = [plain(each, "yellow") for each in found.remarks]
    path = next((each for each in whole.paths if each._quick is found.step._quick.whole), whole)
    beyond = {**path.cost.example, **others, name: found.size + 1}
    next_peak = value_at(path.cost.peak_bytes, beyond)
    if found.without_prefill > found.size:
        limits.append(plain(f"The prompts set that limit. The decode step alone would fit {found.without_prefill}."))
    elif next_peak is not None and next_peak <= bytes_in(request.memory or (gpu.memory if gpu else 0)):
        for guard in path.guards if not limits else ():
            if guard.kind == "op" and substitute(guard.condition, beyond) is False:
                limits.append(plain(f"{name}={found.size + 1} would fit, but breaks {guard}."))
    fit = Fit(name, request.memory, int(found.size), isinstance(found.size, AtLeast))
    lines = [line, *_recipe_line(traced, found.step), *limits, *examples]
    return FitReport(True, lines, found.step, fit, found.fullest)


def _advice(traced: Traced, question: Question, nothing: Answer, search: Search | None) -> list[Text]:
    """Name the smallest change of options that would fit, or else a smaller value for the largest other size."""
    name, others, memory = question
    if change := search and search.smallest_change(traced, nothing):
        figure = f"The largest {name} is then {change.answer.size}{_with_peak(change.answer)}."
        flags = plain(flags_of(change.options), "bold")
        return [Text.assemble("The smallest change that would fit is ", flags, ". ", plain(figure))]
    if inputs := [other for other in others if other in input_sizes(traced.step)]:
        longest = max(inputs, key=others.__getitem__)
        held = {**{other: size for other, size in others.items() if other != longest}, name: 1}
        with suppress(TraceError):
            if 0 < (found := answer(traced, Question(longest, held, memory))).size < others[longest]:
                return [plain(f"It would fit at {name}=1, {longest}={int(found.size)}{_with_peak(found)}.")]
    return []


def _with_peak(found: Answer) -> str:
    phase = " in the prefill" * (found.fullest is not found.step)
    return "" if found.peak_bytes is None else f", with a peak of {bytes_text(found.peak_bytes)}{phase}"


def _recipe_line(traced: Traced, t: Trace) -> list[Text]:
    return [plain(text, "dim")] if (text := recipe_text(traced, t)) else []


def sizes_that_work(t: Trace) -> RenderableType:
    """The values of each size, with the others held at their examples."""
    examples = {name: each.example or 1 for name, each in t.symbols.items() if each.origin == "input"}
    lines = [
        Text.assemble(
            ("Sizes that work", "bold"), (", each with the others at their examples" * (len(examples) > 1), "dim")
        )
    ]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for name in examples:
            values = t.legal(name, {other: size for other, size in examples.items() if other != name})
            lines.append(Text.assemble(plain(f"  {name:{max(map(len, examples))}}  ", "cyan"), plain(str(values))))
    return Tidy(Group(*lines, *(plain(f"  {each.message}", "yellow") for each in caught)))


def _at(sizes: dict[str, int]) -> str:
    return f" at {sizes_text(sizes)}" if sizes else ""


def _examples_line(examples: dict[str, int]) -> list[Text]:
    names = " and ".join(examples)
    return [plain(f"That takes the example for {names}; give your own with --at.", "dim")] if examples else []
