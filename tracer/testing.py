"""Testing your own rules. It needs no test framework, and fails with ``AssertionError`` in any."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from shapetrace import Trace, trace, validate
from shapetrace.meta.registry import RULES, key_of
from shapetrace.meta.users import users_rules
from shapetrace.record.recording import Call
from shapetrace.validation.report import Report, Sizes

__all__ = ["check_patch"]


def check_patch(
    model: Any, inputs: Any, kwargs: Mapping[str, Any] | None = None, *, sizes: Sizes | None = None, **options: Any
) -> Report:
    """Trace a call that one of your rules answers, and compare the trace with the real code at several sizes.

    >>> def test_pixel_pairs():
    ...     check_patch(PixelPairs(), spec("batch 3 h=8 w=8"))

    ``model`` is the patched op, module or ``autograd.Function``, or any code that uses it. ``sizes`` is as for
    ``validate``, and the rest goes to ``trace``. The check fails on a mismatch or a skipped call, and if no rule of
    yours was used.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    if isinstance(model, type) and issubclass(model, torch.autograd.Function):
        model = _applying(model)
    t = trace(model, inputs, kwargs, **options)
    if not _uses_own_rule(t, options.get("patches") or {}):
        raise AssertionError("no rule of yours answered a call: was its @patch imported, and do its parameters fit?")
    report = validate(t, sizes=sizes)
    if not report.ok or report.skipped:
        raise AssertionError("\n".join([*map(str, report.mismatches[:1]), repr(report)]))
    return report


def _applying(function: Any) -> Any:
    return lambda *args, **kwargs: function.apply(*args, **kwargs)


def _uses_own_rule(t: Trace, patches: Mapping[Any, Any]) -> bool:
    rules = {key: rule for key, rule in RULES.items() if rule.by_user}
    rules |= {key: rule for each in patches.items() for key, rule in users_rules(*each).items()}

    def is_own(call: Call | None) -> bool:
        if call is None or call.rule.way != "patch":
            return call is not None and call.rule.way == "module"
        rule = rules.get(key_of(call.target))
        return rule is not None and call.rule.name == rule.name

    timeline = t._recording.timeline
    calls = [node.meta.get("call") for node in t.graph.nodes]
    return any(map(is_own, calls)) or (
        timeline is not None and any(is_own(step.call) for step in timeline(every_call=True).steps)
    )
