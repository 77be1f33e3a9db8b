"""``validate`` and its report."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from shapetrace.validation.findings import Findings, Site

if TYPE_CHECKING:
    from rich.console import RenderableType

    from shapetrace.result import Trace

Sizes = Mapping[str, int] | Iterable[Mapping[str, int]]


class Report(Findings):
    """What ``validate`` found. It prints as a table, and is true if ``ok``.

    >>> report = validate(trace(nn.PReLU(), spec("batch 8")))
    >>> report.ok, report.mismatches, report.skipped
    (True, [], [])
    >>> report.checked[0].route
    'python'

    Attributes:
        ok (bool): Whether the device was available, nothing differed, and at least one call was not skipped.
        checked (list): Every call that ran. Each has ``node``, ``phase``, ``module``, ``source``, ``op``, ``rule``,
            ``arguments``, ``sizes`` and ``route``.
        mismatches (list): The differences. Each has those fields, and ``output``, ``field``, ``predicted``, ``real``.
        skipped (list): The calls that did not run, each with its ``reason``. They do not make a report fail.
        sizes (list): The sets of sizes that were used.
        notes (list): Anything else that you should know, such as a missing compiler.
    """

    def __rich__(self) -> RenderableType:
        from shapetrace.validation.table import render

        return render(self)

    def __repr__(self) -> str:
        from shapetrace.validation.table import text

        return text(self)

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str | None:
        """Save the report, or without a path return the text.

        >>> validate(trace(nn.PReLU(), spec("batch 8"))).to_json("report.json")
        """
        from shapetrace.views.files import write_atomic

        lists = {name: [_entry(site) for site in getattr(self, name)] for name in ("mismatches", "skipped", "checked")}
        head = {"format": "shapetrace-validation", "version": 1, "ok": self.ok, "torch": torch.__version__}
        text = json.dumps({**head, **vars(self), **lists}, indent=1) + "\n"
        if path is None:
            return text
        write_atomic(path, text)
        return None


def _entry(site: Site) -> dict[str, Any]:
    return {**vars(site), "source": site.source and str(site.source)}


def validate(
    t: Trace, *, device: str | torch.device | None = None, sizes: Sizes | None = None, memory: int | str = "2GiB"
) -> Report:
    """Run each distinct call of a trace on real kernels, and compare the results with the predictions.

    >>> t = trace(nn.Conv2d(3, 8, 3), spec("batch 3 h=16 w=16"), backward=True)
    >>> validate(t).ok
    True
    >>> validate(t, sizes=[{"batch": 1}, {"batch": 8, "h": 32}]).ok
    True

    Args:
        t: A trace of a model. A loaded trace cannot be validated.
        device: "cpu", "cuda" or one such as "cuda:1". By default the traced one. On the other kind of device, the calls
            that differ between the two are skipped.
        sizes: A mapping from symbols to sizes, or a list of them. A symbol that is left out stays as near its example
            as the guards allow, and sizes given to ``at`` stay. By default the example, larger sizes and smaller ones.
        memory: The most that one call's tensors may take. A larger call is skipped.
    """
    from shapetrace.analysis.fitting import bytes_in
    from shapetrace.result import Trace
    from shapetrace.validation import run

    if not isinstance(t, Trace):
        raise TypeError(f"validate takes the result of trace(), got {type(t).__name__}")
    trials = None if sizes is None else _listed(sizes)
    return Report(**vars(run.validate(t._recording, device=device, sizes=trials, memory=bytes_in(memory))))


def _listed(sizes: Sizes) -> list[dict[str, int]]:
    trials = list(sizes) if isinstance(sizes, Iterable) and not isinstance(sizes, Mapping) else [sizes]
    if not trials or not all(isinstance(given, Mapping) for given in trials):
        raise TypeError(f'sizes must be a mapping such as {{"batch": 8}}, or a list of one or more, got {sizes!r}')
    return [dict(given) for given in trials]
